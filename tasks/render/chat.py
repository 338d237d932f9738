"""`--chat`: each record is a conversation, in which the assistant's turns are trained."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.chat.conversation import RenderedExample
from tokenmill.tasks.chat.render_process import RenderOutcome, SubprocessChatRenderer
from tokenmill.tasks.common.arrays import TokenValues
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.examples import encode_with_loss_mask, render_records
from tokenmill.tasks.render.nested import as_json
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.render.side_columns import SideColumns
from tokenmill.tasks.shape.columns import Objective


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--chat`."""
    if settings.shape.append_eos:
        raise InputError("A chat template ends each turn itself.", "Drop --append-eos.")
    side = SideColumns.parse(settings, [column], [])
    return Renderer(
        {column: as_json, **side.inputs},
        partial(_select_chat_columns, column),
        encode=partial(_encode_chats, side, settings.tuning.train_on),
        objective=Objective.MASKED,
        side=side,
        answer_inputs=(column,),
        flags=dict.fromkeys(side.inputs, "--system"),
    )


def _select_chat_columns(column: str, columns: Mapping[str, pa.Array]) -> list[pa.Array]:
    return [columns[name] for name in (column, *SideColumns.ARRAYS)]


def _encode_chats(
    side: SideColumns, train_on: str, arrays: Sequence[pa.Array], encoder: BatchEncoder
) -> list[TokenValues]:
    def read(*cells: str) -> tuple[str, ...] | list[RenderedExample]:
        return cells if cells[0] else [RenderedExample("")]

    def render(renderer: SubprocessChatRenderer, records: list[tuple[str, ...]]) -> Iterator[RenderOutcome]:
        return renderer.render_cells(records, repr(side.prompt_columns[0]), side.ignored, train_on)

    [examples], _ = render_records(arrays, encoder, read, render)
    return [encode_with_loss_mask(examples, encoder, np.zeros(len(examples), np.bool_))]
