import gzip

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


def test_one_of_two_compressed_files_gives_several_shards_and_says_that_it_could_not_be_split(run, tmp_path):
    (tmp_path / "in.txt.gz").write_bytes(gzip.compress(f"{words(100)}\n".encode() * 12_000))
    (tmp_path / "more.txt.gz").write_bytes(gzip.compress(b"w1\n" * 20_000, compresslevel=0))  # the larger file
    with pytest.warns(UserWarning, match="in.txt.gz could not be split, which limited the parallelism"):
        data = run(str(tmp_path / "*.gz"), partition_size=300_000, max_length=2000, pad=True)
    assert (len(data), data.summary["partitions"]) == (32_000, 2)
    assert len(data.files) > 2
