"""Exact BPE on more words than memory holds.

A merge never joins across a place whose pair is now outranked by that merge. So the words can be cut at all but the
best pairs, which leaves few distinct fragments. Those merge as whole words would, down to the best pair that was cut.

The tasks of one round are `count_pairs`, `rank_pairs`, `cut_words`, `gather_fragments` and `merge_fragments`.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.dataset.parts import Part, read_json_part, write_part
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import QUICK_CODEC, BucketRange
from tokenmill.tasks.vocab.bpe import (
    MERGE_BYTES,
    PAIR,
    TOKEN,
    Alphabet,
    build_alphabet,
    read_merges,
    token_lengths,
    vocab_after_merges,
)
from tokenmill.tasks.vocab.extend import BaseTokenizer
from tokenmill.tasks.vocab.select import sum_word_counts
from tokenmill.tasks.vocab.trainer_config import BpeRules
from tokenmill.tasks.vocab.word_files import (
    WordFile,
    pack_token_ids,
    read_words,
    unpack_token_ids,
    write_words,
)

PairFloor = tuple[int, int]  # the count and the key of the best pair at which the words are cut
NO_FLOOR = (0, 0)


@dataclass(frozen=True)
class RoundSpec:
    """What every task of a round is told: how to train, and the merges of the rounds that are done."""

    folder: Folder
    rules: BpeRules
    count_unit: int  # what one occurrence of a word counts
    as_bytes: bool
    most_tokens: int  # the vocabulary's size, or that of the alphabet if it is larger
    chars: Part  # the counts of the characters
    base: str | None = None  # under `--extend`, the temporary file that holds the tokenizer
    done_rounds: tuple[Part, ...] = ()  # the merges of each

    @property
    def merge_count(self) -> int:
        """How many merges have been made."""
        return sum(part["bytes"] for part in self.done_rounds) // MERGE_BYTES

    def read_merges(self) -> Ints:
        """Read the merges of all the rounds so far."""
        return read_merges(self.folder, self.done_rounds)

    def cell_lengths(self) -> Ints:
        """How many cells each token takes. Only a limit on the tokens' length needs one for each character."""
        if self.rules.max_token_length is None:
            return np.ones(self.most_tokens, np.int32)
        return token_lengths(self.read_merges(), self.most_tokens)


class RoundResult(NamedTuple):
    """The merges that one round has made, and the size of the vocabulary after them."""

    merges: Part
    vocab_size: int
    is_last: bool


class InitialVocab(NamedTuple):
    """The tokens that merging starts from, and the function that turns a batch of words into their ids."""

    tokens: list[str]
    encode_words: Callable[[pa.RecordBatch], pa.RecordBatch]


def load_initial_vocab(spec: RoundSpec) -> InitialVocab:
    """Load the vocabulary that merging starts from: the alphabet, or the tokenizer that is being extended."""
    if spec.base:
        base = load_base_tokenizer(spec)
        return InitialVocab(base.tokens, base.encode_words)
    alphabet = load_alphabet(spec)
    return InitialVocab(alphabet.tokens, partial(_encode_chars, alphabet, spec.as_bytes))


def load_alphabet(spec: RoundSpec) -> Alphabet:
    """Build the alphabet from the stored counts of the characters."""
    found = read_json_part(spec.folder, spec.chars)
    return build_alphabet(spec.rules, np.array(found["chars"]), np.array(found["counts"]), as_bytes=spec.as_bytes)


def load_base_tokenizer(spec: RoundSpec) -> BaseTokenizer:
    """Load the tokenizer that is being extended."""
    assert spec.base
    with spec.folder.reading(spec.base) as handle:
        config = orjson.loads(handle.read())
    return BaseTokenizer(config, read_json_part(spec.folder, spec.chars), spec.rules.vocab_size, as_bytes=spec.as_bytes)


def _encode_chars(alphabet: Alphabet, as_bytes: bool, words: pa.RecordBatch) -> pa.RecordBatch:
    from tokenmill.tasks.vocab.compiled.cells import words_to_char_ids

    return pack_token_ids(words_to_char_ids(words, alphabet.ids, as_bytes=as_bytes), words["count"].to_numpy())


class BestPairs(NamedTuple):
    """Pairs in the order in which they would be merged, and the best one that is not among them."""

    keys: Ints
    counts: Ints
    floor: PairFloor

    def top(self, most: int) -> "BestPairs":
        """Keep at most this many pairs, and raise the floor to the first that is dropped."""
        if most >= len(self.keys):
            return self
        floor = int(self.counts[most]), int(self.keys[most])
        return BestPairs(self.keys[:most].copy(), self.counts[:most].copy(), floor)


def _pairs_above(keys: Ints, counts: Ints, floor: PairFloor = NO_FLOOR) -> BestPairs:
    """The pairs that outrank a floor: by a higher count, or else by a smaller key."""
    is_above = (counts > floor[0]) | ((counts == floor[0]) & (keys < floor[1]))
    keys, counts = keys[is_above], counts[is_above]
    order = np.lexsort((keys, -counts))
    return BestPairs(keys[order], counts[order], floor)


def join_best_pairs(ranges: Iterable[BestPairs]) -> BestPairs:
    """Join the best pairs of all bucket ranges, down to the first pair that any range has left out."""
    keys, counts, floors = zip(_pairs_above(*np.empty((2, 0), np.int64)), *ranges, strict=True)
    return _pairs_above(
        np.concatenate(keys), np.concatenate(counts), max(floors, key=lambda floor: (floor[0], -floor[1]))
    )


