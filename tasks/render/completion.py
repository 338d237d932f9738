"""`--prompt` with `--completion`: the two are encoded as one text, of which the completion is trained."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from tokenmill.tasks.chat.conversation import Chat, RenderedExample
from tokenmill.tasks.chat.messages import prepend_context
from tokenmill.tasks.common.arrays import TokenValues
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.answers import PromptAndAnswers, check_formats_not_mixed, join_prompt_and_answer
from tokenmill.tasks.render.examples import add_special_tokens_to_plain_texts, encode_with_loss_mask, render_records
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.shape.columns import Objective


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--completion`."""
    if settings.tuning.prompt is None:
        raise InputError(
            "--completion answers a prompt.", "Add --prompt COLUMN, or use --chat for whole conversations."
        )
    fields = PromptAndAnswers.parse(settings, {"--completion": column})
    return Renderer(
        fields.inputs,
        fields.render,
        encode=partial(_encode_completions, fields, settings.tuning.train_on),
        objective=Objective.MASKED,
        side=fields.side,
        flags=fields.flags,
    )


def _encode_completions(
    fields: PromptAndAnswers, train_on: str, arrays: Sequence[pa.Array], encoder: BatchEncoder
) -> list[TokenValues]:
    def read(*cells: str) -> Chat | list[RenderedExample]:
        context, prompt, [completion] = fields.read(cells, encoder)
        if context:
            return (
                prepend_context(context, *join_prompt_and_answer(prompt, completion))
                if completion
                else [RenderedExample("")]
            )
        text = f"{prompt}{completion}"
        return [RenderedExample(text, [(0 if train_on == "all" else len(prompt), len(text))])]

    [examples], is_plain = render_records(
        arrays, encoder, read, lambda own, chats: own.render_examples(chats, train_on)
    )
    check_formats_not_mixed(encoder.counts)
    texts = encode_with_loss_mask(examples, encoder, is_plain)
    return [add_special_tokens_to_plain_texts(texts, encoder.tokenizer_info, is_plain, trains_all=train_on == "all")]
