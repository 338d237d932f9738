"""Whatever goes wrong in a run, it ends: with a clean run's bytes, or with an error and the rest kept."""

import resource
from functools import partial

import faults
import pytest
from processes import wait_for
from support import WORDS, files_under, word_tokenizer

import tokenmill
from tokenmill import TokenmillError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(6):
        (folder / f"{number}.txt").write_text(f"{WORDS[number]} w9\n" * 100)
    return folder


@pytest.fixture(scope="module")
def clean(corpus, client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    tokenmill.tokenize(corpus, tokenizer=word_tokenizer(), output=folder, client=client, quiet=True)
    return files_under(folder)


@pytest.fixture
def inject(client, tmp_path):
    return partial(faults.injected, client, tmp_path)


def test_a_worker_that_dies_once_leaves_a_clean_runs_bytes(run, inject, corpus, clean, out):
    with inject(faults.die, "after a row group", times=1) as strikes:
        run(corpus)
    assert (strikes(), files_under(out)) == (1, clean)


def test_a_partition_that_always_kills_its_worker_is_named_and_the_others_are_kept(run, inject, corpus, clean, out):
    with inject(faults.die), pytest.raises(TokenmillError, match=r"partition 2 \(.*2.txt\): its worker died.*are kept"):
        run(corpus)
    assert (run(corpus).summary["partitions_reused"], files_under(out)) == (5, clean)


@pytest.mark.parametrize(
    ("act", "place", "cause"),
    [
        (faults.fail_to_write, "after a row group", "Input/output error"),
        (faults.have_a_bug, "before the receipt", "ZeroDivisionError"),
    ],
)
def test_a_partition_that_always_fails_gets_three_tries_and_leaves_no_trace(
    run, inject, corpus, clean, out, act, place, cause
):
    with inject(act, place) as strikes, pytest.raises(TokenmillError, match=rf"partition 2 .*{cause}.*are kept"):
        run(corpus)
    assert (strikes(), (out / ".tokenmill/manifest.json").exists()) == (3, False)
    assert (run(corpus).summary["partitions_reused"], files_under(out)) == (5, clean)


def test_a_failure_that_passes_is_retried_and_counted(run, inject, corpus, clean, out):
    with inject(faults.fail_to_write, "after a row group", times=2):
        assert run(corpus).summary["retries"] == 2
    assert files_under(out) == clean


def test_a_run_in_which_every_partition_fails_gives_up_early(run, inject, lines_file, monkeypatch):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0")
    with inject(faults.have_a_bug, partition=None) as strikes, pytest.raises(TokenmillError, match="and 4 more"):
        run(lines_file, partition_size=50)
    assert strikes() < 20


def test_workers_stuck_at_85_percent_of_their_limit_are_restarted(run, client, corpus, clean, out, monkeypatch, capsys):
    monkeypatch.setattr("tokenmill.flows.runtime.supervisor.PAUSED_SECONDS", 0)
    client.run(faults.hog)
    wait_for(lambda: set(client.run(lambda dask_worker: dask_worker.status.name).values()) == {"paused"})
    assert run(corpus, quiet=False).summary["workers_lost"] == 2
    assert "is paused at its memory limit" in capsys.readouterr().err
    assert files_under(out) == clean
    client.wait_for_workers(2)


@pytest.mark.parametrize(
    ("act", "cause"), [(faults.hang, "no progress on partition 2"), (faults.freeze, "not answered")]
)
def test_a_worker_that_stalls_is_restarted(run, inject, corpus, clean, out, capsys, act, cause):
    with inject(act, times=1):
        run(corpus, stall_timeout=5, quiet=False)
    assert cause in capsys.readouterr().err
    assert files_under(out) == clean


@pytest.mark.parametrize("kind", ["scattered", "made from what is gone", "computed"])
def test_a_stuck_worker_is_restarted_only_if_dask_can_make_its_results_again(run, client, corpus, monkeypatch, kind):
    monkeypatch.setattr("tokenmill.flows.runtime.supervisor.PAUSED_SECONDS", 0)
    held = client.submit(abs, -7) if kind == "computed" else client.scatter(7, hash=False)
    if kind == "made from what is gone":
        held = client.submit(abs, held)
    assert held.result() == 7
    client.run(faults.pause_at, 0.01)
    wait_for(lambda: set(client.run(lambda dask_worker: dask_worker.status.name).values()) == {"paused"})
    try:
        if kind == "computed":
            assert len(run(corpus)) == 600
        else:
            with pytest.raises(TokenmillError, match="is paused at its memory limit.* so it was not restarted"):
                run(corpus)
        assert held.result() == 7
    finally:
        held.release()
        wait_for(lambda: list(client.run(faults.pause_at, 0.8, on_error="return").values()) == [0.8, 0.8])
        client.wait_for_workers(2)


def test_a_partition_that_always_stalls_is_named(run, inject, corpus, monkeypatch):
    monkeypatch.setattr("tokenmill.flows.runtime.waves.MOST_STALLS", 1)
    with inject(faults.hang), pytest.raises(TokenmillError, match=r"partition 2 .*making progress.*stall_timeout"):
        run(corpus, stall_timeout=5)


def test_a_full_disk_stops_the_run_at_once_and_a_rerun_resumes(run, client, tmp_path, out):
    (source := tmp_path / "in.txt").write_text("".join(f"{WORDS[n % 97]} {WORDS[n % 89]}\n" for n in range(50_000)))
    client.run(faults.limit_files, 100_000)
    try:
        with pytest.raises(TokenmillError, match=rf"^{out}/.*File too large. Make room there"):
            run(source)
    finally:
        client.run(faults.limit_files, resource.RLIM_INFINITY)
    assert len(run(source)) == 50_000
    assert not (out / ".tokenmill/tmp").exists()


@pytest.mark.parametrize("changed", ["the one being read", "one that was read"])
def test_an_input_that_changes_during_the_run_stops_it(run, inject, tmp_path, out, changed):
    (folder := tmp_path / "in").mkdir()
    for number in range(12):
        (folder / f"{number:02}.txt").write_text("w1\n")
    path = folder / ("11.txt" if changed == "the one being read" else "00.txt")
    with (
        inject(partial(faults.append_to, path), partition=11),
        pytest.raises(TokenmillError, match=f"{path} changed during the run"),
    ):
        run(folder)
    assert not (out / ".tokenmill/manifest.json").exists()
    assert len(run(folder)) == 13


def test_an_output_inside_the_input_is_not_read_as_input(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.txt").write_text("w1\n")
    assert [len(run(folder, output=folder / "out", overwrite=again)) for again in (False, False, True)] == [1, 1, 1]
    assert (folder / "a.txt").read_text() == "w1\n"
