"""The errors that users see. Each message names the place, the cause and the remedy."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

# Each flag that has a keyword in Python, with its choices if it has any, or None if it is a switch. A group of
# settings adds its own as it is declared.
FLAGS: dict[str, Collection[str] | None] = dict.fromkeys(
    ("--output", "--tokenizer", "--like", "--preset", "--extend", "--against"), ()
)
QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
RAISED = "raised an exception:\n\n"  # before the traceback of the user's code
# Quoted text and a traceback are matched only to be passed over, since they are the user's.
FLAG = re.compile(rf"(?<!\w)(?:{QUOTED})|{RAISED}(?s:.*)|(?<![^\s(])(?P<flag>--[a-z][a-z-]*)(?![\w/=]|\.\w)")
VALUE = re.compile(rf" ({QUOTED}|(?!--|\()\S*[^\s.,:;)])([.,:;)]?)")


class TokenmillError(Exception):
    """The run failed. The command exits with 1.

    The cause and the remedy are whole sentences, which are written with flags. As attributes and in `str(error)` they
    have the keywords of Python instead. `place` is the file, the record or the setting at fault, unless the cause
    names that.
    """

    def __init__(self, cause: str, remedy: str = "", place: str = "") -> None:
        super().__init__(cause, remedy.strip(), place)

    @property
    def cause(self) -> str:
        """What is wrong."""
        return flags_to_keywords(self.args[0])

    @property
    def remedy(self) -> str:
        """What to do about it. It is empty if the cause says that."""
        return flags_to_keywords(self.args[1])

    @property
    def place(self) -> str:
        """Where it is wrong."""
        return flags_to_keywords(self.args[2])

    def __str__(self) -> str:
        return flags_to_keywords(self.with_flags())

    def with_flags(self, *, remedy: bool = True) -> str:
        """The message as the command prints it."""
        cause, advice, place = self.args
        message: str = f"{place}: {cause}" if place else cause
        gap = "" if message.endswith("\n") else " "  # a cause may end with a list
        return f"{message}{gap}{advice}" if advice and remedy else message

    def after(self, sentence: str) -> Self:
        """The same error, as the reason for what a sentence before it says."""
        return type(self)(f"{sentence} {self.with_flags(remedy=False)}", self.args[1])

    def within(self, outer: str) -> Self:
        """The same error with a wider place before its own, such as the step of a job."""
        cause, remedy, place = self.args
        return type(self)(cause, remedy, f"{outer}: {place}" if place else outer)


class InputError(TokenmillError, ValueError):
    """A wrong call or bad input, which a rerun will not cure. The command exits with 2."""


class StorageError(TokenmillError):
    """A failure to read or write that may pass by itself, so its partition is tried again."""


class InputChanged(TokenmillError):
    """A database is no longer as the run first saw it. The run starts over, and keeps what has not changed."""


def flags_to_keywords(message: str) -> str:
    """Respell the flags in a message as keywords: `--memory 2GB --overwrite` becomes `memory="2GB" overwrite=True`."""
    respelled, start = "", 0
    while match := FLAG.search(message, start):
        respelled, start = respelled + message[start : match.start()], match.end()
        if (flag := match["flag"]) in FLAGS:
            keyword, (value, length) = flag[2:].replace("-", "_"), _read_value(FLAGS[flag], respelled, message[start:])
            respelled, start = respelled + (f"{keyword}={value}" if value else f"`{keyword}`"), start + length
        else:
            respelled += match[0]
    return respelled + message[start:]


def _read_value(choices: Collection[str] | None, before: str, after: str) -> tuple[str, int]:
    """The value that a message gives to a flag, as Python, and how much of the text after the flag it takes."""
    if choices is None:
        return "True", 0
    if not (match := VALUE.match(after)) or before.endswith((" a ", " the ", " that ")):  # as in "a --map function"
        return "", 0
    word, ends_clause = match.groups()
    if re.fullmatch(rf"{QUOTED}|-?[\d.]+|[A-Z]+", word):  # a literal already, or a placeholder
        return word, match.end(1)
    is_value = word in choices if choices else ends_clause or word[0].isdigit() or "=" in word
    return (f'"{word}"', match.end(1)) if is_value else ("", 0)


@contextmanager
def tokenizer_errors(cause: str, remedy: str, place: str = "") -> Iterator[None]:
    """Turn a failure of `tokenizers` or transformers into bad input, with their words at the {} in `cause`.

    They raise nothing more specific than Exception, and a panic in Rust is not even that.
    """
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        theirs = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
        raise InputError(cause.replace("{}", theirs), remedy, place) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def quote_names(names: Iterable[object], most: int = 30) -> str:
    """Quoted names for a message. Quoting also keeps control characters off the terminal."""
    # A long one loses its middle, since a path is told from others by its end.
    quoted = [text if len(text := repr(name)) <= 80 else f"{text[:27]}...{text[-50:]}" for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


class NeedsOwnProcess(Exception):
    """The work would import transformers or compile, and neither gives its memory back to the process."""


class RecordFault(NamedTuple):
    """Why a record is bad, and what to do about it. Neither ends with a full stop, since the reader adds to both."""

    cause: str
    remedy: str

    @property
    def is_drop(self) -> bool:
        """Whether the record is only dropped, and is no bad one. See `drop_as`."""
        return not self.remedy

    def about(self, subject: str) -> "RecordFault":
        """The same fault, with some words before its cause, such as the name of the column."""
        return RecordFault(f"{subject} {self.cause}", self.remedy)

    def as_error(self, place: str) -> InputError:
        """The error that stops a run at this record."""
        return InputError(f"{self.cause}.", f"{self.remedy}.", place)


def drop_as(reason: str) -> RecordFault:
    """The fault of a record that is sound, and is left out. It is counted under this reason, and stops no run."""
    return RecordFault(reason, "")


class RecordError(Exception):
    """One record is bad. Whoever catches this notes its fault, and goes on with the next record."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.fault = RecordFault(cause, remedy)
