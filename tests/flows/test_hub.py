"""`hf://datasets/`, through the Hub's own client and a local stand-in for its server."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub_server import NAME, TOKEN, gated_dataset
from support import WORDS, read, read_rows

from tokenmill.flows import transaction
from tokenmill.tasks.common.errors import InputError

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


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("tails", [[""], ["@main/data"], ["/data/*.jsonl"], ["/data/0.jsonl", "/data/1.jsonl"]])
def test_a_commit_during_the_run_is_not_read(files, options, run, monkeypatch, tails):
    def commit(word):
        files.clear()
        files.update({f"data/{number}.jsonl": b'{"text": "%s"}\n' % word for number in range(2)})

    def begin_and_commit(*arguments):
        begin(*arguments)
        commit(b"w2")

    commit(b"w1")
    begin, urls = transaction.open_outputs, [URL + tail for tail in tails]
    monkeypatch.setattr(transaction, "open_outputs", begin_and_commit)
    data = run(urls, storage_option=options, keep="_source")
    assert data["input_ids"] == [[5], [5]]
    assert data["_source"][0].replace("@main", "") == f"{URL}/data/0.jsonl:byte 0"
    assert run(urls, storage_option=options, keep="_source")["input_ids"] == [[6], [6]]


def with_card(files, *configurations):
    files.clear()
    files.update({f"{name}.txt": name[-1:].encode() for name in ("all/a", "all/b", "sample/a")})
    lines = ["---", "configs:", *(f"- {{{line}}}" for line in configurations), "---", "# A card"]
    files["README.md"] = "\n".join(lines).encode()


@pytest.mark.parametrize(
    "default",
    [
        "config_name: default, data_files: all/*",
        "config_name: full, default: true, data_dir: all",
        "config_name: default, data_files: [{split: train, path: [all/a.txt, ./all/b*]}]",
        "config_name: default, data_files: [all/**]",
    ],
)
def test_only_the_default_configuration_of_a_card_is_read(files, options, tmp_path, default):
    with_card(files, "config_name: sample, data_files: sample/*", default)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for found in read(URL, storage_option=options), read(tmp_path):
        assert (found.texts, "'sample/a.txt'" in found.notes[-1]) == (["a", "b"], True)
    assert read(f"{URL}/sample", storage_option=options).texts == ["a"]


def test_a_card_with_no_default_or_with_held_out_files_stops(files, options):
    with_card(files, "config_name: full, data_files: all/*", "config_name: sample, data_files: sample/*")
    with pytest.raises(InputError, match=rf"configurations 'full', 'sample'.*no default.*'{URL}/all/\*'"):
        read(URL, storage_option=options)
    with_card(files, "config_name: x, data_files: [{split: train, path: all/*}, {split: check, path: sample/*}]")
    with pytest.raises(InputError, match="the splits 'check', 'train'"):
        read(URL, storage_option=options)
