"""`--chat`: each record is a conversation, in which the assistant's turns are trained."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import TokenValues
from tokenmill.tasks.chat.messages import Chat, chat_of, messages_of, parsed
from tokenmill.tasks.chat.spans import Example
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.render.masks import PASSED_ON, collect_records, each_record, encode_masked
from tokenmill.tasks.render.nested import as_json
from tokenmill.tasks.render.protocol import Renderer, as_they_are
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.shape.columns import Objective


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--chat`."""
    if settings.shape.append_eos:
        raise InputError("A chat template ends each turn itself. Drop --append-eos.")
    if column in PASSED_ON:
        raise InputError(f"--chat {column}: that column is passed on to the template. Name the column of messages.")
    encode = partial(_encode, column, settings.tuning.train_on)
    return Renderer(
        {column: as_json}, as_they_are, encode=encode, objective=Objective.MASKED, optional_inputs=PASSED_ON
    )


def _encode(column: str, train_on: str, arrays: Sequence[pa.Array], encoder: BatchEncoder) -> list[TokenValues]:
    def parse(conversation: str, tools: str, options: str) -> Chat | None:
        messages = messages_of(parsed(conversation or "[]", repr(column)))
        return chat_of(messages, tools, options) if messages else None

    chats = each_record(arrays, encoder, parse, None)
    rendered = encoder.facts.chat_renderer().render_examples(list(filter(None, chats)), train_on)
    examples = collect_records((next(rendered) if chat else Example("") for chat in chats), encoder, Example(""))
    return [encode_masked(examples, encoder, np.zeros(len(examples), np.bool_))]
