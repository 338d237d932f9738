"""`hf://datasets/`, through the Hub's own client and a local stand-in for its server."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub_server import NAME, TOKEN, gated_dataset
from support import WORDS, read_rows

from tokenmill.tasks.errors import InputError

URL = f"hf://datasets/{NAME}"


def parquet_of(texts):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO())
    return sink.getvalue()


@pytest.fixture
def files():
    data = {"data/train-0.parquet": parquet_of(WORDS[:3]), "data/train-1.jsonl": b'{"text": "w1 w2"}\n'}
    return data | {"README.md": b"# A card", ".gitattributes": b"*.parquet filter=lfs"}


@pytest.fixture
def options(files):
    with gated_dataset(files) as endpoint:
        yield {"endpoint": endpoint, "token": TOKEN}


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_dataset_gives_its_copys_rows_and_a_rerun_redoes_a_changed_file(files, options, run, out, tmp_path):
    for name, content in files.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    assert read_rows(run(URL, storage_option=options)) == read_rows(run(tmp_path / "copy", output=tmp_path / "local"))
    files["data/train-1.jsonl"] = b'{"text": "w1"}\n{"text": "w2"}\n'
    again = run(URL, storage_option=options).summary
    assert (again["rows"], again["partitions"], again["partitions_reused"]) == (5, 2, 1)
    assert not any(TOKEN.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert run(f"{URL}@main/data/*.parquet", storage_option=options, output=tmp_path / "glob").summary["rows"] == 3


@pytest.mark.parametrize(("url", "token"), [(URL, False), (f"{URL}s", TOKEN), (f"{URL}/nothing.jsonl", TOKEN)])
def test_a_gated_or_missing_dataset_names_the_remedy(options, run, url, token):
    with pytest.raises(InputError, match="set HF_TOKEN"):
        run(url, storage_option=options | {"token": token})
