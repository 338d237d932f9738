"""Every setting, declared once. The command's flags and the keywords in Python both come from here."""

import codecs
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from tokenmill.tasks.errors import InputError, did_you_mean
from tokenmill.tasks.units import MB


def setting(default: Any, metavar: str | None, help: str, *, repeatable: bool = False) -> Any:
    return Field(default, description=help, json_schema_extra={"metavar": metavar, "repeatable": repeatable})


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def format_setting(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"name", "sha256"}:
        return f"{value['name']} ({value['sha256'][:12]})"
    if isinstance(value, dict):
        value = [f"{name}={item}".removeprefix("=") for name, item in value.items()]
    if isinstance(value, list | tuple):
        return " ".join(map(shlex.quote, value)) or "not given"
    return "not given" if value is None or value is False else "given" if value is True else str(value)


def _as_words(value: Any) -> Any:
    """One value, a list or a dict, as the words that a command line would give."""
    if isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    if value is None:
        return []
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _as_comma_list(value: Any) -> Any:
    return sorted({part.strip() for word in _as_words(value) for part in word.split(",")} - {""})


def _as_lengths(value: Any) -> Any:
    return {name: length for name, _, length in (word.rpartition("=") for word in _as_words(value))}


def _as_codec(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("there is no such encoding; try utf-8, utf-16, cp1252 or latin-1") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _as_delimiter(value: str) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value, value)
    if len(value.encode()) != 1 or value in '"\r\n':
        raise ValueError("give one ASCII character, or the word tab")
    return value


def _as_dashboard(value: Any) -> str:
    """Dask takes a missing host for every interface. We take it for loopback."""
    if value is False or value in ("off", "none"):
        return "off"
    host, _, port = str(value).removeprefix("http://").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError("give HOST:PORT, a port, or off")
    return f"{host or '127.0.0.1'}:{port}"


