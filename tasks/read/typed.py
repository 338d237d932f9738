"""Rows as an Arrow batch of fixed types, which is also how data in memory travels to a worker."""

import pyarrow as pa

from tokenmill.tasks.read.cells import as_kept, as_text
from tokenmill.tasks.read.partition import Rows
from tokenmill.tasks.read.request import SOURCE, Request

POSITION, FAULT, LABEL = "position", "fault", "label"


def text_column(name: str) -> str:
    return f"text:{name}"


def kept_column(name: str) -> str:
    return f"kept:{name}"


def typed(rows: Rows, request: Request, path: str) -> pa.RecordBatch:
    faults = dict(rows.faults)
    columns = {text_column(name): as_text(name, rows.columns[name], faults) for name in request.text_columns}
    for name, kind in request.kept:
        cells = [f"{path}:{rows.unit} {at}" for at in rows.positions.tolist()] if name == SOURCE else rows.columns[name]
        columns[kept_column(name)] = as_kept(name, cells, kind, faults)
    if label := request.settings.label:
        columns[LABEL] = as_text(label, rows.columns[label], faults)
    count = len(rows.positions)
    causes = pa.array(map(faults.get, range(count)), pa.string()) if faults else pa.nulls(count, pa.string())
    return pa.record_batch({**columns, POSITION: pa.array(rows.positions, pa.int64()), FAULT: causes})
