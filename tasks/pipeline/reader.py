"""Stages 1 to 3: read a partition as batches of rendered records, and account for every other record."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Bools, Ints, coalesce_batches
from tokenmill.tasks.common.errors import InputError, RecordFault, quote_names
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.formats import TABLE_RANGE
from tokenmill.tasks.dataset.receipts import BadRecord
from tokenmill.tasks.pipeline.dropped import DropLog
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import find_label_faults
from tokenmill.tasks.render.nested import as_text_lists, drop_null_fields
from tokenmill.tasks.sources import spool
from tokenmill.tasks.sources.any_format import load_format
from tokenmill.tasks.sources.batches import (
    JoinedBatch,
    PieceBatch,
    as_joined_batch,
    join_small_batches,
    split_large_batch,
)
from tokenmill.tasks.sources.cells import as_text, convert_kept_column, join_strings, python_cells
from tokenmill.tasks.sources.objects import INDEX, find_column_ignoring_case, is_nested
from tokenmill.tasks.sources.partition import (
    BATCH_BYTES,
    BLANK,
    MISNAMED_RUN,
    Cells,
    Columns,
    Partition,
    Piece,
    RawBatch,
)
from tokenmill.tasks.sources.protocol import PieceReader
from tokenmill.tasks.sources.request import SOURCE, missing_column_error
from tokenmill.tasks.transform.map import DROPPED_BY_MAP, MapTransform
from tokenmill.tasks.user_code.tracebacks import UserCodeError

PIECE, POSITION = "piece", "position"
RENDERED = "rendered:"  # starts the names of the renderer's arrays in the reader's batches
LABEL = "label"
MOST_REASONS = 200  # for the records that a partition drops, since each has its count and its samples


def too_many_bad_records(most: int, last: BadRecord) -> InputError:
    """The error for a run that has passed `--max-bad-records`."""
    return InputError(
        f"More than {most:,} records are bad. One is at {last['file']}, {last['position']}: {last['reason']}.",
        "To skip more of them, raise --max-bad-records.",
    )


@dataclass
class RecordReader:
    """Reads one partition once. Afterwards, `records + added` is the good records and the `skipped` ones together.

    Batches pass through `map` and not through loops, since a loop's variable would keep each form of a long record
    alive while the next is made.
    """

    partition: Partition
    spec: RecordSpec
    memory: TaskMemory
    in_memory: Iterator[RawBatch] | None = None  # to read in place of a spooled file
    on_read: Callable[[int], None] = lambda done_bytes: None  # also called while every record is being skipped
    drop_log: DropLog | None = None
    records: int = 0
    added: int = 0  # by the user's functions
    done_bytes: int = 0
    first_columns: tuple[str, ...] = ()  # of a stream or a bag, whose batches hold only the wanted ones
    units: dict[int, str] = field(default_factory=dict)  # of the positions, by piece
    batch_positions: dict[int, set[int]] = field(default_factory=dict)  # by piece: those that stand for a whole batch
    skipped: Counter[str] = field(default_factory=Counter)
    map_drops: Counter[str] = field(default_factory=Counter)  # those of `skipped` that the user's functions dropped
    bad_records: list[BadRecord] = field(default_factory=list)
    transform_counts: Counter[str] = field(default_factory=Counter)

    def batches(self, *, joins_files: bool = True) -> Iterator[pa.RecordBatch]:
        """Good records, with their rendered arrays, kept columns and label, and each one's piece and position.

        `joins_files` is quicker for small files, and moves the borders between batches.
        """
        count = len(self.partition.pieces)
        parts = chain.from_iterable(map(self._piece_batches, range(count)))
        joined = join_small_batches(parts) if joins_files and count > 1 else map(as_joined_batch, parts)
        return coalesce_batches(map(self._render, map(self._convert, joined)), BATCH_BYTES)

    def transformed(self) -> Iterator[RawBatch]:
        """Stages 1 and 2 alone. The batches have no faults, and may be empty."""
        for number in range(len(self.partition.pieces)):
            yield from map(partial(self._without_faults, number), self._transformed(number))

    def raw(self, number: int) -> Iterator[RawBatch]:
        """Stage 1 alone: a piece's records, as far as the partition's limit allows."""
        piece = self.partition.pieces[number]
        before = self.done_bytes
        batches = self.in_memory or _piece_reader(piece).read(piece, self.spec.request, self.memory)
        counted = map(partial(self._count, number, before), batches)
        while self.records != self.partition.limit:
            try:
                yield next(counted)
            except StopIteration:
                self.done_bytes = before + piece.size
                break

    def counts(self) -> dict[str, int]:
        """What the receipt says of the records."""
        added = {"added_by_map": self.added} if self.spec.function_names else {}
        return {"records": self.records, **added, **self.transform_counts}

    def reject_rows(self, batch: pa.RecordBatch, causes: Mapping[int, RecordFault]) -> None:
        """For later stages: treat these rows of one of `batches()` as bad records."""
        for row, cause in sorted(causes.items()):
            self._reject(batch[PIECE][row].as_py(), [batch[POSITION][row].as_py()], [cause])
        self.log_rendered_drops(batch, dict.fromkeys(causes, "bad_record"))

    def log_rendered_drops(self, batch: pa.RecordBatch, reasons: Mapping[int, str]) -> None:
        """For later stages: log the rows of one of `batches()` that they have dropped and counted."""
        if self.drop_log and (rows := self.drop_log.choose_rows(reasons)):
            batch = batch.take(rows)
            texts, kept = self._read_converted(dict(zip(batch.schema.names, batch.columns, strict=True)), RENDERED)
            self.drop_log.add([reasons[row] for row in rows], texts, kept, self.find_places(batch), self.memory)

    def find_places(self, batch: pa.RecordBatch) -> tuple[Ints, Ints, Bools]:
        """For the records in one of `batches()`: their pieces, their positions, and whether those are their own."""
        pieces, positions = batch[PIECE].to_numpy(), batch[POSITION].to_numpy()
        is_own = np.ones(len(batch), np.bool_)
        for piece in self.batch_positions.keys() & range(pieces[0], pieces[-1] + 1):
            is_own &= (pieces != piece) | ~np.isin(positions, list(self.batch_positions[piece]))
        return pieces, positions, is_own

    def _count(self, number: int, before: int, batch: RawBatch) -> RawBatch:
        self.units[number] = batch.unit
        self.done_bytes = before + batch.done_bytes
        self.on_read(self.done_bytes)
        if self.partition.limit is not None:
            batch = batch.slice(0, self.partition.limit - self.records)
        self.records += batch.size
        self.first_columns = self.first_columns or batch.present or ()
        return add_source_column(self.spec, self.partition.pieces[number].file.path, batch)

    def _transformed(self, number: int) -> Iterator[RawBatch]:
        if not self.spec.transforms:
            return self.raw(number)
        return chain.from_iterable(map(partial(self._transform, number), self.raw(number)))

    def _transform(self, number: int, batch: RawBatch) -> Iterator[RawBatch]:
        for transform in self.spec.transforms:
            batch = self._without_faults(number, batch)
            if not (given := batch).size:
                break
            try:
                batch = transform.apply(batch, self.memory, self.transform_counts)
                self._account_for_row_count(number, given, batch)
            except UserCodeError as error:
                [place] = self._locate(number, batch.positions[:1].tolist())
                path = self.partition.pieces[number].file.path
                where = f"Partition {self.partition.index}, in the batch that starts at {path}, {place}"
                raise error.within(where) from None
            # What is dropped goes at once, and the other faults later. The states of streams count these batches.
            drops = {row: fault for row, fault in batch.faults.items() if fault.is_drop and fault is not BLANK}
            if isinstance(transform, MapTransform):
                self.map_drops.update(fault.cause for fault in drops.values())
            is_kept = self._account_for_faults(np.full(batch.size, number), replace(batch, faults=drops))
            batch = batch.take(np.flatnonzero(is_kept).tolist())
        if not batch.has_own_positions:
            self.batch_positions.setdefault(number, set()).update(batch.positions[:1].tolist())
        return split_large_batch(batch)

    def _account_for_row_count(self, number: int, given: RawBatch, made: RawBatch) -> None:
        """Count the rows that a function has added, or has left out. Only their cells can show which those are."""
        self.added += max(made.size - given.size, 0)
        if made.size >= given.size:
            return
        for counts in (self.skipped, self.map_drops):
            counts[DROPPED_BY_MAP] += given.size - made.size
        if not self.drop_log:
            return
        kept = [name for name, _ in self.spec.kept if name in given.columns and name in made.columns]

        def identify_rows(batch: RawBatch) -> Iterator[tuple[str, ...]]:
            cells = (map(str, python_cells(batch.columns[name])) for name in kept)
            return zip(self.spec.text.read(batch, {}), *cells, strict=True)

        returned, gone = Counter(identify_rows(made)), []
        for row, identity in enumerate(identify_rows(given)):
            returned[identity] -= 1
            gone += [row] * (returned[identity] < 0)
        if len(gone) == given.size - made.size:
            self._log_drops(np.full(given.size, number), given, dict.fromkeys(gone, DROPPED_BY_MAP))
        elif self.drop_log.keeps_all:
            raise UserCodeError(
                f"The function {made.made_by} returned fewer rows and changed some, so --dropped cannot tell which "
                "records it left out.",
                "Return every row, with a reason in the column '_drop' for each that is to go.",
            )

    def _piece_batches(self, number: int) -> Iterator[PieceBatch]:
        return map(partial(PieceBatch, number), self._transformed(number))

    def _convert(self, joined: JoinedBatch) -> JoinedBatch:
        return JoinedBatch(joined.pieces, convert_batch(self.spec, joined.batch))

    def _render(self, joined: JoinedBatch) -> pa.RecordBatch:
        pieces, batch = joined
        columns, renderer = dict(batch.columns), self.spec.renderer
        inputs = {name: columns.pop(input_column_name(name)) for name in renderer.inputs}
        side = {name: columns.pop(input_column_name(name)) for name in (renderer.side.ARRAYS if renderer.side else ())}
        faults = dict(batch.faults)
        is_empty = _are_empty(inputs)
        if batch.made_by and batch.size >= MISNAMED_RUN and is_empty.all():
            self._check_text_columns(pieces[0], batch)
        if renderer.answer_inputs:
            is_empty |= _are_empty({name: inputs[name] for name in renderer.answer_inputs})
        if self.spec.request.skip_empty:
            for row in np.flatnonzero(is_empty).tolist():
                faults.setdefault(row, BLANK)
        if LABEL in columns:
            faults = find_label_faults(self.spec.settings, columns[LABEL], inputs) | faults
        is_good = self._account_for_faults(pieces, replace(batch, faults=faults))

        rendered = {f"{RENDERED}{index}": array for index, array in enumerate(renderer.render(inputs | side))}
        places = {POSITION: pa.array(batch.positions, pa.int64()), PIECE: pieces}
        records = pa.record_batch(rendered | columns | places)
        return records.filter(is_good) if faults else records

    def _check_text_columns(self, number: int, batch: RawBatch) -> None:
        """A column that was filled with nulls for a function, and came back so, is missing from this file."""
        names = self.spec.request.text_columns
        present = batch.present or ()
        if all(name in self.spec.input_columns and name not in present for name in names):
            path = self.partition.pieces[number].file.path
            raise missing_column_error(path, names[0], self.spec.request.flags[names[0]], present)

    def _without_faults(self, number: int, batch: RawBatch) -> RawBatch:
        if not batch.faults:
            return batch
        return batch.take(np.flatnonzero(self._account_for_faults(np.full(batch.size, number), batch)).tolist())

    def _account_for_faults(self, pieces: Ints, batch: RawBatch) -> Bools:
        """Account for the records that have a fault, and say which ones have none."""
        bad = sorted(row for row, fault in batch.faults.items() if not fault.is_drop)
        self.skipped.update(fault.cause for fault in batch.faults.values() if fault.is_drop)
        if len(self.skipped) > MOST_REASONS:
            raise UserCodeError(
                f"The function {batch.made_by} gives too many reasons in '_drop': {quote_names(self.skipped, 5)}.",
                "Give one reason for each kind of record, with no value of the record in it.",
            )
        origin = f"in what {batch.made_by} made of the batch that starts here,"
        for number, group in groupby(bad, key=pieces.item):
            rows = list(group)
            faults = [batch.faults[row] if batch.has_own_positions else batch.faults[row].about(origin) for row in rows]
            self._reject(number, batch.positions[rows].tolist(), faults)
        reasons = {row: fault.cause if fault.is_drop else "bad_record" for row, fault in batch.faults.items()}
        self._log_drops(pieces, batch, reasons)
        is_good = np.ones(batch.size, np.bool_)
        is_good[list(batch.faults)] = False
        return is_good

    def _log_drops(self, pieces: Ints, batch: RawBatch, reasons: Mapping[int, str]) -> None:
        if not self.drop_log or not (rows := self.drop_log.choose_rows(reasons)):
            return
        batch = batch.take(rows)
        if batch.is_converted:
            texts, kept = self._read_converted(batch.columns, input_column_name(""))
        else:
            texts = self.spec.text.read(batch, {})
            kept = {name: find_column_ignoring_case(batch.columns, name) for name, _ in self.spec.kept}
        places = pieces[rows], batch.positions, np.full(batch.size, batch.has_own_positions)
        self.drop_log.add([reasons[row] for row in rows], texts, kept, places, self.memory)

    def _read_converted(self, columns: Columns, prefix: str) -> tuple[list[str], dict[str, Cells | None]]:
        """The text of some converted records, which lies in the columns with this prefix, and their kept columns."""
        parts = [map(self.spec.text.parse, python_cells(columns[name])) for name in columns if name.startswith(prefix)]
        texts = ["\n".join(filter(None, map(join_strings, cells))) for cells in zip(*parts, strict=True)]
        return texts, {name: columns[kept_column_name(name)] for name, _ in self.spec.kept}

    def _reject(self, number: int, positions: list[int], faults: list[RecordFault]) -> None:
        """Stop at the first of these records, or list them all as skipped."""
        path = self.partition.pieces[number].file.path
        if self.spec.settings.read.on_bad_record == "stop":
            [place] = self._locate(number, positions[:1])
            raise InputError(
                f"{faults[0].cause}.", f"{faults[0].remedy}, or pass --on-bad-record skip.", f"{path}, {place}"
            )
        most = self.spec.settings.run.max_bad_records
        self.skipped["bad_record"] += len(positions)
        for place, fault in zip(self._locate(number, positions[: most + 1]), faults, strict=False):
            self.bad_records.append({"file": path, "position": place, "reason": fault.cause})
        if self.skipped["bad_record"] > most:
            raise too_many_bad_records(most, self.bad_records[-1])

    def _locate(self, number: int, positions: list[int]) -> list[str]:
        piece = self.partition.pieces[number]
        return _piece_reader(piece).locate(piece, self.spec.request, positions)


def _piece_reader(piece: Piece) -> PieceReader:
    if piece.file.format == TABLE_RANGE:
        from tokenmill.tasks.sources.sql import ranges  # it needs SQLAlchemy

        return ranges
    return spool if piece.file.format == spool.FORMAT else load_format(piece.file.format)


def _are_empty(inputs: Mapping[str, pa.Array]) -> Bools:
    lengths = [
        pc.list_value_length(array) if pa.types.is_list(array.type) else pc.binary_length(array)
        for array in inputs.values()
    ]
    is_empty: Bools = np.sum([length.to_numpy() for length in lengths], axis=0) == 0
    return is_empty


def input_column_name(name: str) -> str:
    """The name of a renderer's input in a converted batch."""
    return f"text:{name}"


