"""What settings are made of: how a value is parsed from a flag or a keyword, and how it is shown."""

import codecs
import datetime
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tokenmill.tasks.common.errors import FLAGS, InputError, did_you_mean
from tokenmill.tasks.config.cleaning import ANY_LANGUAGE, FILTERS, LANGUAGES, REDACTIONS, RULES, UNDETERMINED
from tokenmill.tasks.config.conditions import parse_condition, parse_number
from tokenmill.tasks.config.formats import FORMAT_CHOICES
from tokenmill.tasks.user_code.bundle import UserFile, read_user_files
from tokenmill.tasks.user_code.function import UserFunction, parse_user_function

MOST_DIGITS = 19  # a longer number fits neither a manifest's JSON nor a kernel's integers
LONGEST_WAIT = 10**9  # seconds, or 31 years; the system's timers overflow at about 290
COUNT_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
THOUSANDS = re.compile(r"[,_](?=[0-9]{3}(?![0-9]))")
COUNT = re.compile(r"([0-9]{1,30}(?:\.[0-9]*)?(?:E[0-9]{1,2})?) ?([KMBGT]?)")

PATH_AND_COLUMN = re.compile(r"(.+):([^:/\\]+)", re.DOTALL)


def split_path_and_column(word: str) -> tuple[str, str]:
    """Parse `PATH[:COLUMN]`. The column is `text` unless one is named."""
    match = PATH_AND_COLUMN.fullmatch(word)
    return (match[1], match[2]) if match and not os.path.exists(word) else (word, "text")


class AcceptedType(NamedTuple):
    """In a setting's annotation: the type of its keyword in Python, which is wider than the parsed value's."""

    source: str


def setting(default: Any, metavar: str | None, help: str, *, repeatable: bool = False) -> Any:
    """Declare a setting, with its default and what its flag shows in `--help`."""
    return Field(default, description=help, json_schema_extra={"metavar": metavar, "repeatable": repeatable})


def keyword_to_flag(keyword: str) -> str:
    """The flag for a keyword. "recipe" and "source" stay as they are, since no single flag gives them."""
    if keyword == "map_imports":
        return "the modules that --map imports"
    if keyword == "tgt_lang":
        return "the tokenizer's tgt_lang"
    return keyword if keyword in ("recipe", "source") else "--" + keyword.replace("_", "-")


def literal_choices(annotation: Any) -> tuple[str, ...]:
    """The words that a setting of this type may be, or nothing if it is not limited to some."""
    literals = (kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal)
    return get_args(next(literals, None))


def format_setting(value: Any) -> str:
    """A recorded setting's value, as a message shows it."""
    if isinstance(value, dict) and value.keys() == {"name", "sha256"}:
        return f"{value['name']} ({value['sha256'][:12]})"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return ", ".join(map(format_setting, value))
    if isinstance(value, dict):
        value = [f"{name}={item}".removeprefix("=") for name, item in value.items()]
    if isinstance(value, list | tuple):
        return (
            " ".join(shlex.quote(word if isinstance(word, str) else f"{word[0]}={word[1]:g}") for word in value)
            or "not given"
        )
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


def _as_names(value: Any) -> Any:
    """A list keeps the commas in its names."""
    names = [name.strip() for name in (value.split(",") if isinstance(value, str) else _as_words(value))]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("give each name once, with commas between them")
    return names


def _as_lengths(value: Any) -> Any:
    return {name: length for name, _, length in (word.rpartition("=") for word in _as_words(value))}


def _as_factors(value: Any) -> Any:
    pairs = [word.rpartition("=") for word in _as_words(value)]
    if not all(name for name, _, _ in pairs):
        raise ValueError("give each name with its number, as NAME=0.5 or in Python as a dict")
    return list({name: factor for name, _, factor in pairs}.items())


def _as_count(value: Any) -> Any:
    """A number that may end in a unit, as in 1.5B."""
    if not isinstance(value, str):
        return value
    if not (match := COUNT.fullmatch(THOUSANDS.sub("", value).strip().upper())):
        raise ValueError("give a number such as 500000, 300M, 2B or 1.5T")
    return round(Decimal(match[1]) * COUNT_UNITS[match[2]])


