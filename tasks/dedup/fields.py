"""For near duplicates: divide records into the fields that the rule compares, hash those, and make keys of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Hashes, Ints, Tokens, TokenValues, lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory
from tokenmill.tasks.dedup import minhash
from tokenmill.tasks.dedup.detokenize import FastDetokenizer
from tokenmill.tasks.dedup.records import RecordTokens
from tokenmill.tasks.dedup.rule import WHOLE, DuplicateRule
from tokenmill.tasks.dedup.shingles import Shingler
from tokenmill.tasks.shape.columns import Objective

HASHED_TOKENS = 2**16  # at a time, which keeps their shingles in the processor's cache
SKETCHING_COST = 64  # bytes for each token of a text that keeps all its shingles, while those are sorted
IS_TRAINED = "is_trained"


class HashedField(NamedTuple):
    """One field of some records."""

    minhashes: minhash.MinHashes
    checksums: Hashes  # the sum of each record's shingles
    samples: Tokens


def hash_fields(
    records: RecordTokens, rule: DuplicateRule, shingler: Shingler, stride: int, memory: TaskMemory
) -> list[HashedField]:
    """Hash each field of some records, in the order in which the rule numbers them."""
    fields = enumerate(_extract_field_ids(records, rule, shingler, stride))
    return [_hash_field(ids, shingler, memory, splits_lines=rule.splits_lines(number)) for number, ids in fields]


def _extract_field_ids(records: RecordTokens, rule: DuplicateRule, shingler: Shingler, stride: int) -> Iterator[Tokens]:
    for number, rows in enumerate(records.texts):
        if rule.objective is Objective.MASKED and not rule.compares_whole_rows:
            yield Tokens(rows.ids[:0], np.zeros_like(records.borders))
        else:
            # A special token in an answer may be all that it says.
            frame = shingler.find_special(rows.ids[:0] if number in rule.answers else rows.ids)
            yield _join_windows(TokenValues(rows), frame, records.borders, stride).tokens
    if rule.objective is Objective.MASKED:
        yield from _split_prompt_and_trained(records, shingler, stride)


def _split_prompt_and_trained(records: RecordTokens, shingler: Shingler, stride: int) -> tuple[Tokens, Tokens]:
    """Each record's prompt and trained text. If all of it is trained, nothing shows its answer, so all is prompt."""
    rows = records.texts[0]
    mask = np.zeros(len(rows.ids), np.uint8) if records.mask is None else records.mask.ids
    special = shingler.find_special(rows.ids)
    texts, values = _join_windows(
        TokenValues(rows, {IS_TRAINED: mask}), special[mask[special] == 0], records.borders, stride
    )
    is_trained = values[IS_TRAINED] != 0
    is_trained &= np.repeat(texts.where(~is_trained).lengths > 0, texts.lengths)
    return texts.where(~is_trained), texts.where(is_trained)


def _join_windows(rows: TokenValues, places: Ints, borders: Ints, stride: int) -> TokenValues:
    """Join each record's windows, less their overlap and their frame: the tokens of `places` at either end of a row."""
    offsets = rows.tokens.offsets.astype(np.int64)
    owners = np.searchsorted(offsets, places, "right") - 1
    # The count of other tokens before a token of the frame tells whether any lies between it and an end of its row.
    others_before, row_others = places - np.arange(len(places)), offsets - np.searchsorted(places, offsets)
    leads = others_before == row_others[owners]
    trails = (others_before == row_others[owners + 1]) & ~leads
    starts, ends = (np.bincount(owners[side], minlength=len(offsets) - 1) for side in (leads, trails))
    lengths = np.diff(offsets) - starts - ends
    repeated = np.minimum(lengths, stride)
    repeated[borders[:-1]] = 0
    tokens, values = rows.sliced(starts + repeated, lengths - repeated)
    return TokenValues(Tokens(tokens.ids, tokens.offsets[borders]), values)


