"""Convert a raw batch's cells to Arrow arrays of fixed types: the renderer's inputs, the kept columns and the label."""

from dataclasses import replace

from tokenmill.tasks.common.errors import Fault, InputError, quote_names
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.nested import as_text_lists, drop_null_fields
from tokenmill.tasks.sources.cells import as_text, convert_kept_column, python_cells
from tokenmill.tasks.sources.objects import INDEX, find_column_ignoring_case, is_nested
from tokenmill.tasks.sources.partition import Cells, RawBatch
from tokenmill.tasks.sources.request import SOURCE, missing_column_error

LABEL = "label"


def input_column_name(name: str) -> str:
    """The name of a renderer's input in a converted batch."""
    return f"text:{name}"


def kept_column_name(name: str) -> str:
    """The name of a kept column in a converted batch."""
    return f"kept:{name}"


def add_source_column(spec: RecordSpec, path: str, batch: RawBatch) -> RawBatch:
    """The batch with each record's file and position as a column, if that is to be kept."""
    if SOURCE not in spec.settings.read.keep or batch.is_converted:
        return batch
    places = [f"{path}:{batch.unit} {position}" for position in batch.positions.tolist()]
    return replace(batch, columns={**batch.columns, SOURCE: places})


def convert_batch(spec: RecordSpec, batch: RawBatch) -> RawBatch:
    """The batch as Arrow arrays of fixed types. A cell that does not fit its column's type gives its record a fault."""
    if batch.is_converted:
        return batch
    faults = dict(batch.faults)

    def as_given(cells: Cells) -> Cells:
        has_nulls = spec.request.reads_objects and (batch.has_filled_nulls or is_nested(cells))
        return drop_null_fields(cells) if has_nulls else cells

    converters = spec.renderer.inputs.items()
    inputs = {name: convert(name, as_given(require_column(spec, batch, name)), faults) for name, convert in converters}
    for name in (name for name in inputs if INDEX.search(name) and name not in spec.seen_columns):
        # No schema vouches for an item of a list, so a null may be a misspelt name.
        lacking = (row for row, cell in enumerate(python_cells(require_column(spec, batch, name))) if cell is None)
        faults = dict.fromkeys(lacking, Fault(f"the record has no {name!r}", "Name an item that it has")) | faults
    if side := spec.renderer.side:
        selected = {name: as_given(cells) for name, cells in side.select(batch.columns).items()}
        arrays = side.convert(selected, inputs, faults, is_mapped=bool(batch.made_by))
        side.check_prompts([require_column(spec, batch, name) for name in side.prompt_columns], inputs, faults)
        inputs |= zip(side.ARRAYS, arrays, strict=True)
    columns = {input_column_name(name): array for name, array in inputs.items()}
    for name, kind in spec.kept:
        columns[kept_column_name(name)] = convert_kept_column(name, require_column(spec, batch, name), kind, faults)
    if label := spec.settings.label_column:
        convert = as_text if spec.settings.read.label else as_text_lists
        columns[LABEL] = convert(label, require_column(spec, batch, label), faults)
    return replace(batch, columns=columns, faults=faults, is_converted=True)


def require_column(spec: RecordSpec, batch: RawBatch, name: str) -> Cells:
    """The cells of a column that the settings name.

    Raises InputError if it is missing. A source has checked for the column already, but the result of a user's function
    may lack it.
    """
    cells = find_column_ignoring_case(batch.columns, name)
    if cells is not None:
        return cells
    place = f"The result of {batch.made_by}" if batch.made_by else "The input"
    if not batch.has_own_positions:
        raise InputError(
            f"{place} has no column {name!r}. Its columns are: {quote_names(batch.columns)}.",
            "A function that changes the number of rows must return that column.",
        )
    raise missing_column_error(place, name, spec.request.flags.get(name, "--keep"), batch.columns)
