"""A text's language, by py3langid, and whether its script is the Latin one."""

import re
from functools import cache
from typing import Any

from tokenmill.tasks.common.memory import release_free_memory
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.cleaning import UNDETERMINED

MODEL_BYTES = 85 * MB
EXCERPTS, EXCERPT_CHARS = 6, 200  # more text takes longer, and hardly changes a verdict

LETTERS = re.compile(r"[^\W\d_]+")
LATIN = re.compile(r"[\x00-\u036f\u1e00-\u1eff]+")
# Of the letters' bytes. It is low, since a manual in another script quotes much that is English.
OTHER_SCRIPT_SHARE = 0.25


def identify_language(text: str) -> str:
    """The code of a text's language, such as "en", by excerpts from all over it."""
    sample = _take_excerpts(text)
    return str(_load_model().classify(sample)[0]) if LETTERS.search(sample) else UNDETERMINED


def is_latin_script(text: str) -> bool:
    """Whether a text is written in Latin letters, as English is."""
    if text.isascii():
        return True
    letters = "".join(LETTERS.findall(_take_excerpts(text)))
    return len(LATIN.sub("", letters).encode()) <= OTHER_SCRIPT_SHARE * len(letters.encode())


def _take_excerpts(text: str) -> str:
    if len(text) <= EXCERPTS * EXCERPT_CHARS:
        return text
    step = len(text) // EXCERPTS
    starts = range((step - EXCERPT_CHARS) // 2, step * EXCERPTS, step)
    return " ".join(text[start : start + EXCERPT_CHARS] for start in starts)


@cache
def _load_model() -> Any:
    # A model of our own, since the module's one may have been narrowed to some languages by the user's code.
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    model = LanguageIdentifier.from_model_file(MODEL_FILE)
    release_free_memory()
    return model
