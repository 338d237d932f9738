"""The keywords of each function, for editors and type checkers. None stands for the default.

`make keywords` writes this file from `tasks/config/settings.py`. Do not edit it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from os import PathLike
from typing import Any, Literal, Required, TypedDict


class DatasetKeywords(TypedDict, total=False):
    """The settings of every function that reads a dataset."""

    memory: int | str | None
    workers: int | None
    worker_memory: int | str | None
    scheduler: str | None
    cluster_timeout: int | None
    stall_timeout: int | None
    spill_dir: str | PathLike[str] | None
    dashboard: str | int | None
    partition_size: int | str | None
    storage_option: Mapping[str, Any] | None
    output_storage_option: Mapping[str, Any] | None
    overwrite: bool | None
    prune: bool | None
    keep_versions: int | None
    quiet: bool | None
    json: bool | None


class ShuffleKeywords(DatasetKeywords, total=False):
    """The settings of `tokenmill.shuffle`."""

    seed: int | None


class DedupKeywords(DatasetKeywords, total=False):
    """The settings of `tokenmill.dedup`."""

    near: float | None


class ExportKeywords(DatasetKeywords, total=False):
    """The settings of `tokenmill.export`."""

    to: Required[Literal["jsonl", "megatron", "datatrove", "nanogpt", "llmc", "olmo"]]


class SplitKeywords(ShuffleKeywords, total=False):
    """The settings of `tokenmill.split`."""

    fraction: Required[Mapping[str, float] | str | Sequence[str]]


class PackKeywords(DatasetKeywords, total=False):
    """The settings of `tokenmill.pack`."""

    length: Required[int]
    strategy: Literal["concat", "best-fit"] | None


class MixKeywords(ShuffleKeywords, total=False):
    """The settings of `tokenmill.mix`."""

    share: Mapping[str, float] | str | Sequence[str] | None
    tokens: int | str | None


class RunKeywords(DatasetKeywords, total=False):
    """The settings of `tokenmill.run`."""

    engine: Literal["auto", "compiled", "reference"] | None
    max_bad_records: int | None
    keep_missing: bool | None
    rewritten: str | Sequence[str] | None


class ReadKeywords(TypedDict, total=False):
    """The settings of `tokenmill.read`."""

    text: str | Sequence[str] | Mapping[str, str] | None
    keep: str | Sequence[str] | None
    limit: int | None
    format: str | None
    encoding: str | None
    delimiter: str | None
    no_quotes: bool | None
    quote_escape: Literal["double", "backslash"] | None
    column_names: str | Sequence[str] | None
    field: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    table: str | None
    query: str | None
    key: str | None
    on_empty: Literal["skip", "keep"] | None
    on_bad_record: Literal["stop", "skip"] | None
    where: str | Sequence[str] | None
    map: Callable[[Any], Any] | str | Sequence[Callable[[Any], Any] | str] | None
    batch_format: Literal["dict", "pandas", "arrow"] | None
    map_depends: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    language: str | Sequence[str] | None
    filter: str | Sequence[str] | None
    filter_option: Mapping[str, float | None] | str | Sequence[str] | None
    decontaminate: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    redact: str | Sequence[str] | None
    partition_size: int | str | None
    storage_option: Mapping[str, Any] | None
    max_bad_records: int | None


class CompareKeywords(TypedDict, total=False):
    """The settings of `tokenmill.compare`."""

    text: str | Sequence[str] | Mapping[str, str] | None
    limit: int | None
    format: str | None
    encoding: str | None
    delimiter: str | None
    no_quotes: bool | None
    quote_escape: Literal["double", "backslash"] | None
    column_names: str | Sequence[str] | None
    field: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    table: str | None
    query: str | None
    key: str | None
    on_empty: Literal["skip", "keep"] | None
    on_bad_record: Literal["stop", "skip"] | None
    where: str | Sequence[str] | None
    map: Callable[[Any], Any] | str | Sequence[Callable[[Any], Any] | str] | None
    batch_format: Literal["dict", "pandas", "arrow"] | None
    map_depends: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    language: str | Sequence[str] | None
    filter: str | Sequence[str] | None
    filter_option: Mapping[str, float | None] | str | Sequence[str] | None
    decontaminate: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    redact: str | Sequence[str] | None
    memory: int | str | None
    workers: int | None
    worker_memory: int | str | None
    stall_timeout: int | None
    spill_dir: str | PathLike[str] | None
    dashboard: str | int | None
    partition_size: int | str | None
    engine: Literal["auto", "compiled", "reference"] | None
    storage_option: Mapping[str, Any] | None
    max_bad_records: int | None
    quiet: bool | None
    json: bool | None


class CleanKeywords(ReadKeywords, total=False):
    """The settings of `tokenmill.clean`."""

    map_version: str | int | None
    dropped: str | PathLike[str] | None
    memory: int | str | None
    workers: int | None
    worker_memory: int | str | None
    scheduler: str | None
    cluster_timeout: int | None
    stall_timeout: int | None
    spill_dir: str | PathLike[str] | None
    dashboard: str | int | None
    output_storage_option: Mapping[str, Any] | None
    overwrite: bool | None
    prune: bool | None
    keep_missing: bool | None
    rewritten: str | Sequence[str] | None
    keep_versions: int | None
    quiet: bool | None
    json: bool | None


class TrainKeywords(CompareKeywords, total=False):
    """The settings of `tokenmill.train`."""

    vocab_size: int | None
    add_tokens: int | None
    min_frequency: int | None
    special_tokens: str | Sequence[str] | None
    limit_alphabet: int | None
    initial_alphabet: Collection[str] | None
    continuing_subword_prefix: str | None
    end_of_word_suffix: str | None
    max_token_length: int | None
    word_table: int | str | None
    merge_table: int | str | None
    weight: Mapping[str, float] | str | Sequence[str] | None
    counts: bool | str | PathLike[str] | list[str] | None
    text_pair: str | None
    map_version: str | int | None
    dropped: str | PathLike[str] | None
    scheduler: str | None
    cluster_timeout: int | None
    output_storage_option: Mapping[str, Any] | None
    overwrite: bool | None
    prune: bool | None
    keep_missing: bool | None
    rewritten: str | Sequence[str] | None
    keep_versions: int | None


class StreamKeywords(TypedDict, total=False):
    """The settings of `tokenmill.stream`."""

    text: str | Sequence[str] | Mapping[str, str] | None
    text_pair: str | None
    keep: str | Sequence[str] | None
    label: str | None
    classes: str | Sequence[str] | Sequence[int] | None
    limit: int | None
    format: str | None
    encoding: str | None
    delimiter: str | None
    no_quotes: bool | None
    quote_escape: Literal["double", "backslash"] | None
    column_names: str | Sequence[str] | None
    field: str | None
    split_by: Literal["line", "paragraph", "file"] | None
    table: str | None
    query: str | None
    key: str | None
    on_empty: Literal["skip", "keep"] | None
    on_bad_record: Literal["stop", "skip"] | None
    where: str | Sequence[str] | None
    map: Callable[[Any], Any] | str | Sequence[Callable[[Any], Any] | str] | None
    batch_format: Literal["dict", "pandas", "arrow"] | None
    map_depends: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    map_version: str | int | None
    language: str | Sequence[str] | None
    filter: str | Sequence[str] | None
    filter_option: Mapping[str, float | None] | str | Sequence[str] | None
    decontaminate: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    redact: str | Sequence[str] | None
    ids: str | None
    chat: str | None
    completion: str | None
    chosen: str | None
    target: str | None
    words: str | None
    prompt: str | None
    rejected: str | None
    system: str | None
    ignore: str | Sequence[str] | None
    word_labels: str | None
    train_on: Literal["assistant", "last", "all"] | None
    chat_template: str | PathLike[str] | None
    chat_date: str | date | None
    trust_special_tokens: bool | None
    max_length: int | Mapping[str, int] | None
    min_length: int | Mapping[str, int] | None
    overflow: Literal["truncate", "window", "drop"] | None
    truncate_side: Literal["right", "left"] | None
    stride: int | None
    pad: bool | None
    pad_side: Literal["right", "left"] | None
    pad_token: str | None
    append_eos: bool | None
    no_append_eos: bool | None
    eos_token: str | None
    no_special_tokens: bool | None
    split_special_tokens: bool | None
    emit: str | Sequence[str] | None
    engine: Literal["auto", "compiled", "reference"] | None
    storage_option: Mapping[str, Any] | None
    max_bad_records: int | None


class TokenizeKeywords(StreamKeywords, total=False):
    """The settings of `tokenmill.tokenize`."""

    dropped: str | PathLike[str] | None
    memory: int | str | None
    workers: int | None
    worker_memory: int | str | None
    scheduler: str | None
    cluster_timeout: int | None
    stall_timeout: int | None
    spill_dir: str | PathLike[str] | None
    dashboard: str | int | None
    partition_size: int | str | None
    output_storage_option: Mapping[str, Any] | None
    overwrite: bool | None
    prune: bool | None
    keep_missing: bool | None
    rewritten: str | Sequence[str] | None
    keep_versions: int | None
    quiet: bool | None
    json: bool | None
