"""The table of file formats. A new one is a module in `tasks/sources/formats/` and one line here."""

import os
from typing import NamedTuple

TABLE_RANGE = "table"  # in place of a format, for a piece of a table on a server
ROLE_FIELDS = ("role", "from")  # of a message, in any format. They are no part of its text.
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
# These are choices of --format too. In a folder they are read only on request, as it may hold their unpacked files.
ARCHIVES = {"tar": (".tar", ".tgz", *(f".tar{suffix}" for suffix in COMPRESSED_SUFFIXES)), "zip": (".zip",)}
# Files that no format reads, and that `--format text` would turn into garbage: what each is, and the remedy.
_WORKBOOK = "a spreadsheet in another format than .xlsx", "Save it as .xlsx"
_DOCUMENT = "a formatted document", "Extract its text"
_TABLE = "a table in a binary format", "Convert it to Parquet"
UNSUPPORTED_KINDS = {
    ".wat": ("the metadata of a crawl (WAT)", "Name its WARC or WET files"),
    ".arc": ("a web archive in the format before WARC", "Convert it with: warcio recompress"),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), _WORKBOOK),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".epub"), _DOCUMENT),
    **dict.fromkeys((".avro", ".orc", ".tfrecord"), _TABLE),
    **dict.fromkeys((".7z", ".rar"), ("a kind of archive other than tar and zip", "Unpack it")),
}
UNSUPPORTED_MAGIC = {b"%PDF-": _DOCUMENT}


class FormatKind(NamedTuple):
    """A file format: its module in `formats/`, how its files are recognized, and the settings that only it obeys."""

    module: str
    suffixes: tuple[str, ...]
    magic: bytes = b""  # what its files start with
    settings: tuple[str, ...] = ()
    is_text: bool = False  # its files may be compressed, or in another encoding
    is_database: bool = False  # a library opens its files in place, and the latest rows may lie in a log beside them


_CSV_SETTINGS = ("delimiter", "no_quotes", "quote_escape", "column_names")
_SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_CONLL_SUFFIXES = (".conll", ".conllu", ".conllx", ".conllup", ".iob", ".iob2")

# The keys are the choices of --format.
FORMATS = {
    "text": FormatKind("text", (".txt", ".text", ".md", ".rst"), settings=("split_by",), is_text=True),
    "jsonl": FormatKind("jsonl", (".jsonl", ".ndjson", ".json"), b'{"', ("field",), is_text=True),
    "csv": FormatKind("csv", (".csv",), settings=_CSV_SETTINGS, is_text=True),
    "tsv": FormatKind("csv", (".tsv", ".tab"), settings=_CSV_SETTINGS, is_text=True),
    "parquet": FormatKind("parquet", (".parquet", ".pq"), b"PAR1"),
    "arrow": FormatKind("arrow", (".arrow", ".arrows", ".feather", ".ipc"), b"ARROW1"),
    "sqlite": FormatKind("sqlite", _SQLITE_SUFFIXES, b"SQLite format 3\0", ("table", "query"), is_database=True),
    "conll": FormatKind("conll", _CONLL_SUFFIXES, settings=("column_names",), is_text=True),
    "xlsx": FormatKind("xlsx", (".xlsx", ".xlsm"), settings=("table", "column_names")),
    "warc": FormatKind("warc", (".warc", ".wet"), b"WARC/", is_text=True),
    "html": FormatKind("html", (".html", ".htm", ".xhtml"), is_text=True),
}
FORMAT_CHOICES = ("auto", *FORMATS, *ARCHIVES)


def format_by_name(name: str) -> str | None:
    """The format that a file's suffix stands for, under any suffix of compression."""
    return next((format for format, kind in FORMATS.items() if _suffix(name) in kind.suffixes), None)


def describe_unsupported_file(name: str, head: bytes = b"") -> str | None:
    """The end of a sentence on what a file is, and the remedy, if its suffix or its start shows an unread kind."""
    by_content = (kind for magic, kind in UNSUPPORTED_MAGIC.items() if head.startswith(magic))
    kind = UNSUPPORTED_KINDS.get(_suffix(name)) or next(by_content, None)
    return kind and f"is {kind[0]}, which tokenmill does not read. {kind[1]}."


def _suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def archive_by_name(name: str) -> str | None:
    """The kind of archive that a file's suffix stands for."""
    return next((kind for kind, suffixes in ARCHIVES.items() if name.lower().endswith(suffixes)), None)


def format_by_content(head: bytes) -> str | None:
    """The format that a file's first bytes stand for."""
    return next((format for format, kind in FORMATS.items() if kind.magic and head.startswith(kind.magic)), None)
