import gzip
import random
from functools import partial

import pytest
from support import words, write_jsonl


@pytest.fixture
def path(tmp_path):
    """Short records, then long ones, so that the start alone would mislead."""
    return write_jsonl(tmp_path / "in.jsonl", [{"text": words(10)}] * 60_000 + [{"text": words(100)}] * 20_000)


def test_a_dry_run_writes_nothing_and_comes_close_to_the_real_one(run, path, out, capsys):
    settings = {"max_length": 50, "partition_size": "4MB"}
    estimate = run(path, dry_run=True, quiet=False, **settings)
    assert not out.exists()
    shown = capsys.readouterr().err
    assert all(
        words in shown for words in ("3 partitions", "reference", "least 10", "most 100", "truncated", "'w0 w1 w2")
    )

    real = run(path, **settings).summary
    assert estimate["partitions"] == real["partitions"]
    for count in ("records", "rows", "tokens"):
        assert estimate[count] == pytest.approx(real[count], rel=0.15)


def test_a_dry_run_of_an_endless_iterator_ends_with_no_estimate(run):
    estimate = run(iter(lambda: "w1", None), dry_run=True, quiet=False, partition_size="1MB")
    assert (estimate["rows"], estimate["sample"]["first_rows"][0]["decoded"]) == (None, {"input_ids": "w1"})


def test_a_compressed_file_that_stays_whole_gives_several_shards_and_says_that_it_could_not_be_split(run, tmp_path):
    path = tmp_path / "in.txt.gz"
    path.write_bytes(gzip.compress(f"{words(100)}\n".encode() * 12_000))
    with pytest.warns(UserWarning, match="in.txt.gz could not be split, which limited the parallelism"):
        data = run(path, partition_size=100, max_length=500, pad=True, keep_missing=True)
    assert (len(data), data.summary["partitions"]) == (12_000, 1)
    assert len(data.files) > 2


@pytest.mark.parametrize(
    ("name", "packed"), [("in.txt.gz", partial(gzip.compress, compresslevel=1)), ("in.txt", bytes)]
)
def test_an_estimate_counts_only_what_the_sample_has_read(run, tmp_path, monkeypatch, name, packed):
    monkeypatch.setattr("tokenmill.flows.planning.dry_run.SAMPLES", 1)
    rng = random.Random(0)
    (path := tmp_path / name).write_bytes(
        packed("".join(rng.randbytes(500).hex() + "\n" for _ in range(8000)).encode())
    )
    assert run(path, dry_run=True)["records"] == pytest.approx(8000, rel=0.15)
