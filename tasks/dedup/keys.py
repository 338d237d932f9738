"""The first task of `dedup`: give each record its keys and its sketch, and write the keys as bucket files.

An **entry** is a key, the record that has it, and a signature. Every record has an entry for the 128-bit hash of its
ids, with one half as the key and the other as the signature. For near duplicates it also has one for the hash of its
shingles, and one for each band. Labelled records have their keys twice: with their labels, to find duplicates, and
without, to find conflicts and the records of `--against`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints, Tokens, TokenValues, lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.dataset.parts import HashingSink, commit_part, new_sink
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup import minhash
from tokenmill.tasks.dedup.records import ComparedDataset, RecordTokens
from tokenmill.tasks.dedup.rule import CHOSEN, REJECTED, WHOLE, DuplicateRule
from tokenmill.tasks.dedup.shingles import FastDetokenizer, hash_shingles, load_detokenizer
from tokenmill.tasks.dedup.sketches import (
    ITEM_BYTES,
    RECORD_BITS,
    Hashes,
    pack_sketch_items,
    sample_sketch_items,
    serialize_sketches,
    split_items_by_record,
)
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.shape.columns import Objective
from tokenmill.tasks.sort import KEY, write_keyed_rows

HASHED_TOKENS = 2**16  # at a time, at some 200 bytes each. It keeps their shingles in the processor's cache.
SKETCHING_COST = 64  # bytes for each token of a text that keeps all its shingles, while those are sorted
IS_TRAINED = "is_trained"

ROW, SIGNATURE = "row", "signature"
KEYED_RECORDS = 2**RECORD_BITS  # at a time, with up to 20 KB of entries each


class HashedField(NamedTuple):
    """One field of some records."""

    minhashes: minhash.MinHashes
    checksums: Hashes  # the sum of each record's shingles
    items: Tokens  # of each record's sketch


def hash_fields(
    records: RecordTokens, rule: DuplicateRule, spelling: FastDetokenizer, stride: int, memory: TaskMemory
) -> list[HashedField]:
    """Hash each field of some records, in the order in which the rule numbers them."""
    fields = enumerate(_extract_field_ids(records, rule, spelling, stride))
    return [_hash_field(ids, spelling, memory, splits_lines=rule.splits_lines(number)) for number, ids in fields]


def _extract_field_ids(
    records: RecordTokens, rule: DuplicateRule, spelling: FastDetokenizer, stride: int
) -> Iterator[Tokens]:
    for number, rows in enumerate(records.texts):
        if rule.objective is Objective.MASKED and not rule.compares_whole_rows:
            yield Tokens(rows.ids[:0], np.zeros_like(records.borders))
        else:
            # A special token in an answer may be all that it says.
            is_frame = spelling.is_special[rows.ids] & (number not in rule.answers)
            yield _join_windows(TokenValues(rows), is_frame, records.borders, stride).tokens
    if rule.objective is Objective.MASKED:
        yield from _split_prompt_and_trained(records, spelling, stride)


def _split_prompt_and_trained(records: RecordTokens, spelling: FastDetokenizer, stride: int) -> tuple[Tokens, Tokens]:
    """Each record's prompt and trained text. If all of it is trained, nothing shows its answer, so all is prompt."""
    rows = records.texts[0]
    mask = np.zeros(len(rows.ids), np.uint8) if records.mask is None else records.mask.ids
    is_frame = spelling.is_special[rows.ids] & (mask == 0)
    texts, values = _join_windows(TokenValues(rows, {IS_TRAINED: mask}), is_frame, records.borders, stride)
    is_trained = values[IS_TRAINED] != 0
    is_trained &= np.repeat(texts.where(~is_trained).lengths > 0, texts.lengths)
    return texts.where(~is_trained), texts.where(is_trained)


def _join_windows(rows: TokenValues, is_frame: Bools, borders: Ints, stride: int) -> TokenValues:
    """Join each record's windows, less their overlap and the `is_frame` tokens at either end of a row."""
    offsets, places = rows.tokens.offsets.astype(np.int64), np.flatnonzero(is_frame)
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


