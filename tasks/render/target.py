"""`--target`: a second text, whose ids become the `labels` of a sequence-to-sequence model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa

from tokenmill.tasks.config.renderers import DEFAULT
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.render import text
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.render.text_template import TextTemplate, parse_text_template
from tokenmill.tasks.shape.columns import Objective
from tokenmill.tasks.sources.cells import as_text

Columns = Mapping[str, pa.StringArray]


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer of `--text`, with the target as a last sequence."""
    texts, target = text.renderer(DEFAULT, settings), parse_text_template("--target", column)
    return replace(
        texts,
        inputs={**texts.inputs, **dict.fromkeys(target.columns, as_text)},
        render=partial(_render_with_target, texts.render, target),
        objective=Objective.TARGET,
        answer_inputs=tuple(target.columns),
        flags=dict.fromkeys(texts.inputs, "--text"),
    )


def _render_with_target(
    render_texts: Callable[[Columns], list[pa.Array]], target: TextTemplate, columns: Columns
) -> list[pa.Array]:
    return [*render_texts(columns), target.fill(columns)]