def _as_chars(value: Any) -> Any:
    return "".join(
        sorted({char for word in _as_words(list(value) if isinstance(value, set) else value) for char in word})
    )


def _as_codec(name: str) -> str:
    try:
        "".encode(name)
        # Codecs such as idna are not for files: they cannot go on after a bad byte.
        codecs.getincrementaldecoder(name)("backslashreplace").decode(b"", final=True)
    except (LookupError, ValueError):
        raise ValueError("there is no such encoding of text files; try utf-8, utf-16, cp1252 or latin-1") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _as_path(value: Any) -> Any:
    from tokenmill.tasks.io.files import check_path  # `--help` does not have to load fsspec

    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return check_path(path) if isinstance(path, str) else path
    except InputError:
        raise ValueError("a path cannot hold a NUL or half of a surrogate pair; remove it") from None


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


def _as_format(value: str) -> str:
    if value not in FORMAT_CHOICES:
        raise ValueError(f"input should be one of: {', '.join(FORMAT_CHOICES)}")
    return value


def _as_conditions(words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        parse_condition(word)
    return words


def _one_of(kind: str, choices: Collection[str], advice: str = "") -> BeforeValidator:
    """A validator of a list with commas, whose words must be among some choices."""

    def check(value: Any) -> list[str]:
        words = sorted({word.lower() for word in _as_comma_list(value)})
        for word in (word for word in words if word not in choices):
            raise ValueError(f"there is no {kind} {word!r}; {advice or 'choose from ' + ', '.join(choices)}")
        return words

    return BeforeValidator(check)


def _as_thresholds(value: Any) -> dict[str, float | None]:
    """A rule may go without its filter's name, if only one filter has it."""
    thresholds: dict[str, float | None] = {}
    for name, _, number in (map(str.strip, word.partition("=")) for word in _as_words(value)):
        found = [rule for rule in RULES if name in (rule, rule.partition(".")[2])]
        if len(found) != 1:
            advice = did_you_mean(name, RULES).rstrip("?").replace(" Did", "; did") or f"; they are {', '.join(RULES)}"
            raise ValueError(f"name one of {' and '.join(found)}" if found else f"there is no rule {name!r}{advice}")
        threshold, most = parse_number(number), 1 if RULES[found[0]].is_share else 10**12
        if number.lower() not in ("off", "none") and (threshold is None or not 0 <= threshold <= most):
            kind = "a share from 0 to 1" if most == 1 else "a number"
            raise ValueError(f"give {name}=VALUE, where the value is {kind}, or off")
        thresholds[found[0]] = None if threshold is None else float(threshold)
    return dict(sorted(thresholds.items()))


def _as_functions(value: Any) -> tuple[UserFunction, ...]:
    return tuple(map(parse_user_function, value if isinstance(value, list | tuple) else [value]))


Words = Annotated[tuple[str, ...], BeforeValidator(_as_words), AcceptedType("str | Sequence[str]")]
NamedWords = Annotated[Words, AcceptedType("str | Sequence[str] | Mapping[str, str]")]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_names), AcceptedType("str | Sequence[str]")]
Classes = Annotated[tuple[str, ...], BeforeValidator(_as_names), AcceptedType("str | Sequence[str] | Sequence[int]")]
Date = Annotated[datetime.date, AcceptedType("str | date")]
Emitted = Annotated[
    tuple[
        Literal["attention_mask", "token_type_ids", "length", "labels", "offsets", "word_ids", "special_tokens_mask"],
        ...,
    ],
    BeforeValidator(_as_comma_list),
    AcceptedType("str | Sequence[str]"),
]
Lengths = Annotated[
    dict[str, Annotated[int, Field(gt=0, lt=2**31)]],
    BeforeValidator(_as_lengths),
    AcceptedType("int | Mapping[str, int]"),
]
Factors = Annotated[
    tuple[tuple[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]], ...],
    BeforeValidator(_as_factors),
    AcceptedType("Mapping[str, float] | str | Sequence[str]"),
]
Shares = Annotated[
    tuple[tuple[str, Annotated[float, Field(ge=0, le=10**15, allow_inf_nan=False)]], ...],
    BeforeValidator(lambda value: sorted(_as_factors(value))),
    AcceptedType("Mapping[str, float] | str | Sequence[str]"),
]
# Up to here, a float counts single tokens.
TokenCount = Annotated[int, Field(gt=0, le=10**15), BeforeValidator(_as_count), AcceptedType("int | str")]
Chars = Annotated[str, BeforeValidator(_as_chars), AcceptedType("Collection[str]")]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Seconds = Annotated[int, Field(gt=0, lt=10**MOST_DIGITS), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT))]
Size = Annotated[ByteSize, Field(gt=0), AfterValidator(int), AcceptedType("int | str")]
Path = Annotated[str, BeforeValidator(_as_path), AcceptedType("str | PathLike[str]")]
Options = Annotated[dict[str, Any], BeforeValidator(_as_options), Field(repr=False), AcceptedType("Mapping[str, Any]")]
Dashboard = Annotated[str, BeforeValidator(_as_dashboard), AcceptedType("str | int")]
Codec = Annotated[str, AfterValidator(_as_codec)]
Delimiter = Annotated[str, AfterValidator(_as_delimiter)]
FormatName = Annotated[str, AfterValidator(_as_format)]
Conditions = Annotated[Words, AfterValidator(_as_conditions)]
Functions = Annotated[
    tuple[UserFunction, ...],
    PlainValidator(_as_functions),
    AcceptedType("Callable[[Any], Any] | str | Sequence[Callable[[Any], Any] | str]"),
]
UserFiles = Annotated[
    tuple[UserFile, ...],
    PlainValidator(lambda value: read_user_files(value if isinstance(value, list | tuple) else [value])),
    AcceptedType("str | PathLike[str] | Sequence[str | PathLike[str]]"),
]
Languages = Annotated[
    tuple[str, ...],
    _one_of("language", (*LANGUAGES, UNDETERMINED, ANY_LANGUAGE), f"give any, or some of: {' '.join(LANGUAGES)}"),
    AcceptedType("str | Sequence[str]"),
]
Filters = Annotated[tuple[str, ...], _one_of("filter", FILTERS), AcceptedType("str | Sequence[str]")]
Redactions = Annotated[tuple[str, ...], _one_of("kind of address", REDACTIONS), AcceptedType("str | Sequence[str]")]
Thresholds = Annotated[
    dict[str, float | None],
    BeforeValidator(_as_thresholds),
    AcceptedType("Mapping[str, float | None] | str | Sequence[str]"),
]
Paths = Annotated[Words, AcceptedType("str | PathLike[str] | Sequence[str | PathLike[str]]")]
Version = Annotated[str, BeforeValidator(str), AcceptedType("str | int")]


