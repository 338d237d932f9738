"""The steps of a job share a pool, and each gets workers that suit it."""

from unittest import mock

import pytest
from support import PROSE, SMOL, slow

import tokenmill
from tokenmill import InputError
from tokenmill.flows.runtime import pool
from tokenmill.flows.runtime.budget import memory_needs, task_memory_for_limit
from tokenmill.tasks.common.memory import WORKING_BYTES
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.groups import RunSettings

HEAVY = memory_needs(reference_bytes=60 * MB, compiled=True, remote=False)
LIGHT = memory_needs(reference_bytes=0, compiled=False, remote=False)


@pytest.mark.parametrize("cores", [2, *slow(4, 16)])
def test_each_step_has_its_working_memory_at_any_ceiling(cores, tmp_path, monkeypatch):
    host = mock.MagicMock()
    host.return_value.__enter__.return_value.call.return_value = "tls://127.0.0.1:1", None, None
    for name, value in {"CPU_COUNT": cores, "ClusterHost": host, "connect": mock.MagicMock()}.items():
        monkeypatch.setattr(pool, name, value)
    monkeypatch.setattr(pool, "Supervisor", mock.MagicMock())
    for ceiling in range(800 * MB, 9000 * MB, 200 * MB):
        with pool.WorkerPool(RunSettings(memory=ceiling), None, tmp_path, mock.Mock()) as workers:
            for needs, tasks in [(HEAVY, 3), (LIGHT, 3), (LIGHT, 99), (HEAVY, 1), (LIGHT, 1), (HEAVY, 99)]:
                workers.set_budget(needs)
                workers.client(tasks)
                assert task_memory_for_limit(workers._limit, 1, workers.needs).free_bytes >= WORKING_BYTES
                assert needs.driver_bytes + workers._workers * (workers._limit - workers.needs.shared_bytes) <= ceiling


@pytest.mark.slow
@pytest.mark.parametrize("cores", [2, 4, 16])
def test_a_job_runs_under_the_ceiling_of_its_heaviest_step(cores, tmp_path, out, monkeypatch):
    monkeypatch.setattr(pool, "CPU_COUNT", cores)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("\n".join(PROSE * 2))
    (job := tmp_path / "job.yaml").write_text(
        f"steps:\n- tokenize: {{input: '{tmp_path}/*.txt', tokenizer: {SMOL}, output: {out}/ids}}\n"
        f"- split: {{fraction: {{test: 0.1}}, output: {out}/splits}}\n"
    )
    ids, splits = tokenmill.run(job, memory="1GB", dashboard="off", quiet=True)["steps"]
    assert (splits["tokens"], splits["workers_lost"]) == (ids["tokens"], 0)


@pytest.mark.parametrize("spelling", ["{out}/spill", "{link}/spill/", "{out}/../out"])
def test_the_spill_folder_may_not_lie_in_a_dataset(run, lines_file, out, tmp_path, spelling):
    run(lines_file)
    (tmp_path / "link").symlink_to(out)
    spill = spelling.format(out=out, link=tmp_path / "link")
    with pytest.raises(InputError, match="`spill_dir` .* is, or is inside"):
        run(lines_file, output=f"file://{out}/", spill_dir=spill)
    with pytest.raises(InputError, match="`spill_dir` .* is, or is inside"):
        tokenmill.shuffle(out, output=tmp_path / "shuffled", spill_dir=spill)
    assert not (out / "spill").exists()


def test_a_spill_folder_inside_an_input_is_not_read(run, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text("w1\n")
    (tmp_path / "link").symlink_to(corpus)
    data = run(corpus, spill_dir=tmp_path / "link/spill")
    assert (data["input_ids"], data.summary["partitions"], data.summary["warnings"]) == ([[5]], 1, [])


def test_the_cache_may_not_lie_in_the_output(run, lines_file, out, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(out / "cache"))
    with pytest.raises(InputError, match="TOKENMILL_CACHE .* is, or is inside"):
        run(lines_file)


@pytest.mark.parametrize("source", ["{link}", "{out}/../out/", "file://{out}", "{out}/.tokenmill/versions/1"])
def test_a_dataset_is_not_replaced_by_what_is_made_from_it(run, lines_file, out, tmp_path, source):
    run(lines_file)
    run(lines_file, max_length=1, overwrite=True, keep_versions=1)
    (tmp_path / "link").symlink_to(out)
    with pytest.raises(InputError, match="the dataset that is being read"):
        tokenmill.shuffle(source.format(out=out, link=tmp_path / "link"), output=out, overwrite=True)
