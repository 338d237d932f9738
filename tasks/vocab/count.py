"""Count a partition's words into bucket files.

A small, even sample of the text is kept with the counts, and the trained tokenizer is measured on it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Bytes, Ints, string_buffers
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError, RecordFault, quote_names
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.config.groups import CountSettings
from tokenmill.tasks.config.settings import non_default_settings
from tokenmill.tasks.dataset.parts import Part, parts_with_suffix, read_json_part, write_part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.encode.cache import is_compiled
from tokenmill.tasks.encode.compiled.recipe import UnsupportedTokenizerError, plan_word_stages
from tokenmill.tasks.encode.config import TokenizerJson, flatten_steps, has_byte_level
from tokenmill.tasks.io.files import File, absolute_url
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec, read_for_receipt
from tokenmill.tasks.pipeline.reader import PIECE, RENDERED, RecordReader, kept_column_name
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.walk import matches_parts
from tokenmill.tasks.vocab.trainer_config import added_words, words_are_bytes

COUNTS_REVISION = 1  # raise it when a change alters the words or their keys, so that a rerun does not mix old and new
FRACTIONAL_UNIT = 1000
LARGEST_TOTAL = 2**62  # of all counts, each times its word's length: no pair can count more
AS_FLOAT = re.compile(r"\d+\.00?|\d+(\.\d+)?[eE]\+?\d{1,2}")  # but not 1.000, which may be a thousand
NOT_A_COUNT = RecordFault("its count is not a whole number of zero or more, in at most 18 digits", "Correct it")

T = TypeVar("T")

MOST_EXCERPTS, EXCERPT_BYTES = 256, 512
SAMPLED_PARTITIONS = 16  # of each input
SAMPLED_EXCERPTS, LEAST_EXCERPTS = 2000, 16  # for all inputs together, and for each


class FileWeight(NamedTuple):
    """One `--weight`: a glob, and how many times over the files that it matches are counted."""

    glob: tuple[str, ...]  # by part of a path
    from_here: tuple[str, ...]  # the same, after the working folder
    factor: float

    def applies_to(self, file: File) -> bool:
        """Whether the glob matches this file.

        The glob is the whole path of the file or of a folder, or else the last parts of one within the input.
        """
        path = _path_parts(file.path)
        if any(matches_parts(path[:end], self.from_here) for end in range(1, len(path) + 1)):
            return True
        ends = range(len(path) - len(_path_parts(file.name)), len(path) + 1)
        return any(matches_parts(path[:end], ("**", *self.glob)) for end in ends)


@dataclass(frozen=True)
class CountSpec(ReadingSpec):
    """All that decides a partition's word counts, and the folder that they go to. It is sent with each task."""

    records: RecordSpec
    splitting: TokenizerJson
    engine: str
    folder: Folder
    weights: tuple[FileWeight, ...]

    @property
    def count_unit(self) -> int:
        """What one occurrence counts. Counts stay integers, so that their sums do not depend on the order."""
        return 1 if all(weight.factor % 1 == 0 for weight in self.weights) else FRACTIONAL_UNIT

    def file_weights(self, partition: Partition) -> list[int]:
        """What one occurrence counts in each of a partition's pieces. The first weight that matches applies."""
        factors = (next((w.factor for w in self.weights if w.applies_to(piece.file)), 1) for piece in partition.pieces)
        return [round(factor * self.count_unit) for factor in factors]

    def settings_key(self, partition: Partition) -> str:
        """All that the settings contribute to a partition's counts."""
        return stable_hash(self._shared_settings_key, self.file_weights(partition))

    @cached_property
    def _shared_settings_key(self) -> str:
        read = non_default_settings(self.records.settings.read.model_dump(mode="json") | {"on_bad_record": "stop"})
        return stable_hash(
            COUNTS_REVISION, self.splitting, read, self.records.settings[CountSettings].counts, *self.records.identity
        )