def count_pairs(
    spec: RoundSpec, is_text: bool, file: WordFile, memory: TaskMemory, report: ReportProgress
) -> tuple[WordFile, list[Part]]:
    """Apply the latest merges to a file of words, and count their pairs. Returns the new file and the bucket files.

    Words that are still text get the merges of every round, and others only those of the last one.
    """
    from tokenmill.tasks.vocab.compiled.apply_merges import apply_merges, build_pair_ranks
    from tokenmill.tasks.vocab.compiled.word_counts import PairCounter

    batches = read_words(spec.folder, file, report)
    if is_text:
        initial = thread_cached(("initial", spec.base, spec.chars, spec.rules), partial(load_initial_vocab, spec))
        batches = map(initial.encode_words, batches)
    rounds = [read_merges(spec.folder, [part]) for part in (spec.done_rounds if is_text else spec.done_rounds[-1:])]
    tables = [(build_pair_ranks(made[:, PAIR]), made[:, TOKEN].copy()) for made in rounds]
    # As in the reference, a pair of two characters counts whatever the limit on length.
    too_long = sys.maxsize if spec.rules.max_token_length is None else max(spec.rules.max_token_length, 3)
    counter = PairCounter(spec.folder, spec.cell_lengths(), too_long)

    def merged_batches() -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            words, counts = unpack_token_ids(batch), batch["count"].to_numpy()
            for ranks, tokens in tables:
                words = apply_merges(words, ranks, tokens)
            counter.add(words, counts)
            yield pack_token_ids(words, counts)

    return write_words(spec.folder, file.index, merged_batches()), counter.flush()


def rank_pairs(
    folder: Folder, most_per_byte: float, buckets: BucketRange, memory: TaskMemory, report: ReportProgress
) -> BestPairs:
    """Find the best pairs of a bucket range. Pairs are spread evenly, so it need only give a little over its share."""
    [batch] = sum_word_counts(folder, buckets, report).to_batches() or [None]
    if not batch:
        return _pairs_above(*np.empty((2, 0), np.int64))
    ids = unpack_token_ids(batch).ids.astype(np.int64)
    keys, counts = ids[::2] << 32 | ids[1::2], batch["count"].to_numpy()
    most = int(1.1 * most_per_byte * buckets.size) + 100
    least = np.partition(counts, -most - 1)[-most - 1] if len(counts) > most else 0  # so that fewer are sorted
    return _pairs_above(keys[counts >= least], counts[counts >= least]).top(most)


def cut_words(spec: RoundSpec, best: str, file: WordFile, memory: TaskMemory, report: ReportProgress) -> list[Part]:
    """Cut words at all but the pairs in the file `best`, and count the fragments into bucket files."""
    from tokenmill.tasks.vocab.compiled.apply_merges import build_pair_ranks, starts_ranked_pair
    from tokenmill.tasks.vocab.compiled.word_counts import BucketedCounter, token_id_spans

    kept, counter = (
        thread_cached(best, lambda: build_pair_ranks(_kept_pairs(spec, best))),
        BucketedCounter(spec.folder, 0, QUICK_CODEC),
    )
    for batch in read_words(spec.folder, file, report):
        words = unpack_token_ids(batch)
        edges = np.flatnonzero(np.diff(starts_ranked_pair(kept, words), prepend=False))
        starts, ends = edges[::2], edges[1::2] + 1
        weights = np.repeat(batch["count"].to_numpy(), words.lengths)[starts]
        counter.add(token_id_spans(words.ids, starts, ends), weights, by_word=True)
    return counter.flush()


def _kept_pairs(spec: RoundSpec, best: str) -> Ints:
    """Read the pairs that stay together. Merged ones are among them, since one that arises again gets its old count."""
    with spec.folder.reading(best) as handle:
        return np.concatenate([np.frombuffer(handle.read(), np.int64), spec.read_merges()[:, PAIR]])


def gather_fragments(
    spec: RoundSpec, buckets: BucketRange, memory: TaskMemory, report: ReportProgress
) -> tuple[WordFile, int]:
    """Write a range's distinct fragments in the order of their counts, and say how many cells they take."""
    batches = [batch.sort_by("count") for batch in sum_word_counts(spec.folder, buckets, report).to_batches() if batch]
    lengths = spec.cell_lengths()
    cells = sum(int(lengths[unpack_token_ids(batch).ids].sum()) + len(batch) for batch in batches)
    return write_words(spec.folder, buckets.index, batches), cells


def merge_fragments(
    spec: RoundSpec, fragments: Sequence[WordFile], cell_count: int, floor: PairFloor, report: Callable[[int], None]
) -> RoundResult:
    """Merge the fragments down to the floor. This runs in a process of its own."""
    from tokenmill.tasks.vocab.compiled.cells import lay_out_token_ids
    from tokenmill.tasks.vocab.compiled.merge import RoundBounds, train_merges

    rules, earlier = spec.rules, spec.read_merges()
    known = vocab_after_merges(load_initial_vocab(spec).tokens, earlier, rules.continuing_subword_prefix)
    batches = chain.from_iterable(read_words(spec.folder, file) for file in fragments)
    cells = lay_out_token_ids(batches, cell_count, spec.cell_lengths())
    tokens, made = train_merges(
        cells, known, rules, spec.count_unit, report, within=RoundBounds(earlier, floor, bool(spec.base))
    )
    has_ended_early = len(made) > len(tokens) - len(known)
    has_no_pair_left = floor[0] < max(rules.min_frequency * spec.count_unit, 1) and not has_ended_early
    part = write_part(spec.folder, made.tobytes(), ".merges")
    return RoundResult(part, len(tokens), has_no_pair_left or len(tokens) >= rules.vocab_size)
