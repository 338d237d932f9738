"""Tell whether a column or a message's field that we do not read bears on training, or is plain metadata.

Every trainer has spellings of its own, so this goes by the words in a name and by the shape of the value. A wrong guess
costs the user one `--ignore`, and never changes a row.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from tokenmill.tasks.chat.conversation import BadChat
from tokenmill.tasks.chat.serialized import parse_serialized
from tokenmill.tasks.chat.tools import ARGUMENT_FIELDS, SCHEMA_FIELDS


class FieldKind(Enum):
    """What a field looks like, in the words of a message."""

    LOSS_FLAG = "a loss flag"
    SYSTEM = "a system prompt"
    HISTORY = "a history of earlier turns"
    TOOLS = "tools"
    MEDIA = "an image, a video or a sound"
    REASONING = "reasoning"
    CONTEXT = "a part of the prompt"
    QUESTION = "the prompt, or a part of it"
    ANSWER = "the answer"


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name with one of these words is of that kind, if its value suits it.
KIND_WORDS = {
    FieldKind.LOSS_FLAG: _word_set(
        "loss train training trained trainable learn learnable mask masked masking unmask weight weights "
        "supervise supervised sft grad gradient backprop desirable undesirable kto thumbs"
    ),
    FieldKind.SYSTEM: _word_set("system sys systemprompt sysprompt preamble persona guidelines directive developer"),
    FieldKind.HISTORY: _word_set(
        "history hist histories past previous prev prior earlier turns dialog dialogue conversation conversations "
        "messages chat memory shots fewshot demonstrations"
    ),
    FieldKind.TOOLS: _word_set("tool tools toolset function functions funcs api apis plugins skills"),
    FieldKind.REASONING: _word_set("reasoning thinking think thought thoughts cot scratchpad"),
}
# These words are so common that they count only if the name has no others but FILLERS.
WHOLE_NAME_WORDS = {
    FieldKind.LOSS_FLAG: _word_set(
        "label target skip ignore ignored exclude excluded include last predict preferred chosen rejected context"
    ),
    FieldKind.MEDIA: _word_set("image images img imgs video videos audio audios attachments"),
    FieldKind.CONTEXT: _word_set("context contexts instruction instructions document documents passage passages"),
    FieldKind.QUESTION: _word_set(
        "input inputs prompt question query choices options article knowledge schema sql context"
    ),
    FieldKind.ANSWER: _word_set("completion response answer output chosen"),
}
FILLERS = _word_set(
    "is should do no not to be on in for this only flag turn message msg prompt instruction text content string "
    "template default custom meta extra additional user url urls path paths file files"
)
# A name that ends or starts with one of these describes a thing, and does not hold it.
DESCRIBING_ENDS = _word_set(
    "id ids uuid hash fingerprint count length len size name names version type source score rating date time "
    "timestamp timestamps lang language category split set index idx title summary choice used effort kg lbs rate"
)
DESCRIBING_STARTS = _word_set("num n total original raw attention judge grader annotator critic reward")
# A text or a conversation under such a name is another one beside the record's own, or a remark on it.
ALTERNATIVES = _word_set(
    "chosen rejected preferred negative positive original raw candidate candidates response responses answer answers "
    "output outputs completion completions generation generations translated translation critique feedback comment"
)
SWITCHED_OFF_BY_YES = _word_set(
    "mask masked masking skip ignore ignored exclude excluded undesirable rejected down no not only"
)
FLAG_VALUES = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}

WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_a-zA-Z]+")
NESTED_START = re.compile(r"""\s*(?:\[\s*(?:[\[{('"]|array\()|\{\s*['"])""")
PERSONA_START = re.compile(r"\s*(?:You are an? |You're an? |Act as an? |你是一)")
SENTENCE = re.compile(r"\S\s.*[.?!:]\s*\Z|\?\s*\Z|[。？！]|(?:\S+\s+){5}|[\u3040-\u9fff]{6}", re.DOTALL)
REFERENCE = re.compile(r"\S+\.[a-z]{2,4}|https?://\S+")  # to a document, which is not its text
CONTAINER_IMAGE = re.compile(r"[\w./-]+:[\w.-]+")
SNIFFED_CHARS = 200
EMPTY: tuple[Any, ...] = (None, "", [], {})


@lru_cache(1024)
def split_name_into_words(name: str) -> tuple[str, ...]:
    """The words of a name in lower case, whether it is written as `chat_history`, `chatHistory` or otherwise."""
    return tuple(word.casefold() for word in WORD.findall(name.replace("CoT", "Cot")))


@lru_cache(1024)
def classify_field_name(name: str) -> tuple[FieldKind, ...]:
    """The kinds that a name alone suggests."""
    words = split_name_into_words(name)
    if not words or words[-1] in DESCRIBING_ENDS or words[0] in DESCRIBING_STARTS:
        return ()
    if words[0] == "in" and len(words) > 2:  # as in `in_gsm8k_train`, which tells of another dataset
        return ()
    named = (kind for kind, own in KIND_WORDS.items() if own.intersection(words))
    whole = (kind for kind, own in WHOLE_NAME_WORDS.items() if own.intersection(words) and (own | FILLERS) >= {*words})
    return (*named, *whole)


def classify_column(name: str, value: Any) -> FieldKind | None:
    """Guess what a column holds, or return None for metadata. Pass the value through `parse_if_nested` first."""
    if value in EMPTY:
        return None
    words = split_name_into_words(name)
    if kind := next((kind for kind in classify_field_name(name) if _value_fits_kind(kind, words, value)), None):
        return kind
    if _looks_like_tools(value) or (isinstance(value, dict) and any(map(_looks_like_tools, value.values()))):
        return FieldKind.TOOLS
    if ALTERNATIVES.intersection(words):
        return None
    if _looks_like_turns(value):
        return FieldKind.HISTORY
    return FieldKind.SYSTEM if isinstance(value, str) and PERSONA_START.match(value) else None


def classify_message_field(name: str, value: Any, *, is_nested: bool = False) -> FieldKind | None:
    """Guess what a message's field holds, or return None for metadata. Less makes it suspect than a column."""
    kind = classify_column(name, value)
    if kind is FieldKind.ANSWER or (kind is FieldKind.LOSS_FLAG and is_nested and is_default_loss_flag(name, value)):
        return None
    if kind or value in EMPTY:
        return kind
    if FieldKind.TOOLS in classify_field_name(name) and any(extract_texts(value)):
        return FieldKind.TOOLS
    if (name, value) == ("channel", "analysis") or (name in ("analysis", "rationale") and isinstance(value, str)):
        return FieldKind.REASONING
    inner = value.items() if isinstance(value, dict) and not is_nested else ()
    kinds = (classify_message_field(own, item, is_nested=True) for own, item in inner)
    return next((one for one in kinds if one not in (None, FieldKind.CONTEXT, FieldKind.QUESTION)), None)


def parse_if_nested(value: Any) -> Any:
    """A value, or the list or the object that it spells if it is such a text."""
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="replace")
    if isinstance(value, str) and (NESTED_START.match(value) or value in ("[]", "{}", "null")):
        with suppress(BadChat):
            return parse_serialized(value, "")
    return value


def read_flag_as_number(value: Any) -> float | None:
    """A flag or a weight as a number, however it is spelt. None if it is neither."""
    if isinstance(value, str):
        with suppress(ValueError):
            return FLAG_VALUES[word] if (word := value.strip().casefold()) in FLAG_VALUES else float(word)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def is_default_loss_flag(name: str, value: Any) -> bool:
    """Whether a loss flag on a whole record asks for what happens anyway."""
    is_inverted = bool(SWITCHED_OFF_BY_YES.intersection(split_name_into_words(name)))
    masks_user = is_inverted and isinstance(value, str) and value.casefold() in ("user", "human")  # NeMo's default
    return masks_user or read_flag_as_number(value) == (0 if is_inverted else 1)


def extract_texts(value: Any) -> Iterator[str]:
    """The texts in a value, stripped, less those that only say whose turn or what type something is."""
    waiting = [value]
    while waiting:
        if isinstance(one := waiting.pop(), str) and one.strip():
            yield one.strip()
        elif isinstance(one, dict):
            waiting += [item for name, item in reversed(one.items()) if name not in ("role", "from", "type")]
        elif isinstance(one, list | tuple):
            waiting += reversed(one)


def _value_fits_kind(kind: FieldKind, words: tuple[str, ...], value: Any) -> bool:
    """Whether a value fits a kind. A plain name, such as `sys_prompt`, needs less of it than `operating_system`."""
    is_plain_name = len({*words} - FILLERS) <= 1
    if kind is FieldKind.LOSS_FLAG:
        return _looks_like_loss_flag(words, value)
    text = value.strip() if isinstance(value, str) else ""
    if isinstance(value, bool) or text.casefold() in ("true", "false"):
        return False
    if kind is FieldKind.MEDIA:
        return isinstance(value, str | list | dict) and not CONTAINER_IMAGE.fullmatch(text)
    if kind in (FieldKind.CONTEXT, FieldKind.QUESTION, FieldKind.ANSWER):
        is_numbers = len(words) == 1 and isinstance(value, int | float | list)
        return not REFERENCE.fullmatch(text) and (any(extract_texts(value)) or is_numbers)
    first = value[0] if isinstance(value, list) else None
    if kind is FieldKind.TOOLS and isinstance(first, dict):
        return any(name in first for name in ("name", "description", "function"))
    if kind is FieldKind.TOOLS and isinstance(value, dict):
        return any(isinstance(item, list | dict) and item for item in value.values())
    if kind is FieldKind.SYSTEM and is_plain_name and words[0].startswith("sys"):
        return any(extract_texts(value))
    if "persona" in words and text.startswith(("A ", "An ")):  # of whom the record was written for
        return False
    if kind is FieldKind.REASONING and is_plain_name:  # but not a switch, such as "on" or "medium"
        return any(len(one) > 8 or not one.isalpha() for one in extract_texts(value))
    if kind is FieldKind.HISTORY and is_plain_name and words[-1].startswith("hist") and isinstance(first, list | dict):
        return True
    return not ALTERNATIVES.intersection(words) and any(map(_is_sentence, extract_texts(value)))


def _looks_like_loss_flag(words: tuple[str, ...], value: Any) -> bool:
    is_weight = not {"weight", "weights", "scale", "multiplier", "factor"}.isdisjoint(words)
    is_own_word = bool(KIND_WORDS[FieldKind.LOSS_FLAG].intersection(words))
    if isinstance(value, list):  # of a flag for each turn, the numbers of turns, or ranges of characters
        names = value[0] if isinstance(value[0], dict) else ()
        is_ranges = any(FieldKind.LOSS_FLAG in classify_field_name(str(name)) for name in names)
        numbers = value[0] if isinstance(value[0], list) else value
        return is_own_word and (is_ranges or all(isinstance(item, int | float) for item in numbers))
    word = value.strip().casefold() if isinstance(value, str) else ""
    if word in ("user", "human", "assistant", "gpt", "all", "last", "yes", "no", "on", "off"):
        return is_own_word
    if word in ("undesirable", "rejected", "bad", "negative"):
        return is_own_word or "label" in words
    if not is_own_word and not {"context", "chosen", "rejected"}.isdisjoint(words):  # a number may be their text
        return isinstance(value, bool) or word in ("true", "false")
    number = read_flag_as_number(value)
    return number is not None and number == number and (is_weight or number in (-1, 0, 1))


def _looks_like_tools(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and isinstance(first.get("function"), dict):
        return "name" in first["function"]
    fields = (*SCHEMA_FIELDS, ARGUMENT_FIELDS[0])
    is_schema = isinstance(first, dict) and "name" in first and any(name in first for name in fields)
    return is_schema and (isinstance(value, list) or "description" in first)  # a lone one may describe a model


def _looks_like_turns(value: Any) -> bool:
    """Whether a value is a list of messages, or of pairs of a question and an answer."""
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        speakers = {str(item.get("role") or item.get("from")).casefold() for item in _list_dicts(value)}
        is_pair = bool(first.keys() & {"human", "user"}) and bool(first.keys() & {"assistant", "gpt", "bot"})
        return is_pair or not speakers.isdisjoint(("user", "human", "system"))
    is_pair = isinstance(first, list | tuple) and len(first) == 2 and all(isinstance(text, str) for text in first)
    return is_pair and any(map(_is_sentence, extract_texts(value)))


def _list_dicts(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _is_sentence(text: str) -> bool:
    return bool(SENTENCE.search(text[-SNIFFED_CHARS:]))
