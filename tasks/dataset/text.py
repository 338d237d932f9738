"""Text datasets, which `clean` writes: the column `text` and the kept ones, with lineage and no tokenizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, string_buffers
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import hash_records, hash_rows
from tokenmill.tasks.dataset.lineage import LINEAGE, Lineage, build_entries
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import Manifest, is_text_dataset
from tokenmill.tasks.dataset.shards import RECORD
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.io.folder import Folder

TEXT = pa.field("text", pa.string())
REASON = "reason"  # the last column of the dataset of `--dropped`
DROPPED_KIND = "dropped"  # in the manifest of that dataset, in place of a command's name


def build_text_rows(
    texts: pa.StringArray, others: Mapping[str, pa.Array], files: Ints, positions: Ints, is_exact: Bools
) -> pa.RecordBatch:
    """Rows with their hidden columns. A record has the id and the split that it will have once it is tokenized."""
    buffers = [string_buffers(texts)]
    lineage = Lineage(build_entries(hash_records(buffers), files, positions, is_exact), np.arange(len(texts) + 1))
    hidden = {RECORD: pa.array(hash_rows(buffers)), LINEAGE.name: lineage.to_arrow()}
    return pa.record_batch({TEXT.name: texts, **others, **hidden})


def build_text_manifest(schema: pa.Schema, settings: dict[str, Any], totals: Totals) -> Manifest:
    """The head of a text dataset's manifest."""
    return {
        "settings": settings,
        "is_text": True,
        "is_padded": False,
        "columns": {field.name: str(field.type) for field in schema},
        "splits": 0,
        "kept": schema.names[1:],
        "classes": None,
        "has_lineage": True,
        "totals": totals,
    }


def check_tokenized(folder: Folder, manifest: Manifest) -> None:
    """Raise InputError if a dataset has text, and no ids."""
    if is_text_dataset(manifest):
        raise not_tokenized_error(str(output_root(folder)))


def not_tokenized_error(path: str) -> InputError:
    """The error for a text dataset where ids are needed."""
    return InputError(f"{path} is a text dataset, and has no ids.", "Tokenize it first.")