def _hash_field(texts: Tokens, spelling: FastDetokenizer, memory: TaskMemory, *, splits_lines: bool) -> HashedField:
    count = len(texts.lengths)
    special_tokens = np.searchsorted(np.flatnonzero(spelling.is_special[texts.ids]), texts.offsets)
    has_segments = (np.diff(special_tokens) > 0) | splits_lines
    longest = int(texts.lengths.max(initial=0, where=has_segments))
    memory.require(longest * SKETCHING_COST, f"a record of {longest:,} tokens")
    minima, items = np.full((count, minhash.HASHES), minhash.NO_SHINGLE), [np.zeros(0, np.uint64)]
    checksums = np.zeros(count, np.uint64)
    for owners, pieces in _split_into_chunks(texts):
        shingles, segments = hash_shingles(spelling.decode(pieces), has_segments[owners], splits_lines=splits_lines)
        minima[owners] = np.minimum(minima[owners], minhash.compute_minhashes(shingles))
        checksums[owners] += np.diff(np.append(np.uint64(0), np.cumsum(shingles.ids))[shingles.offsets])
        records = np.repeat(np.arange(owners.start, owners.stop), shingles.lengths)
        items.append(sample_sketch_items(pack_sketch_items(records, shingles.ids, segments)))
    joined = np.concatenate(items)
    items.clear()
    if texts.lengths.max() > HASHED_TOKENS:  # each piece of a long text has a sample of its own
        joined = sample_sketch_items(joined)
    return HashedField(minima, checksums, split_items_by_record(joined, count))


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


