"""Dask collections in and out, on real workers."""

import os
import pickle
import threading

import dask
import dask.bag as db
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client
from formats import FORMATS, write
from support import files_under, numbered_text, read_rows, word_tokenizer

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.slow

RECORDS = [{"id": n, "text": numbered_text(n)} for n in range(120)]
TEXTS = [record["text"] for record in RECORDS]
IDS = [word_tokenizer().encode(text).ids for text in TEXTS]
LOCK = threading.Lock()
FRAME = pd.DataFrame(RECORDS)

COLLECTIONS = {
    "bag of texts": lambda: db.from_sequence(TEXTS, npartitions=12),
    "bag of dicts": lambda: db.from_sequence(RECORDS, npartitions=12).map(dict),
    "frame": lambda: dd.from_pandas(FRAME, npartitions=12),
    "series": lambda: dd.from_pandas(FRAME, npartitions=12)["text"].rename("other"),
    "delayed frames": lambda: [dask.delayed(pd.DataFrame)(RECORDS[at : at + 10]) for at in range(0, 120, 10)],
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_a_collection_is_tokenized_in_partition_order_and_a_rerun_reuses_it(run, kind):
    data = run(COLLECTIONS[kind]())
    assert (data["input_ids"], data.summary["partitions"]) == (IDS, 12)
    assert run(COLLECTIONS[kind]()).summary["partitions_reused"] == 12


@pytest.mark.parametrize("kind", ["bag of dicts", "frame"])
def test_stream_takes_a_collection(kind):
    loader = tokenmill.stream(COLLECTIONS[kind](), tokenizer=word_tokenizer(), batch_size=None)
    assert [row["input_ids"].tolist() for row in loader] == IDS


def test_the_text_stays_on_the_worker_that_makes_it(run, client, monkeypatch):
    def texts(number):
        for _ in range(3):
            yield {"text": f"w{number}", "made_in": os.getpid()}

    def note(batch):
        return {"mapped_in": [os.getpid()] * len(batch["text"])}

    fetched, gather = [], client.gather
    monkeypatch.setattr(client, "gather", lambda futures: fetched.append(gather(futures)) or fetched[-1])
    bag = db.from_sequence(range(91, 97), partition_size=1).map(texts).flatten()
    data = run(bag, map=note, keep=["made_in", "mapped_in"])
    assert data["made_in"] == data["mapped_in"]
    assert set(data["made_in"]) <= set(client.run(os.getpid).values())
    assert len(fetched) >= 6
    assert b"w93" not in pickle.dumps(fetched)


def test_every_setting_works_on_a_bag_with_empty_partitions(run):
    bag = db.from_sequence(RECORDS, npartitions=12).filter(lambda record: record["id"] >= 25)
    labelled = bag.map(lambda record: record | {"kind": "ab"[record["id"] % 2]})
    data = run(labelled, keep=["id", "_source"], label="kind", where="id != 26", limit=8)
    assert (data["id"], data["labels"]) == ([25, *range(27, 33)], [1, 1, 0, 1, 0, 1, 0])
    assert data[0]["_source"] == "<memory>:partition 2 row 1"
    assert run(bag, dry_run=True, overwrite=True, quiet=False)["rows"] is None


def test_a_stopped_run_resumes_and_a_changed_partition_or_a_lost_shard_is_redone(run, out, tmp_path):
    def checked(record):
        if record["id"] == 75 and (tmp_path / "fail").exists():
            raise RuntimeError("not now")
        return record | {"text": "w1"} if record["id"] == 5 and (tmp_path / "change").exists() else record

    bag = db.from_sequence(RECORDS, npartitions=12).map(checked)
    (tmp_path / "fail").touch()
    with pytest.raises(InputError, match=r'(?s)partition 7 of the collection.*raise RuntimeError\("not now"\)'):
        run(bag)
    (tmp_path / "fail").unlink()
    assert 0 < run(bag).summary["partitions_reused"] < 12
    run(bag, output=tmp_path / "clean")
    assert files_under(out) == files_under(tmp_path / "clean")

    (tmp_path / "change").touch()
    max(out.glob("*.parquet")).unlink()
    data = run(bag)
    assert (data.summary["partitions_reused"], data["input_ids"]) == (10, [*IDS[:5], [5], *IDS[6:]])


def test_an_exception_in_a_frames_own_graph_shows_its_traceback(run):
    def broken(frame):
        return frame["no such column"]

    frame = dd.from_pandas(FRAME, npartitions=2).map_partitions(broken, meta=FRAME[:0])
    with pytest.raises(InputError, match=r"(?s)Computing partition \d of the collection.*in broken.*KeyError"):
        run(frame)


@pytest.mark.parametrize(
    ("collection", "settings", "message"),
    [
        (COLLECTIONS["frame"], {"text": "txt"}, "The Dask DataFrame has no column 'txt'"),
        (COLLECTIONS["bag of dicts"], {"where": "idd > 1"}, "The collection has no column 'idd'"),
        (lambda: COLLECTIONS["bag of dicts"]().filter(lambda one: one["id"] > 50), {"keep": "idd"}, "no column 'idd'"),
        (
            lambda: db.from_sequence(["w1", "w2", {"text": ["w3"]}], npartitions=3),
            {},
            "partition 2, row 1: 'text' holds",
        ),
        (lambda: db.from_sequence(TEXTS).map(lambda text, lock=LOCK: text), {}, "cannot be sent to the workers .*lock"),
        (lambda: db.from_sequence(TEXTS).count(), {}, "Of Dask's collections"),
    ],
)
def test_a_wrong_collection_is_refused(run, collection, settings, message):
    with pytest.raises(InputError, match=message):
        run(collection(), **settings)


def test_a_collection_runs_on_the_default_client_or_on_that_of_its_futures(run, client, capsys, tmp_path):
    bag = COLLECTIONS["bag of texts"]()
    with Client(client.scheduler.address):
        assert run(bag, client=None, quiet=False)["input_ids"] == IDS
        assert "Running on your cluster" in capsys.readouterr().err
        run({"text": ["w1"]}, client=None, quiet=False, dry_run=True, output=tmp_path / "other")
        assert "A default Dask client exists, but this run uses a local cluster" in capsys.readouterr().err
    assert run(client.persist(bag), client=None, overwrite=True)["input_ids"] == IDS


def test_kept_types_suit_the_first_records_of_several_partitions(run):
    records = [{"text": "w1", "x": 1}, {"text": "w1", "x": 0.5, "y": 5}]
    data = run(db.from_sequence(records, npartitions=2), keep=["x", "y"])
    assert (data["x"], data["y"]) == ([1.0, 0.5], [None, 5])


def test_a_bag_that_was_persisted_as_generators_is_refused(run, client):
    bag = client.persist(COLLECTIONS["bag of dicts"]().map_partitions(lambda part: (one for one in part)))
    with pytest.raises(InputError, match="persisted with generators"):
        run(bag.map(dict), keep="id")


def test_a_rerun_that_fails_before_it_changes_anything_leaves_the_dataset_complete(run, out):
    run(COLLECTIONS["bag of texts"]())
    with pytest.raises(InputError, match="ZeroDivisionError"):
        run(COLLECTIONS["bag of texts"]().map(lambda text: 1 / 0))
    assert tokenmill.open(out)["input_ids"] == IDS


def test_train_counts_a_bag_as_it_counts_a_list(client, tmp_path):
    settings = {"vocab_size": 300, "client": client, "quiet": True}
    from_bag = tokenmill.train(COLLECTIONS["bag of texts"](), output=tmp_path / "a", **settings)
    assert from_bag.to_str() == tokenmill.train({"text": TEXTS}, output=tmp_path / "b", **settings).to_str()


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "csv"])
def test_read_gives_any_input_as_a_bag_of_dicts(tmp_path, format):
    def computed(**settings):
        return tokenmill.read(source, partition_size=1000, **settings).compute(scheduler="sync")

    source = write(format, tmp_path, RECORDS)
    assert computed() == RECORDS
    assert computed(text="id", where="id >= 50", limit=53) == [{"id": 50}, {"id": 51}, {"id": 52}]
    with pytest.raises(InputError, match="no column 'idd'"):
        computed(where="idd > 1")