def kept_column_name(name: str) -> str:
    """The name of a kept column in a converted batch."""
    return f"kept:{name}"


def add_source_column(spec: RecordSpec, path: str, batch: RawBatch) -> RawBatch:
    """The batch with each record's file and position as a column, if that is to be kept."""
    if SOURCE not in spec.settings.read.keep or batch.is_converted:
        return batch
    places = [f"{path}:{batch.unit} {position}" for position in batch.positions.tolist()]
    return replace(batch, columns={**batch.columns, SOURCE: places})


def convert_batch(spec: RecordSpec, batch: RawBatch) -> RawBatch:
    """The batch as Arrow arrays of fixed types. A cell that does not fit its column's type gives its record a fault."""
    if batch.is_converted:
        return batch
    faults = dict(batch.faults)

    def as_given(cells: Cells) -> Cells:
        has_nulls = spec.request.reads_objects and (batch.has_filled_nulls or is_nested(cells))
        return drop_null_fields(cells) if has_nulls else cells

    converters = spec.renderer.inputs.items()
    inputs = {name: convert(name, as_given(require_column(spec, batch, name)), faults) for name, convert in converters}
    for name in (name for name in inputs if INDEX.search(name) and name not in spec.seen_columns):
        # No schema vouches for an item of a list, so a null may be a misspelt name.
        lacking = (row for row, cell in enumerate(python_cells(require_column(spec, batch, name))) if cell is None)
        faults = dict.fromkeys(lacking, RecordFault(f"the record has no {name!r}", "Name an item that it has")) | faults
    if side := spec.renderer.side:
        selected = {name: as_given(cells) for name, cells in side.select(batch.columns).items()}
        arrays = side.convert(selected, inputs, faults, is_mapped=bool(batch.made_by))
        side.check_prompts([require_column(spec, batch, name) for name in side.prompt_columns], inputs, faults)
        inputs |= zip(side.ARRAYS, arrays, strict=True)
    columns = {input_column_name(name): array for name, array in inputs.items()}
    for name, kind in spec.kept:
        columns[kept_column_name(name)] = convert_kept_column(name, require_column(spec, batch, name), kind, faults)
    if label := spec.settings.label_column:
        convert = as_text if spec.settings.read.label else as_text_lists
        columns[LABEL] = convert(label, require_column(spec, batch, label), faults)
    return replace(batch, columns=columns, faults=faults, is_converted=True)


def require_column(spec: RecordSpec, batch: RawBatch, name: str) -> Cells:
    """The cells of a column that the settings name.

    Raises InputError if it is missing. A source has checked for the column already, but the result of a user's function
    may lack it.
    """
    cells = find_column_ignoring_case(batch.columns, name)
    if cells is not None:
        return cells
    place = f"The result of {batch.made_by}" if batch.made_by else "The input"
    if not batch.has_own_positions:
        raise InputError(
            f"{place} has no column {name!r}. Its columns are: {quote_names(batch.columns)}.",
            "A function that changes the number of rows must return that column.",
        )
    raise missing_column_error(place, name, spec.request.flags.get(name, "--keep"), batch.columns)
