"""`--column-names` and `--field`."""

import gzip
import json
import random
from itertools import pairwise

import pytest
from support import read, tricky_texts

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.sources.formats.chunks import Chunk
from tokenmill.tasks.sources.formats.json_scan import FieldArrayScanner


@pytest.mark.parametrize(
    "content",
    ['1,"a, b"\n2,c\n', "\ufeff1;a, b\r\n\r\n2;c", "1\ta, b\n2\tc\n", 'ID,Text\n1,"a, b"\n2,c\n', '1, "a, b"\n2, c\n'],
)
def test_a_csv_with_no_header(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content)
    found = read(path, column_names="id,text", keep="id")
    assert (found.texts, [row["kept:id"] for row in found.rows]) == (["a, b", "c"], ["1", "2"])


def test_wrong_column_names_are_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("1,a,x\n2,b,y\n")
    for names, message in (
        ((), "pass `column_names`"),
        ("a,b,c", "no column 'text'"),
        ("text", "`column_names` has 1. Name every column"),
    ):
        with pytest.raises(InputError, match=message):
            read(path, column_names=names)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_records_under_a_key(tmp_path, indent, name):
    texts = [f"{number}{text}" for number, text in enumerate(tricky_texts(0, 300, extra=['"data": [', "]}", "\\"]))]
    decoy = {"data": [{"text": "decoy"}], 'a"data': [1]}
    whole = {"data": ["top"], "other": decoy, "résumé": {"x": decoy, "data": [{"text": t} for t in texts]}, "z": decoy}
    content = (json.dumps(whole, indent=indent) + "\n").encode() * 2
    (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    for size in ("1KB", "1MB"):
        assert read(path, field="résumé.data", partition_size=size).texts == 2 * texts
    assert read(path, field="data").texts == ["top"] * 2


def test_the_chunks_make_no_difference():
    data = json.dumps({"a": {"data": [1]}, "data": [{"data": [2]}, "\\", '"]'], "b": [3]}).encode()
    for seed in range(50):
        cuts = [0, *sorted(random.Random(seed).sample(range(1, len(data)), 12)), len(data)]
        arrays = FieldArrayScanner("data")
        kept = b"".join(arrays.blanked(Chunk(data[a:b], a, 0)).data for a, b in pairwise(cuts))
        assert (len(kept), json.loads(kept)) == (len(data), json.loads(data)["data"])


def test_a_missing_or_wrong_field_names_the_right_one(tmp_path):
    (path := tmp_path / "a.json").write_text(content := json.dumps({"version": 1, "rows": [{"text": "a"}]}))
    for field, message in ((None, 'Pass field="rows"'), ("data", "arrays under: 'rows'"), ("version", "no array")):
        with pytest.raises(InputError, match=message):
            read(path, field=field)
    path.write_text(content[:-2])
    with pytest.raises(InputError, match="cut off"):
        read(path, field="rows")
