"""The first task of `dedup`: give each record its keys and its sketch, and write the keys as bucket files.

An **entry** is a key and the record that has it. Every record has one for the 128-bit hash of its ids. For near
duplicates it also has one for the hash of its shingles, and one for each band. Labelled records have their keys twice:
with their labels, to find duplicates, and without, to find conflicts and the records of `--against`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from tokenmill.tasks.common.arrays import Hashes, Ints, Tokens
from tokenmill.tasks.common.hashing import split_into_rows, splitmix64
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.dataset.parts import HashingSink, commit_parts, new_sink
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.detokenize import load_detokenizer
from tokenmill.tasks.dedup.records import ComparedDataset, RecordTokens
from tokenmill.tasks.dedup.rule import CHOSEN, REJECTED, DuplicateRule
from tokenmill.tasks.dedup.sketches import CLASSES, LABELS, write_sketches
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.encode.cache import compile_lock
from tokenmill.tasks.shape.columns import Objective
from tokenmill.tasks.sort import KEY, ROW, write_keyed_rows

REST_OF_HASH = "rest_of_hash"  # the half that is not the key. An entry has it only if no sketch will check its links.
KEYED_RECORDS = 1024  # at a time, which is as many as an item of a sample can number
NEAR_KERNELS = "near duplicates"


def write_record_keys(
    spec: DeriveSpec,
    dataset: ComparedDataset,
    rule: DuplicateRule,
    tokenizer_digest: str,
    partition: ShardRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """Write a partition's entries, in the order of the records. The receipt's last two parts hold the sketches.

    The entries count rows from the partition's own first, so they still hold when other shards come before it.
    """

    def hash_words(records: RecordTokens, hashes: Hashes) -> tuple[list[Tokens], Hashes]:
        if rule.near is None:
            return [], hashes[:, :0]
        from tokenmill.tasks.dedup.fields import compute_near_keys, hash_fields  # these load Numba
        from tokenmill.tasks.dedup.shingles import Shingler

        compile_kernels()  # on a machine other than the driver's
        shingler = thread_cached(
            ("shingler", tokenizer_digest),
            lambda: Shingler(load_detokenizer(spec.output, is_text=dataset.stored.is_text)),
        )
        fields = hash_fields(records, rule, shingler, dataset.stride, memory)
        return [field.samples for field in fields], compute_near_keys(rule, fields, hashes[:, CLASSES])

    def entries(samples: HashingSink, heads: HashingSink) -> Iterator[pa.RecordBatch]:
        first_row = 0
        for rows in replace(dataset, stored=dataset.stored.without_lineage()).batches(partition, memory, report):
            for records in dataset.split_into_records(rows, KEYED_RECORDS):
                fields, near_keys = hash_words(records, hashes := _hash_records(records, rule))
                if rule.needs_sketches:
                    write_sketches(hashes, fields, np.diff(records.borders), samples, heads)
                yield _build_entries(rule, first_row + records.borders[:-1], hashes, fields, near_keys)
                first_row += int(records.borders[-1])

    with new_sink(spec.output) as samples, new_sink(spec.output) as heads:
        parts = write_keyed_rows(spec.output, entries(samples, heads))
    parts += commit_parts(spec.output, [(samples, ".samples"), (heads, ".heads")])
    return write_receipt(spec.output, identify_keys(spec, partition), (), 0, parts=parts)


def identify_keys(spec: DeriveSpec, partition: ShardRange) -> str:
    """The key of the receipt of `write_record_keys`, which follows from the rows and not from where they stand."""
    return replace(spec, source=spec.source.without_lineage()).receipt_key(replace(partition, first_row=0))


@cache
def compile_kernels() -> None:
    """Compile what a search for near duplicates needs into this machine's cache, unless it is there."""
    from tokenmill.tasks.dedup.fields import warm_up

    with compile_lock(NEAR_KERNELS):
        warm_up()


def most_keys_per_record(rule: DuplicateRule) -> int:
    """How many keys a record can have."""
    if rule.near is None:
        return 1 + rule.has_labels
    from tokenmill.tasks.dedup.minhash import HASHES, choose_band_width

    sets = 1 + rule.has_classes + (rule.objective is Objective.PREFERENCE) + rule.compares_whole_rows
    return 1 + rule.has_labels + sets * (1 + HASHES // choose_band_width(rule.near))


def _hash_records(records: RecordTokens, rule: DuplicateRule) -> Hashes:
    """For each record, the hashes of its sketch: the two halves of its text's, its labels', and its classes'."""

    def digests(column: Tokens) -> list[bytes]:
        return list(map(xxh3_128_digest, split_into_rows(column.ids, column.offsets[records.borders])))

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


def _build_entries(
    rule: DuplicateRule, rows: Ints, hashes: Hashes, fields: Sequence[Tokens], near_keys: Hashes
) -> pa.RecordBatch:
    if not rule.needs_sketches:
        return pa.record_batch({KEY: hashes[:, 0], ROW: rows, REST_OF_HASH: hashes[:, 1]})
    exact_keys = [hashes[:, 0], hashes[:, 0] ^ splitmix64(hashes[:, LABELS])][: 1 + rule.has_labels]
    keys = np.column_stack([*exact_keys, near_keys])
    is_wanted = np.ones(keys.shape, np.bool_)
    if fields:  # a record with no words needs no bands
        is_wanted[:, len(exact_keys) :] = np.any([field.lengths for field in fields], axis=0)[:, None]
    return pa.record_batch({KEY: keys[is_wanted], ROW: np.repeat(rows, is_wanted.sum(axis=1))})