def match_weight_globs(
    weights: Sequence[tuple[str, float]], files: Sequence[File], missing: Sequence[str] = ()
) -> tuple[FileWeight, ...]:
    """Parse the values of `--weight`. Raises InputError for a glob that matches no file, or a factor out of range.

    `missing` are the paths of inputs that are gone, and whose counts are kept.
    """
    files = [*files, *(File(path, path, 0, "", "", "") for path in missing)]
    found = tuple(FileWeight(_path_parts(glob), _path_parts(absolute_url(glob)), factor) for glob, factor in weights)
    for (glob, factor), weight in zip(weights, found, strict=True):
        if not any(map(weight.applies_to, files)):
            names = quote_names((file.name for file in files), 5)
            raise InputError(
                f"--weight {glob!r} matches none of the input files, which are: {names}.", "Check the glob."
            )
        if not 1 / FRACTIONAL_UNIT <= factor <= 1e6:
            raise InputError("give a factor from 0.001 to 1000000.", place=f"--weight {glob}={factor:g}")
    return found


def _path_parts(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


def check_compiled_support(splitting: TokenizerJson) -> None:
    """Raise NotCovered if the compiled engine cannot count for this tokenizer."""
    plan_word_stages(splitting)
    if any(step["type"] == "ByteLevel" for step in flatten_steps(splitting["pre_tokenizer"])[:-1]):
        raise UnsupportedTokenizerError("counting with pre-tokenizers after ByteLevel")
    if added_words(splitting) is None or has_byte_level(splitting) != words_are_bytes(splitting):
        raise UnsupportedTokenizerError("counting these added tokens")


def count_partition(spec: CountSpec, partition: Partition, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """Count one partition's words, and write its receipt."""
    with read_for_receipt(spec, spec.folder, partition, memory, report) as reading:
        counts, parts = _count(spec, reading.reader)
    return reading.write_receipt(counts, parts=parts)


def _count(spec: CountSpec, reader: RecordReader) -> tuple[dict[str, int], list[Part]]:
    from tokenmill.tasks.vocab.compiled.splitter import WordSplitter
    from tokenmill.tasks.vocab.compiled.word_counts import BucketedCounter

    partition, steps = reader.partition, (spec.splitting, spec.engine)
    compile_kernels(*steps)  # on a machine other than the driver's
    splitter = thread_cached(("splitter", *steps), partial(WordSplitter, *steps))
    splitter.reset()
    counter, counts = BucketedCounter(spec.folder, 0), Counter[str]()
    excerpts, samples = defaultdict[str, TextSample](TextSample), dict[str, str]()
    file_weights = np.array(spec.file_weights(partition), np.int64)
    has_counts = spec.records.settings[CountSettings].counts
    for batch in reader.batches():
        pieces = batch[PIECE].to_numpy()
        times = _read_counts(batch, reader) if has_counts else np.ones(len(batch), np.int64)
        for index in range(spec.records.renderer.sequence_count):
            data, offsets = string_buffers(batch[f"{RENDERED}{index}"])
            for words in splitter.split_words(data, offsets, times * file_weights[pieces]):
                counter.add(*words)
            counts["text_bytes"] += len(data)
            # In floats, which cannot wrap.
            counts["weighted_bytes"] += int(np.sum(np.diff(offsets) * times.astype(float) * file_weights[pieces]))
            for start, end in _runs_of_equal_values(pieces):
                file = partition.pieces[pieces[start]].file
                bounds = offsets[start : end + 1]
                sample = excerpts[samples.setdefault(file.found_in, file.path)]
                sample.add_texts(data[bounds[0] : bounds[-1]], bounds - bounds[0])
    for words in splitter.flush():
        counter.add(*words)
    sampled = {path: {"bytes": seen.size, "texts": seen.texts} for path, seen in excerpts.items()}
    parts = [write_part(spec.folder, orjson.dumps(sampled), ".json"), *counter.flush()]
    return {"cut_words": -(-splitter.cut_words // spec.count_unit), **counts}, parts


def compile_kernels(splitting: TokenizerJson, engine: str) -> None:
    """Compile what training needs into this machine's cache, unless it is there."""
    if not is_compiled((splitting, engine)):
        from tokenmill.tasks.vocab.compiled.warm_up import warm_up

        warm_up(splitting, engine)


def _runs_of_equal_values(values: Ints) -> Iterator[tuple[int, int]]:
    starts = np.flatnonzero(np.diff(values, prepend=-1)).tolist()
    return zip(starts, [*starts[1:], len(values)], strict=False)


def _read_counts(batch: pa.RecordBatch, reader: RecordReader) -> Ints:
    """Read the column `count`, whatever its type. A bad record that is skipped counts nothing."""
    texts = pc.utf8_trim_whitespace(batch[kept_column_name("count")].cast(pa.string())).fill_null("")
    is_plain = pc.match_substring_regex(texts, r"^[0-9]{1,18}$")
    counts = np.array(pc.if_else(is_plain, texts, "0").cast(pa.int64()))
    for row in np.flatnonzero(~is_plain.to_numpy(zero_copy_only=False)).tolist():
        number = Decimal(text) if AS_FLOAT.fullmatch(text := texts[row].as_py()) else None
        if number is not None and number < 10**18 and number == int(number):
            counts[row] = int(number)
        else:
            reader.reject_rows(batch, {row: NOT_A_COUNT})
    return counts


class TextSample:
    """Excerpts at even steps through the bytes of a text, so that their mean tokens per byte is that of the whole."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.size, self._step = 0, 1

    def add_texts(self, data: Bytes, offsets: Ints) -> None:
        """Take excerpts from more texts, and thin out the earlier ones if there would be too many."""
        while self.size + len(data) > MOST_EXCERPTS * self._step:
            self.texts, self._step = self.texts[::2], 2 * self._step
        for at in range(-self.size % self._step, len(data), self._step):
            text = int(np.searchsorted(offsets, at, "right"))
            self.texts.append(_excerpt_around(data[offsets[text - 1] : offsets[text]], at - int(offsets[text - 1])))
        self.size += len(data)


def _excerpt_around(text: Bytes, at: int) -> str:
    """Cut an excerpt around a byte, before spaces if it has any, since half a word costs more tokens than the whole."""
    start = max(min(at - EXCERPT_BYTES // 2, len(text) - EXCERPT_BYTES), 0)
    excerpt = text[start : start + EXCERPT_BYTES].tobytes()
    first = max(excerpt.find(b" ", 0, 64), 0) if start else 0
    last = excerpt.rfind(b" ", -64) if start + EXCERPT_BYTES < len(text) else -1
    return excerpt[first : last if last > 0 else None].decode(errors="ignore")


def read_excerpts(folder: Folder, counted: Sequence[Receipt], inputs: Mapping[str, str]) -> dict[str, list[str]]:
    """Read excerpts from across each input. `inputs` says which input each file was found in."""
    parts = _sampled_parts(counted, inputs)
    samples, share = {}, max(SAMPLED_EXCERPTS // max(len(parts), 1), LEAST_EXCERPTS)
    for name in dict.fromkeys(inputs.values()):
        saved = (read_json_part(folder, part) for part in parts.get(name, ()))
        # A part has the paths that its files had when they were counted.
        seen = [entry for entries in saved for path, entry in entries.items() if inputs.get(path, name) == name]
        size = sum(entry["bytes"] for entry in seen) or 1
        wanted = min(share, MOST_EXCERPTS * len(seen))
        samples[name] = [
            text
            for entry in seen
            for text in _pick_evenly(entry["texts"], -(-wanted * entry["bytes"] // size), repeat=True)
        ]
    return samples


def _sampled_parts(counted: Sequence[Receipt], inputs: Mapping[str, str]) -> dict[str, list[Part]]:
    """For each input, the excerpts' parts of a few partitions at even steps through it."""

    def input_names(receipt: Receipt) -> set[str]:
        return {inputs[path] for path in receipt["inputs"]}

    totals = Counter(name for receipt in counted for name in input_names(receipt))
    chosen = {name: _pick_evenly(range(total), SAMPLED_PARTITIONS) for name, total in totals.items()}
    seen, parts = Counter[str](), defaultdict[str, list[Part]](list)
    for receipt in counted:
        for name in input_names(receipt):
            if seen[name] in chosen[name]:
                parts[name] += parts_with_suffix(receipt["parts"], ".json")
            seen[name] += 1
    return parts


def _pick_evenly(items: Sequence[T], count: int, *, repeat: bool = False) -> list[T]:
    count = count if repeat and items else min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]