class SettingsGroup(BaseModel):
    """The base of every group of settings: a frozen pydantic model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        """Tell the errors how to spell this group's flags as keywords."""
        for name, field in cls.model_fields.items():
            FLAGS[keyword_to_flag(name.removesuffix("_"))] = (
                None if field.annotation is bool else literal_choices(field.annotation)
            )

    @field_validator("*")
    @classmethod
    def _check_digits(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int) and value >= 10**MOST_DIGITS and info.field_name != "seed":  # it has 64 bits
            raise ValueError(f"the number is too large; give one of at most {MOST_DIGITS} digits")
        return value

    @classmethod
    def pick(cls, options: Mapping[str, Any], spell: Callable[[str], str] = keyword_to_flag) -> Self:
        """This group's share of the options. None stands for the default."""
        try:
            return cls(**{name: options[name] for name in cls.model_fields if options.get(name) is not None})
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"].startswith("byte_size"):
                cause = "give a size such as 512MB or 4GB"
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise InputError(
                    f"{keyword_to_flag(name)} is needed.", f"{cls.model_fields[name].description}"
                ) from None
            given = (
                first["input"][0] if isinstance(first["input"], tuple) and len(first["input"]) == 1 else first["input"]
            )
            is_shown = cls.model_fields[name].repr and not isinstance(given, dict)
            place = f"{spell(name)} {given!r}" if is_shown else spell(name)
            raise InputError(f"{cause[0].lower()}{cause[1:]}.", place=place) from None
