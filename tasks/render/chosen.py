"""`--chosen` with `--rejected`: a prompt and two answers, which part where TRL's `DPOTrainer` parts them.

Each answer is encoded together with the prompt, since tokens can merge across the border. The prompt's ids are those
with which all three encodings start.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import TokenValues
from tokenmill.tasks.chat.messages import BadChat, chat_of
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.render.answers import PromptAndAnswers
from tokenmill.tasks.render.masks import PASSED_ON, each_record
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.render.special_tokens import unended, with_special_tokens
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.shape.columns import PREFERENCE_NAMES, Objective
from tokenmill.tasks.shape.fit import shared_lengths


class _Texts(NamedTuple):
    prompt: str = ""
    with_chosen: str = ""
    with_rejected: str = ""
    is_plain: bool = False


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--chosen`."""
    tuning = settings.tuning
    if tuning.rejected is None:
        raise InputError("--chosen needs the other answer too. Add --rejected COLUMN, or use --completion.")
    flags = {"--prompt": tuning.prompt, "--chosen": column, "--rejected": tuning.rejected}
    fields = PromptAndAnswers.parse(flags, is_always_chat=tuning.chat_template is not None)
    return Renderer(
        fields.inputs,
        fields.render,
        PREFERENCE_NAMES,
        encode=partial(_encode, fields),
        objective=Objective.PREFERENCE,
        optional_inputs=PASSED_ON,
        flags=fields.flags,
    )


def _encode(fields: PromptAndAnswers, arrays: Sequence[pa.Array], encoder: BatchEncoder) -> list[TokenValues]:
    *columns, plain = zip(*each_record(arrays, encoder, partial(_texts_of, fields, encoder), _Texts()), strict=True)
    is_plain = np.array(plain)
    encoded = [encoder.encode(pa.array(texts, pa.string()), may_spell_special=not is_plain.all()) for texts in columns]
    prompt = with_special_tokens(encoded[0], encoder.facts, is_plain, ends=False)
    wholes = [with_special_tokens(whole, encoder.facts, is_plain) for whole in encoded[1:]]
    encoder.count(unended_records=unended(wholes[0].tokens, encoder.facts, is_plain))
    shared = np.minimum(*(shared_lengths(prompt.tokens, whole.tokens) for whole in wholes))
    answers = [whole.sliced(shared, whole.tokens.lengths - shared) for whole in wholes]
    return [prompt.sliced(np.zeros_like(shared), shared), *answers]


def _texts_of(fields: PromptAndAnswers, encoder: BatchEncoder, *cells: str) -> _Texts:
    *sources, tools, options = cells
    parts: list[Any] = fields.parts_of(sources)
    prompt, chosen, rejected = parts
    if not chosen or not rejected:
        return _Texts()
    if not prompt and (isinstance(prompt, list) or "--prompt" not in fields.templates):
        length = _prompt_length(chosen, rejected)
        prompt, chosen, rejected = chosen[:length], chosen[length:], rejected[length:]
    if isinstance(prompt, str):
        return _Texts(prompt, prompt + chosen, prompt + rejected, is_plain=True)
    if not prompt:
        raise BadChat("the two conversations share no message, so there is no prompt. Fix the record, or add --prompt")
    chats = encoder.facts.chat_renderer()
    return _Texts(
        chats.text_of(chat_of(prompt, tools, options), as_prompt=True),
        chats.text_of(chat_of(prompt + chosen, tools, options)),
        chats.text_of(chat_of(prompt + rejected, tools, options)),
    )


def _prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How many characters or messages two answers share. They keep a last space, and at least one item each."""
    for length, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return length - (length > 0 and chosen[length - 1] == " ")
    return min(len(chosen), len(rejected)) - 1
