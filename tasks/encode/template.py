"""The special tokens that a tokenizer puts around a text or a pair, learnt by watching it do so."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson
from tokenizers import Tokenizer

from tokenmill.tasks.common.errors import tokenizer_errors
from tokenmill.tasks.encode.config import Config


class Slot(NamedTuple):
    """One place in a template: a text or a special token, with its type id."""

    sequence: int | None  # 0 or 1 for a text, None for a special token
    token_id: int
    type_id: int


Template = tuple[Slot, ...]

# No vocabulary has these, so they stand out among the special tokens.
PLACEHOLDER_IDS = {"a": 2**31 - 2, "b": 2**31 - 1}


def read_template(config: Config, *, pair: bool, special_tokens: bool) -> Template:
    """The template of a tokenizer's post-processor, for one text or for a pair."""
    model = {"type": "WordLevel", "vocab": PLACEHOLDER_IDS, "unk_token": "a"}
    probe = Tokenizer.from_buffer(orjson.dumps({"model": model, "post_processor": config["post_processor"]}))
    with tokenizer_errors("The tokenizer's post-processor fails: {}.", "Check the special tokens in its template."):
        encoding = probe.encode("a", "b" if pair else None, add_special_tokens=special_tokens)
    sequences = {token_id: index for index, token_id in enumerate(PLACEHOLDER_IDS.values())}
    return tuple(
        Slot(sequences[token_id], 0, type_id) if token_id in sequences else Slot(None, token_id, type_id)
        for token_id, type_id in zip(encoding.ids, encoding.type_ids, strict=True)
    )


def template_around(before: Sequence[int], after: Sequence[int]) -> Template:
    """The template that puts these special tokens around one text."""
    return (*(Slot(None, token, 0) for token in before), Slot(0, 0, 0), *(Slot(None, token, 0) for token in after))
