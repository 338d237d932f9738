"""`--prompt` with `--completion`: the two are encoded as one text, of which the completion is trained."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import TokenValues
from tokenmill.tasks.chat.messages import chat_of
from tokenmill.tasks.chat.spans import Example
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.render.answers import PromptAndAnswers
from tokenmill.tasks.render.masks import PASSED_ON, each_record, encode_masked
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.render.special_tokens import unended, with_special_tokens
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.shape.columns import Objective


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--completion`."""
    tuning = settings.tuning
    if tuning.prompt is None:
        raise InputError("--completion answers a prompt. Add --prompt COLUMN, or use --chat for whole conversations.")
    flags = {"--prompt": tuning.prompt, "--completion": column}
    fields = PromptAndAnswers.parse(flags, is_always_chat=tuning.chat_template is not None)
    return Renderer(
        fields.inputs,
        fields.render,
        encode=partial(_encode, fields, tuning.train_on),
        objective=Objective.MASKED,
        optional_inputs=PASSED_ON,
        flags=fields.flags,
    )


def _encode(
    fields: PromptAndAnswers, train_on: str, arrays: Sequence[pa.Array], encoder: BatchEncoder
) -> list[TokenValues]:
    def example_of(prompt_cell: str, completion_cell: str, tools: str, options: str) -> tuple[Example, bool]:
        """The example, and whether it is plain text."""
        match fields.parts_of([prompt_cell, completion_cell]):
            case str(prompt), str(completion):
                text = prompt + completion
                return Example(text, [(0 if train_on == "all" else len(prompt), len(text))]), True
            case list(prompt), list(completion) if completion:
                chat = chat_of(prompt + completion, tools, options)
                return encoder.facts.chat_renderer().example_of(chat, train_on, len(prompt)), False
        return Example(""), False

    examples, plain = zip(*each_record(arrays, encoder, example_of, (Example(""), False)), strict=True)
    is_plain = np.array(plain)
    texts = encode_masked(examples, encoder, is_plain)
    texts = with_special_tokens(texts, encoder.facts, is_plain, trains_all=train_on == "all")
    encoder.count(unended_records=unended(texts.tokens, encoder.facts, is_plain))
    return [texts]