def write_record_keys(
    spec: DeriveSpec,
    dataset: ComparedDataset,
    rule: DuplicateRule,
    tokenizer_digest: str,
    partition: ShardRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """Write a partition's entries, in the order of the records. The receipt's last two parts are a `SketchFile`."""

    def hashed(records: RecordTokens) -> list[HashedField]:
        if rule.near is None:
            return []
        spelling = thread_cached(
            ("spelling", tokenizer_digest), lambda: load_detokenizer(spec.output, is_text=dataset.stored.is_text)
        )
        return hash_fields(records, rule, spelling, dataset.stride, memory)

    def entries(sketches: HashingSink, offsets: HashingSink) -> Iterator[pa.RecordBatch]:
        first_row = partition.first_row
        for rows in replace(dataset, stored=dataset.stored.without_lineage()).batches(partition, memory, report):
            for records in dataset.split_into_records(rows, KEYED_RECORDS):
                hashes, fields = _hash_records(records, rule), hashed(records)
                if rule.needs_sketches:
                    _write_sketches(
                        serialize_sketches(hashes, [field.items for field in fields]), records, sketches, offsets
                    )
                yield _build_entries(rule, first_row + records.borders[:-1], hashes, fields)
                first_row += int(records.borders[-1])

    with new_sink(spec.output) as sketches, new_sink(spec.output) as offsets:
        offsets.write(bytes(ITEM_BYTES))
        parts = write_keyed_rows(spec.output, entries(sketches, offsets))
    parts += [commit_part(spec.output, sketches, ".sketches"), commit_part(spec.output, offsets, ".offsets")]
    return write_receipt(spec.output, spec.receipt_key(partition), (), 0, parts=parts)


def most_keys_per_record(rule: DuplicateRule) -> int:
    """How many keys a record can have."""
    near_keys = (1 + minhash.HASHES // minhash.choose_band_width(rule.near)) if rule.near else 0
    sets = 1 + rule.has_classes + (rule.objective is Objective.PREFERENCE) + rule.compares_whole_rows
    return 1 + rule.has_labels + sets * near_keys


def _write_sketches(values: Tokens, records: RecordTokens, sketches: HashingSink, offsets: HashingSink) -> None:
    ends = sketches.size + values.offsets[1:] * ITEM_BYTES
    offsets.write(np.repeat(ends, np.diff(records.borders)).tobytes())
    sketches.write(values.ids.data)


def _hash_records(records: RecordTokens, rule: DuplicateRule) -> Hashes:
    """For each record, the hashes of a `RecordSketch`: the two halves of its text's, its labels', and its classes'."""

    def digests(column: Tokens) -> list[bytes]:
        data, ranges = column.ids.data, pairwise(column.offsets[records.borders].tolist())
        return [xxh3_128_digest(data[start:end]) for start, end in ranges]

    def combined(columns: Sequence[list[bytes]]) -> Hashes:
        if not columns:
            return np.zeros((len(records.borders) - 1, 2), np.uint64)
        joined = map(xxh3_128_digest, map(b"".join, zip(*columns, strict=True))) if len(columns) > 1 else columns[0]
        return np.frombuffer(b"".join(joined), np.uint64).reshape(-1, 2)

    texts, classes = list(map(digests, records.texts)), list(map(digests, records.classes))
    labels = classes if records.mask is None else [*classes, digests(records.mask)]
    if rule.objective is Objective.PREFERENCE:  # which answer is chosen is a label, and the text has them sorted
        answers = texts[CHOSEN], texts[REJECTED]
        labels = [*labels, texts[CHOSEN]]
        texts[CHOSEN], texts[REJECTED] = list(map(min, *answers)), list(map(max, *answers))
    return np.column_stack([combined(texts), combined(labels)[:, 0], combined(classes)[:, 0]])


def _build_entries(rule: DuplicateRule, rows: Ints, hashes: Hashes, fields: Sequence[HashedField]) -> pa.RecordBatch:
    text_keys, text_signatures, labels, classes = np.hsplit(hashes, 4)
    exact_keys = np.hstack([text_keys, text_keys ^ splitmix64(labels)]) if rule.has_labels else text_keys
    signatures = np.tile(text_signatures, minhash.SIGNATURE_BYTES // ITEM_BYTES if rule.near else 1).view(np.uint8)
    groups = [(exact_keys, signatures)]
    if rule.near:
        groups.append(_compute_near_duplicate_keys(_group_compared_fields(rule, fields), rule.near))
        if rule.has_classes:
            groups.append((groups[-1][0] ^ splitmix64(classes), groups[-1][1]))
        if rule.objective is Objective.PREFERENCE:
            groups.append(_compute_near_duplicate_keys([[field] for field in fields], rule.near))
        if rule.compares_whole_rows:
            groups.append(_compute_near_duplicate_keys([[fields[WHOLE]]], rule.near))
    keys = np.hstack([keys for keys, _ in groups])
    signatures = np.hstack([np.repeat(own[:, None], keys.shape[1], axis=1) for keys, own in groups])

    is_wanted = np.ones(keys.shape, np.bool_)
    if rule.near:  # a record with no words needs no bands, and neither does a copy of one that has them
        is_first = np.zeros(len(keys), np.bool_)
        is_first[np.unique(exact_keys[:, -1], return_index=True)[1]] = True
        has_words = np.any([field.items.lengths for field in fields], axis=0)
        is_wanted[:, exact_keys.shape[1] :] = (is_first & has_words)[:, None]
    wanted = pa.py_buffer(signatures[is_wanted])
    column = pa.Array.from_buffers(pa.binary(signatures.shape[2]), np.count_nonzero(is_wanted), [None, wanted])
    return pa.record_batch({KEY: keys[is_wanted], ROW: np.repeat(rows, is_wanted.sum(axis=1)), SIGNATURE: column})


def _group_compared_fields(rule: DuplicateRule, fields: Sequence[HashedField]) -> list[list[HashedField]]:
    """The fields in groups. The answers are one group, so that a preference has the keys of its swap."""
    answers = [fields[number] for number in rule.answers]
    return [[fields[number]] for number in rule.fields if number not in rule.answers] + [answers] * bool(answers)


def _compute_near_duplicate_keys(groups: Sequence[Sequence[HashedField]], near: float) -> tuple[Hashes, Bytes]:
    """Each record's keys and signature. The groups take turns in the MinHash values, so each has a say in a band."""
    minima = np.empty_like(groups[0][0].minhashes)
    same_words = np.zeros(len(minima), np.uint64)
    for turn, group in enumerate(groups):
        minima[:, turn :: len(groups)] = np.min([field.minhashes[:, turn :: len(groups)] for field in group], axis=0)
        for field in group:
            same_words += splitmix64(field.checksums, seed=turn)
    # Records that share a long prompt crowd each other's bands. Those with the same words still meet under this key.
    return np.column_stack([same_words, minhash.compute_band_keys(minima, near)]), minhash.compute_signatures(minima)
