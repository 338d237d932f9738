"""`--text` and `--text-pair`: each sequence is a column, or a template of columns."""

from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.render.text_template import TextTemplate, parse_text_template
from tokenmill.tasks.sources.cells import as_text


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer for `--text` and `--text-pair`. `column` is the text if neither is given."""
    templates = [parse_text_template("--text", word) for word in settings.read.text or (column,)]
    names = tuple(template.name for template in templates)
    if len(names) > 1 and (not all(names) or len(set(names)) < len(names)):
        raise InputError("Several texts need a name each, for their columns.", "Write --text NAME=COLUMN_OR_TEMPLATE.")
    if (pair := settings.read.text_pair) is not None:
        if len(names) > 1:
            raise InputError("--text-pair goes with one --text.", "Drop it, or drop the other texts.")
        templates.append(parse_text_template("--text-pair", pair))
    inputs = {name: as_text for template in templates for name in template.columns}
    return Renderer(inputs, partial(_fill_templates, templates), names, is_pair=pair is not None)


def _fill_templates(templates: Sequence[TextTemplate], columns: Mapping[str, pa.StringArray]) -> list[pa.StringArray]:
    return [template.fill(columns) for template in templates]