@pytest.mark.parametrize("name", ["in.csv", "in.tsv", "in.csv.gz", "in.jsonl", "in.parquet", "in.xlsx"])
@pytest.mark.parametrize("settings", [{"text": "text"}, {"keep": "tag"}, {"text": "{tag} {text}"}], ids=str)
def test_read_gives_named_columns_as_text(tmp_path, name, settings):
    frame, path = pd.DataFrame({"text": ["café one", "thé two"], "tag": ["é", "b"]}), tmp_path / name
    writers = {
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(path),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
    }
    writers.get(name.removeprefix("in."), lambda: frame.to_csv(path, index=False))()
    wanted = frame[["text"]] if settings == {"text": "text"} else frame
    assert tokenmill.read(path, **settings).compute(scheduler="sync") == wanted.to_dict("records")


def test_read_takes_a_collection_and_skips_blank_lines(tmp_path):
    assert tokenmill.read(COLLECTIONS["frame"]()).compute(scheduler="sync") == RECORDS
    with pytest.raises(InputError, match="no column 'idd'"):
        tokenmill.read(COLLECTIONS["frame"](), where="idd > 1").compute(scheduler="sync")
    (tmp_path / "in.txt").write_text("a\n\nb\n")
    assert tokenmill.read(tmp_path).compute(scheduler="sync") == [{"text": "a"}, {"text": "b"}]


def test_a_bag_from_read_is_tokenized_as_the_files_are(run, numbered):
    data = run(tokenmill.read(numbered.text).map(dict), keep=["id", "name"], append_eos=True)
    assert read_rows(data) == read_rows(tokenmill.open(numbered.data))


def test_a_dataset_goes_back_to_dask(numbered, client):
    data = tokenmill.open(numbered.data)
    assert client.compute(data.to_bag()).result() == read_rows(data)
    frame = data.to_dask()
    computed = client.compute(frame).result()
    assert (frame.npartitions, list(computed.columns), computed["id"].tolist()) == (3, data.columns, list(range(103)))
    assert [ids.tolist() for ids in computed["input_ids"]] == data["input_ids"]
