"""`--chosen` with `--rejected`: a prompt and two answers, which part where TRL's `DPOTrainer` parts them.

Each answer is encoded together with the prompt, since tokens can merge across the border. The prompt's ids are those
with which all three encodings start.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.chat.conversation import ASSISTANT, SYSTEM_ROLES, USER, BadChat, Chat, Message, RenderedExample
from tokenmill.tasks.chat.messages import prepend_context
from tokenmill.tasks.chat.render_process import SubprocessChatRenderer
from tokenmill.tasks.common.arrays import TokenValues
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.answers import (
    PromptAndAnswers,
    TextOrMessages,
    as_messages,
    check_formats_not_mixed,
    join_prompt_and_answer,
)
from tokenmill.tasks.render.examples import add_special_tokens_to_plain_texts, encode_examples, render_records
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.shape.columns import PREFERENCE_NAMES, Objective
from tokenmill.tasks.shape.fit import count_common_prefix

ASKING_ROLES = (USER, *SYSTEM_ROLES)


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--chosen`."""
    if (rejected := settings.tuning.rejected) is None:
        raise InputError("--chosen needs the other answer too.", "Add --rejected COLUMN, or use --completion.")
    fields = PromptAndAnswers.parse(settings, {"--chosen": column, "--rejected": rejected})
    return Renderer(
        fields.inputs,
        fields.render,
        PREFERENCE_NAMES,
        encode=partial(_encode_preferences, fields),
        objective=Objective.PREFERENCE,
        side=fields.side,
        flags=fields.flags,
    )


def _encode_preferences(
    fields: PromptAndAnswers, arrays: Sequence[pa.Array], encoder: BatchEncoder
) -> list[TokenValues]:
    def read(*cells: str) -> tuple[Chat, Chat] | list[RenderedExample]:
        context, prompt, answers = fields.read(cells, encoder)
        if not all(answers):
            return [RenderedExample("")] * 3
        if context:
            wholes, length = _build_chat_pair(prompt, answers)
            chosen, rejected = (prepend_context(context, whole, length) for whole in wholes)
            return chosen, rejected
        texts = [f"{prompt}{answer}" for answer in answers]
        length = len(prompt) if "--prompt" in fields.templates else _count_common_prefix(*texts)
        return [RenderedExample(text) for text in (texts[0][:length], *texts)]

    columns, is_plain = render_records(arrays, encoder, read, SubprocessChatRenderer.render_preferences, width=3)
    check_formats_not_mixed(encoder.counts)
    encoded = [encode_examples(examples, encoder, is_plain) for examples in columns]
    prompt = add_special_tokens_to_plain_texts(encoded[0], encoder.tokenizer_info, is_plain, ends=False)
    wholes = [add_special_tokens_to_plain_texts(whole, encoder.tokenizer_info, is_plain) for whole in encoded[1:]]
    shared = np.minimum(*(count_common_prefix(prompt.tokens, whole.tokens) for whole in wholes))
    answers = [whole.sliced(shared, whole.tokens.lengths - shared) for whole in wholes]
    return [prompt.sliced(np.zeros_like(shared), shared), *answers]


def _build_chat_pair(prompt: TextOrMessages, answers: Sequence[TextOrMessages]) -> tuple[list[list[Message]], int]:
    """The two whole conversations, and how many messages of each are the prompt."""
    wholes, lengths = map(list, zip(*(join_prompt_and_answer(prompt, answer) for answer in answers), strict=True))
    for own, other in ((0, 1), (1, 0)):
        # As in ms-swift, one answer may be a whole conversation, and the other only what takes the place of its end.
        said = as_messages(answers[own], ASSISTANT)
        if not lengths[other] and _count_prompt_messages(wholes[other]) and not _count_prompt_messages(said):
            wholes[own], lengths[own] = wholes[other][: _count_prompt_messages(wholes[other])] + said, 0
    shared = _count_common_prefix(*([one.comparison_key for one in whole] for whole in wholes))
    length = max(min(*lengths, shared), _count_prompt_messages(wholes[0][:shared])) if any(lengths) else shared
    for flag, whole in zip(("chosen", "rejected"), wholes, strict=True):
        _check_preference_answer(flag, whole[length:], has_prompt=length > 0)
    return [wholes[0], wholes[0][:length] + wholes[1][length:]], length


def _check_preference_answer(name: str, answer: Sequence[Message], *, has_prompt: bool) -> None:
    """Raise BadChat unless all of an answer can be trained, since a preference has no mask."""
    if not has_prompt:
        raise BadChat(
            "the two conversations share no message, so there is no prompt", "Fix the record, or add --prompt"
        )
    if answer[0].role != ASSISTANT or _count_prompt_messages(answer):
        role = answer[max(_count_prompt_messages(answer) - 1, 0)].role
        raise BadChat(
            f"the {name} answer has a message of the role {role!r}, which would be trained as the assistant's",
            "Give it the role assistant, or move it to the prompt",
        )
    if any(one.is_trained is False or one.has_untrained_parts for one in answer):
        raise BadChat(
            f"the {name} answer has a loss flag, but a preference trains all of an answer",
            "To train it anyway, name the flag with --ignore",
        )


def _count_prompt_messages(messages: Sequence[Message]) -> int:
    """How many messages there are through the last one of the user or the system."""
    return max((number for number, one in enumerate(messages, 1) if one.role in ASKING_ROLES), default=0)


def _count_common_prefix(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How many characters or messages two answers share. They keep a last space, and at least one item each."""
    for length, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return length - (length > 0 and chosen[length - 1] == " ")
    return min(len(chosen), len(rejected)) - 1
