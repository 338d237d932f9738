"""The loader of `tokenmill.stream`: batches from raw input, tokenized on the way."""

import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.feed.blocks import ROW_BYTES, Batch, Block, prefetch_one, slice_batches
from tokenmill.feed.collate import Collate, choose_pad_id
from tokenmill.feed.epoch_state import CURSOR_FIELDS, LoaderPosition, LoaderWorker
from tokenmill.feed.loader import Loader, log
from tokenmill.feed.settings import FeedSettings
from tokenmill.feed.state import Data
from tokenmill.flows.output.migrations import fill_unrecorded_settings
from tokenmill.flows.planning.tokenizer import load_tokenizer
from tokenmill.flows.planning.warnings import template_warnings
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import permutation
from tokenmill.tasks.common.units import MB, MiB
from tokenmill.tasks.config.settings import Settings, comparable_value
from tokenmill.tasks.encode.batch import get_cached_encoder
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.pipeline.layout import check_shape, plan_layout
from tokenmill.tasks.pipeline.prescan import SchemaSample, infer_schema, prescan_locally, sample_schema
from tokenmill.tasks.pipeline.reader import too_many_bad_records
from tokenmill.tasks.pipeline.rows import RowPipeline, TokenizeSpec
from tokenmill.tasks.pipeline.source import StreamSource, is_dask_collection, open_source
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.answers import check_formats_not_mixed
from tokenmill.tasks.render.labels import LabelEncoder, LabelsSeen, build_label_encoder
from tokenmill.tasks.shape.columns import describe_columns
from tokenmill.tasks.shape.fit import check_something_to_train
from tokenmill.tasks.sources.in_memory import is_column, is_frame
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.plan import plan_files
from tokenmill.tasks.sources.spool import placeholder_piece

STATE_VERSION = 1
BLOCK_BYTES = 24 * MiB  # of rows, when shuffling; three at the peak, beside the engine

TOLD = {
    "bad_record": "skips bad records",
    "too_short": "drops records that are too short",
    "too_long": "drops records that are too long",
    "nothing_to_train": "drops records that have nothing to train",
    "left_out_messages": "has a chat template that leaves out tools, or messages that are not trained",
    "control_tokens_as_text": "meets records that spell control tokens, and encodes those as plain text",
    "truncated_records": "truncates records",
    "spelled_special_tokens": "meets text that spells special tokens, and encodes it as those",
}

Place = tuple[int, int, int]  # a partition of this loader worker, a batch of its records, and a batch of their rows

# Small, so that a shuffled block mixes many places. A larger corpus gets larger ones, to bound their list.
PARTITION_BYTES, MOST_PARTITIONS = 2 * MB, 20_000
PARTITIONS_A_SHARE = 8  # with fewer, one more or less is too uneven a share


class StridedPartition(NamedTuple):
    """Every `stride`-th record of a partition."""

    partition: Partition
    offset: int = 0
    stride: int = 1