def _hash_field(texts: Tokens, shingler: Shingler, memory: TaskMemory, *, splits_lines: bool) -> HashedField:
    count = len(texts.lengths)
    assert count <= minhash.MOST_TEXTS
    special_tokens = np.searchsorted(shingler.find_special(texts.ids), texts.offsets)
    has_segments = (np.diff(special_tokens) > 0) | splits_lines
    longest = int(texts.lengths.max(initial=0, where=has_segments))
    memory.require(longest * SKETCHING_COST, f"a record of {longest:,} tokens")
    minima, checksums = np.full((count, minhash.HASHES), minhash.NO_SHINGLE), np.zeros(count, np.uint64)
    items: list[Ints] = [np.zeros(0, np.int64)]
    for owners, pieces in _split_into_chunks(texts):
        shingles, segments = shingler.hash_shingles(pieces, has_segments[owners], splits_lines=splits_lines)
        minhash.update_minhashes(minima[owners], checksums[owners], shingles)
        items.append(minhash.sample_items(minhash.pack_items(shingles, segments, owners.start)))
    joined: Ints = np.concatenate(items)
    items.clear()
    if texts.lengths.max() > HASHED_TOKENS:  # each piece of a long text has a sample of its own
        joined = minhash.sample_items(joined)
    return HashedField(minima, checksums, minhash.split_items_by_text(joined, count))


def _split_into_chunks(texts: Tokens) -> Iterator[tuple[slice, Tokens]]:
    """The texts, HASHED_TOKENS at a time, and which ones they are.

    A longer text is cut anywhere, which changes five shingles in some ten thousand.
    """
    for first, end in split_by_weight(texts.lengths, HASHED_TOKENS):
        ids = texts.ids[texts.offsets[first] : texts.offsets[end]]
        offsets = lengths_to_offsets(texts.lengths[first:end])
        for start in range(0, len(ids), HASHED_TOKENS):
            piece = ids[start : start + HASHED_TOKENS]
            yield slice(first, end), Tokens(piece, np.minimum(offsets, len(piece)))


def compute_near_keys(rule: DuplicateRule, fields: Sequence[HashedField], classes: Hashes) -> Hashes:
    """A row of keys for each record, one of which it is likely to share with each record that is near it."""
    assert rule.near
    # The answers are one group, so that a preference has the keys of its swap.
    answers = [fields[number] for number in rule.answers]
    groups = [[fields[number]] for number in rule.fields if number not in rule.answers] + [answers] * bool(answers)
    keys = [_compute_keys_of_groups(groups, rule.near)]
    if rule.has_classes:
        keys.append(keys[0] ^ splitmix64(classes)[:, None])
    if rule.objective is Objective.PREFERENCE:
        keys.append(_compute_keys_of_groups([[field] for field in fields], rule.near))
    if rule.compares_whole_rows:
        keys.append(_compute_keys_of_groups([[fields[WHOLE]]], rule.near))
    return np.hstack(keys)


def _compute_keys_of_groups(groups: Sequence[Sequence[HashedField]], near: float) -> Hashes:
    """Each record's keys. The groups take turns in the MinHash values, so each has a say in a band."""
    minima = np.empty_like(groups[0][0].minhashes)
    same_words = np.zeros(len(minima), np.uint64)
    for turn, group in enumerate(groups):
        minima[:, turn :: len(groups)] = np.min([field.minhashes[:, turn :: len(groups)] for field in group], axis=0)
        for field in group:
            same_words += splitmix64(field.checksums, seed=turn)
    # Records that share a long prompt crowd each other's bands. Those with the same words still meet under this key.
    return np.column_stack([same_words, minhash.compute_band_keys(minima, near)])


def warm_up() -> None:
    """Compare a text with itself, since a kernel compiles when it is first called."""
    shingler = Shingler(FastDetokenizer(b'{"model": {"vocab": {"a": 0}}}'))
    field = _hash_field(Tokens(np.zeros(1, np.uint16), np.arange(2)), shingler, UNLIMITED, splits_lines=False)
    minhash.estimate_jaccard(field.samples, np.zeros(1, np.int64), np.zeros(1, np.int64), 1)
