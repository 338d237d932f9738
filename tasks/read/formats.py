"""The formats, and how a file's format is told. A new format is one module, and one line in each table."""

import os

from tokenmill.tasks.read import arrow, csv, jsonl, parquet, sqlite, text
from tokenmill.tasks.read.partition import Format

FORMATS: dict[str, Format] = {
    "text": text,
    "jsonl": jsonl,
    "csv": csv,
    "tsv": csv,
    "parquet": parquet,
    "arrow": arrow,
    "sqlite": sqlite,
}
SUFFIXES = {
    "text": (".txt", ".text", ".md", ".rst"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "sqlite": (".sqlite", ".sqlite3", ".db"),
}
MAGIC = {"parquet": b"PAR1", "arrow": b"ARROW1", "sqlite": b"SQLite format 3\0", "jsonl": b'{"'}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def format_by_name(name: str) -> str | None:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return next((format for format, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def format_by_content(head: bytes) -> str | None:
    return next((format for format, magic in MAGIC.items() if head.startswith(magic)), None)