def _as_options(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    options = {}
    for key, equals, item in (word.partition("=") for word in _as_words(value)):
        if not equals:
            raise ValueError("give KEY=VALUE, such as anon=true")
        # Other values stay text, since a secret may look like a number.
        is_json = item.lower() in ("true", "false") or item.startswith("{")
        options[key] = json.loads(item if item.startswith("{") else item.lower()) if is_json else item
    return options


Words = Annotated[tuple[str, ...], BeforeValidator(_as_words)]
Emitted = Annotated[
    tuple[Literal["attention_mask", "token_type_ids", "length", "labels"], ...], BeforeValidator(_as_comma_list)
]
Lengths = Annotated[dict[str, Annotated[int, Field(gt=0, lt=2**31)]], BeforeValidator(_as_lengths)]
Size = Annotated[ByteSize, Field(gt=0), AfterValidator(int)]
Path = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Options = Annotated[dict[str, Any], BeforeValidator(_as_options), Field(repr=False)]
Dashboard = Annotated[str, BeforeValidator(_as_dashboard)]
Codec = Annotated[str, AfterValidator(_as_codec)]
Delimiter = Annotated[str, AfterValidator(_as_delimiter)]


class Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def pick(cls, options: Mapping[str, Any]) -> Self:
        """This group's share of the options. None stands for the default."""
        try:
            return cls(**{name: options[name] for name in cls.model_fields if options.get(name) is not None})
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"].startswith("byte_size"):
                cause = "give a size such as 512MB or 4GB"
            name = str(first["loc"][0])
            place = f"{flag_of(name)} {first['input']!r}" if cls.model_fields[name].repr else flag_of(name)
            raise InputError(f"{place}: {cause[0].lower()}{cause[1:]}.") from None


class ReadSettings(Group):
    """Reading"""

    text: Words = setting(
        ("text",),
        "[NAME=]COLUMN_OR_TEMPLATE",
        "The column to encode, or a template such as '{title} {text}'. Repeat it for several texts.",
        repeatable=True,
    )
    text_pair: str | None = setting(None, "COLUMN_OR_TEMPLATE", "The second text of a sentence pair.")
    keep: Words = setting((), "COLUMN", "A column to copy into each row. Repeatable.", repeatable=True)
    label: str | None = setting(None, "COLUMN", "A class or a score, written as the number `labels`.")
    limit: PositiveInt | None = setting(None, "N", "Read only the first N records.")
    format: Literal["auto", "text", "jsonl", "csv", "tsv", "parquet", "arrow", "sqlite"] = setting(
        "auto", None, "The format of the files, where their names do not tell."
    )
    encoding: Codec = setting("utf-8", "NAME", "The encoding of files that have no byte order mark.")
    delimiter: Delimiter | None = setting(None, "CHAR", "What separates CSV cells. Default: found from the header.")
    no_quotes: bool = setting(False, None, "Quotes in a CSV or TSV file are ordinary characters.")
    split_by: Literal["line", "paragraph", "file"] = setting("line", None, "What one record of a text file is.")
    table: str | None = setting(None, "NAME", "The SQLite table or view. Default: the only one.")
    query: str | None = setting(None, "SQL", "A SQLite query to read in place of a table.")
    on_empty: Literal["skip", "keep"] | None = setting(
        None, None, "For records with no text. Default: skip, but keep for data in memory or several texts."
    )
    on_bad_record: Literal["stop", "skip"] = setting("stop", None, "For records that cannot be read or encoded.")


class ShapeSettings(Group):
    """Shaping rows"""

    max_length: Lengths = setting(
        {}, "[NAME=]N", "The most ids in a row, special tokens included. Repeat it for several texts.", repeatable=True
    )
    overflow: Literal["truncate", "window", "drop"] = setting("truncate", None, "For records over --max-length.")
    stride: NonNegativeInt = setting(0, "N", "How many tokens neighbouring windows share.")
    pad: bool = setting(False, None, "Pad every row to --max-length, and emit attention_mask.")
    pad_token: str | None = setting(None, "TOKEN", "The token to pad with. Default: the tokenizer's.")
    append_eos: bool = setting(False, None, "End each row with one end-of-sequence token.")
    eos_token: str | None = setting(None, "TOKEN", "The end-of-sequence token. Default: the tokenizer's.")
    no_special_tokens: bool = setting(False, None, "Leave out the tokens that the tokenizer puts around a text.")
    split_special_tokens: bool = setting(False, None, "Encode text that spells a special token as plain text.")
    emit: Emitted = setting(
        (), "COLUMN,...", "More columns: attention_mask, token_type_ids, length, labels.", repeatable=True
    )


class RunSettings(Group):
    """Running"""

    memory: Size | None = setting(
        None, "SIZE", "The ceiling for the driver and all local workers together. Default: 70% of what is free."
    )
    workers: PositiveInt | None = setting(None, "N", "Local workers. Default: as many as cores and --memory allow.")
    worker_memory: Size | None = setting(None, "SIZE", "Each local worker's limit. Default: its share of --memory.")
    scheduler: str | None = setting(None, "ADDRESS", "Run on this Dask scheduler in place of a local cluster.")
    spill_dir: Path | None = setting(None, "DIR", "Where local workers spill. Default: the temporary folder.")
    dashboard: Dashboard = setting(
        "127.0.0.1:8787", "ADDRESS", "Where the local cluster serves Dask's dashboard, or off."
    )
    partition_size: Size = setting(32 * MB, "SIZE", "The input bytes for one task. It decides the shards.")
    engine: Literal["auto", "compiled", "reference"] = setting("auto", None, "Both engines give the same ids.")
    storage_option: Options = setting(
        {}, "KEY=VALUE", "An fsspec option for URLs, such as anon=true. Repeatable.", repeatable=True
    )
    output_storage_option: Options = setting(
        {}, "KEY=VALUE", "Options for the output, in place of --storage-option. Repeatable.", repeatable=True
    )
    max_bad_records: NonNegativeInt = setting(1000, "N", "Give up when more records than this were skipped as bad.")
    overwrite: bool = setting(False, None, "Replace the dataset in the output folder.")
    prune: bool = setting(False, None, "Drop the rows of inputs that have vanished since the last run.")
    dry_run: bool = setting(False, None, "Sample the input and describe the run, but write nothing.")
    quiet: bool = setting(False, None, "Show no progress and no summary.")
    json_: bool = setting(False, None, "Print the summary to standard output as one JSON object.")


GROUPS: tuple[type[Group], ...] = (ReadSettings, ShapeSettings, RunSettings)


def keywords(groups: Iterable[type[Group]] = GROUPS) -> dict[str, Any]:
    """Each keyword's declaration. A last underscore only keeps a name clear of pydantic's own."""
    return {name.removesuffix("_"): field for group in groups for name, field in group.model_fields.items()}


@dataclass(frozen=True)
class Settings:
    read: ReadSettings
    shape: ShapeSettings
    run: RunSettings

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        known = keywords()
        for name in options.keys() - known.keys():
            raise InputError(f"There is no setting {name!r}.{did_you_mean(name, known)}")
        run = RunSettings.pick({**options, "json_": options.get("json")})
        return cls(ReadSettings.pick(options), ShapeSettings.pick(options), run)

    def recorded(self) -> dict[str, Any]:
        """The settings that decide a dataset's bytes."""
        read, shape = self.read.model_dump(mode="json"), self.shape.model_dump(mode="json")
        return {**read, **shape, "partition_size": self.run.partition_size}


def changed_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded settings less the defaults, so that a setting which a later release adds changes nothing."""
    defaults = Settings.parse({}).recorded()
    return {name: value for name, value in recorded.items() if defaults.get(name) != value}