class RawInput:
    """A stream's input, which can be read again for each pass unless it is an iterator."""

    def __init__(self, data: Any, settings: Settings) -> None:
        # A generator may hold what only its own thread can use, such as a sqlite3 connection.
        self.needs_callers_thread = _is_lazy(data)
        if is_dask_collection(data):
            from tokenmill.flows.runtime.collections import ItemsInOrder, as_bag

            data = ItemsInOrder(as_bag(data))
        self.source = source = open_source(data, settings, None)
        self.size = source.size or 0
        self.labels: LabelEncoder | None = (
            build_label_encoder(settings, LabelsSeen()) if settings.read.classes else None
        )
        self._plan = None if source.files else [Partition(0, (placeholder_piece(source.path),), settings.read.limit)]
        if settings.prescans_labels and isinstance(data, Iterator):
            raise InputError(
                "label= reads the input twice, to find the classes, and an iterator allows once.",
                "Pass a table, or name the classes.",
            )
        if isinstance(source, StreamSource) and not isinstance(data, Iterator):
            source.stream.close()  # each pass opens it anew, in its own thread or process

        def sample(spec: RecordSpec, partition: Partition) -> SchemaSample:
            return sample_schema(replace(source, spec=spec).open(partition, peek=True))

        if source.needs_schema_sample:
            self.source = replace(source, spec=infer_schema(source.spec, self.partitions(), sample)[0])
        if settings.prescans_labels or (settings.read.limit and source.files):
            self._plan, self.labels = prescan_locally(self.source, self.partitions())
            self.size = sum(partition.size for partition in self._plan)

    def partitions(self) -> Iterator[Partition]:
        """The partitions. The first time, they are planned as they are asked for."""
        if self._plan is not None:
            yield from self._plan
            return
        plan, request = [], replace(self.source.spec.request, splits_roughly=True)
        for partition in plan_files(self.source.files, request, max(PARTITION_BYTES, self.size // MOST_PARTITIONS)):
            plan.append(partition)
            yield partition
        self._plan = plan


def _is_lazy(data: Any) -> bool:
    """Whether drawing records from it runs the user's code."""
    is_stored = isinstance(data, str | list | tuple | Mapping) or is_frame(data) or is_column(data)
    return isinstance(data, Iterable) and not is_stored and not is_dask_collection(data)


def take_share(
    partitions: Iterable[StridedPartition], share: int, shares: int, size: float
) -> Iterator[StridedPartition]:
    """One of several even shares: whole partitions if there are enough, and else some records of each."""
    partitions = iter(partitions)
    if shares == 1:
        return partitions
    first = list(islice(partitions, PARTITIONS_A_SHARE * shares))
    are_small = all(one.partition.size / one.stride <= size / shares / 4 for one in first)
    if len(first) == PARTITIONS_A_SHARE * shares and are_small:
        return islice(chain(first, partitions), share, None, shares)
    return (
        StridedPartition(partition, offset + share * stride, stride * shares)
        for partition, offset, stride in chain(first, partitions)
    )


class TextLoader(Loader):
    """The loader that `tokenmill.stream` returns, which tokenizes as it is iterated."""

    def __init__(self, source: Any, tokenizer: Any, feed: FeedSettings, settings: Settings) -> None:
        self._input = raw = RawInput(source, settings)
        spec = raw.source.spec
        check_shape(settings, spec.renderer)
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as path:
            facts = load_tokenizer(tokenizer, spec, Path(path), log.warning, encodes_here=True)
            self._tokenizer = Path(path, TOKENIZER_FILE).read_bytes()
        self._spec = TokenizeSpec(spec, facts, plan_layout(settings, spec.renderer, facts), raw.labels)
        columns = describe_columns(self._spec.schema, [name for name, _ in spec.kept], spec.renderer.objective)
        pad_id, pads_left = choose_pad_id(facts.pad_id, facts.eos_id), settings.shape.pad_side == "left"
        self._collate = Collate(columns, (), pad_id, is_single=feed.batch_size is None, pads_left=pads_left)
        self.classes = list(raw.labels.classes) if raw.labels and raw.labels.classes else None
        self.counts = Counter[str]()  #: of all that this process has read so far
        identity = {"input": raw.source.identity(), "tokenizer": facts.digest[:16]}
        if spec.eval_sets:
            identity["test_items"] = spec.eval_sets.digest[:16]
        if facts.chat:
            identity["chat_template"] = facts.chat.recorded["sha256"][:16]
        self._identity = identity | feed.model_dump() | settings.recorded()  # all that decides the batches
        super().__init__(feed)
        for note in (*raw.source.notes, *(raw.labels.warnings if raw.labels else ()), *template_warnings(facts)):
            log.warning(note)
        if feed.world_size > 1 and not feed.steps and feed.rank == 0:
            log.warning("Ranks can get different numbers of batches, which would hang an all-reduce. Pass steps=N.")

    def __len__(self) -> int:
        if self._settings.steps is None:
            raise TypeError("A stream has a length only with steps=N.")
        return self._settings.steps

    def __bool__(self) -> bool:
        return True

    def _position(self, taken: int | None) -> LoaderPosition:
        if self._epoch_state.was_resumed_by_workers:
            raise InputError("torchdata has resumed this pass, and only it knows the place.", "Save its state_dict().")
        position = super()._position(taken)
        if position.batches and len(position.cursors) > 1 and self._settings.batch_size is None:
            raise InputError("Single rows from several workers have no one place.", "Give the loader a batch_size.")
        return position

    def _state_at(self, position: LoaderPosition, worker: LoaderWorker) -> dict[str, Any]:
        epoch, batches, cursors, first_shard = position
        slots = {"cursors": list(map(list, cursors)), "first_lane": first_shard} if batches else {}
        return {"version": STATE_VERSION, "epoch": epoch, "batches": batches, **slots, **self._identity}

    def _restore(self, saved: Mapping[str, Any], worker: LoaderWorker, data: Data) -> LoaderPosition:
        if data != "saved":
            raise InputError("A stream resumes only on the input that it was saved on.", "Tokenize it, and use load.")
        if "input" not in saved:
            raise InputError("That is no state of a stream.", "Pass the state of load to load.")
        before, now = fill_unrecorded_settings(saved, self._identity), self._identity
        changed = (name for name, value in now.items() if comparable_value(before[name]) != comparable_value(value))
        if changes := "".join(f"\n  {name}: was {before[name]}, now {now[name]}" for name in changed):
            raise InputError(
                f"The state was saved with other settings or data:{changes}\n",
                "Resume as it was saved, or start an epoch with set_epoch().",
            )
        cursors = tuple(map(tuple, saved.get("cursors", ())))
        return LoaderPosition(saved["epoch"], saved["batches"], cursors, saved.get("first_lane", 0))

    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        feed, shard_count = self._settings, worker.shard_count
        if start.cursors and len(start.cursors) != shard_count:
            raise InputError(
                f"The state is of a stream with {len(start.cursors)} workers, not {shard_count}.", "Use as many."
            )
        shard = (start.first_shard + worker.number) % shard_count
        cursor = start.cursors[shard] if start.cursors else (0,) * CURSOR_FIELDS
        if feed.steps and not feed.shuffle and start.epoch == 1 and not (feed.rank or worker.number):
            log.warning("Each pass starts at the start of the input, so it repeats the last. Pass shuffle=True.")
        sizes = repeat(feed.rows_per_step)
        steps = len(range(start.batches + worker.number, feed.steps, shard_count)) if feed.steps else None
        blocks = self._blocks(start.epoch, shard, shard_count, cursor)
        for cut in slice_batches(
            blocks if self._input.needs_callers_thread else prefetch_one(blocks), islice(sizes, steps)
        ):
            if cut.size == feed.rows_per_step or not feed.drop_last:
                yield self._collate(cut.rows()), cut.cursor

    def _blocks(
        self, epoch: int, shard: int, shard_count: int, cursor: tuple[int, ...]
    ) -> Generator[Block, None, None]:
        feed = self._settings
        first_round, partition, records, rows, skip = cursor
        for turn in count(first_round) if feed.steps else [0]:
            is_empty = True
            # A worker that has no row of its own in a round takes those of all, so that it can make its steps.
            for is_own in (1, 0) if feed.steps else (1,):
                strided = self._own_partitions(epoch, turn, shard * is_own, shard_count * is_own)
                for place, block in self._join_into_blocks(self._rows(strided, (partition, records, rows))):
                    order = (
                        permutation(len(block), feed.seed, epoch, turn, feed.rank, shard, place)
                        if feed.shuffle
                        else np.arange(len(block))
                    )
                    yield Block(block, order, skip, (turn, *place))
                    del block, order
                    skip, is_empty = 0, False
                if not is_empty:
                    break
            if is_empty and shard_count * feed.world_size == 1 and not any(cursor):
                check_something_to_train(0, self.counts, self._spec.records.settings)
            if is_empty and feed.steps:
                raise InputError("The input gives no rows, so no steps can be made.", "Check it, and the settings.")
            partition = records = rows = 0

    def _own_partitions(self, epoch: int, turn: int, shard: int, shard_count: int) -> Iterator[StridedPartition]:
        """One worker's strided partitions for one round of the input, or all of them if `shard_count` is 0."""
        feed, size = self._settings, self._input.size
        strided: Iterator[StridedPartition] = map(StridedPartition, self._input.partitions())
        if feed.shuffle:
            listed = list(strided)
            strided = (listed[n] for n in permutation(len(listed), feed.seed, epoch))
        if not shard_count:
            return strided
        own = take_share(
            take_share(strided, feed.rank, feed.world_size, size), shard, shard_count, size / feed.world_size
        )
        if not (feed.shuffle and turn):
            return own
        # Ranks go round at different times, so each keeps its share for the epoch.
        listed = list(own)
        return (listed[n] for n in permutation(len(listed), feed.seed, epoch, turn))

    def _rows(self, strided: Iterator[StridedPartition], start: Place) -> Iterator[tuple[Place, pa.RecordBatch]]:
        """What lies before `start` is not tokenized."""
        encoder = get_cached_encoder(self._spec.tokenizer, lambda: self._tokenizer)
        bad = 0
        for number, (partition, offset, stride) in islice(enumerate(strided), start[0], None):
            pipeline = RowPipeline(self._spec, encoder, self._input.source.open(partition), has_lineage=False)
            seen, accounted = 0, Counter[str]()
            batches = pipeline.reader.batches(joins_files=False)  # stored states count these batches
            for batch_number, batch in enumerate(batches):
                if (number, batch_number) >= start[:2]:
                    own = batch if stride == 1 else batch.take(np.arange((offset - seen) % stride, len(batch), stride))
                    for rows_number, (rows, _) in enumerate(pipeline.batch_to_rows(own)):
                        self._update_counts(pipeline, accounted)
                        if (place := (number, batch_number, rows_number)) >= start:
                            yield place, rows.select(self._collate.schema.names)
                seen += len(batch)
            self._update_counts(pipeline, accounted)
            if (bad := bad + len(pipeline.reader.bad_records)) > (
                most := self._spec.records.settings.run.max_bad_records
            ):
                raise too_many_bad_records(most, pipeline.reader.bad_records[-1])

    def _join_into_blocks(
        self, batches: Iterator[tuple[Place, pa.RecordBatch]]
    ) -> Iterator[tuple[Place, pa.RecordBatch]]:
        for place, first in batches:
            held, size = [first], first.nbytes + ROW_BYTES * len(first)
            while self._settings.shuffle and size < BLOCK_BYTES and (more := next(batches, None)):
                held.append(more[1])
                size += more[1].nbytes + ROW_BYTES * len(more[1])
            held = [pa.concat_batches(held)]
            yield place, held.pop()

    def _update_counts(self, pipeline: RowPipeline, accounted: Counter[str]) -> None:
        """Add what is new to `counts`, and say once of each kind of loss that it happens."""
        new = Counter(pipeline.totals() | pipeline.skipped()) - accounted
        for name in (name for name in TOLD if new[name] and not self.counts[name]):
            log.warning(f"The stream {TOLD[name]}. Its counts[{name!r}] says how many.")
        accounted += new
        self.counts += new
        check_formats_not_mixed(self.counts)
