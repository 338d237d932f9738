import re
from types import SimpleNamespace

import pytest

from tokenmill import InputError
from tokenmill.flows.runtime import worker
from tokenmill.flows.runtime.budget import memory_needs, plan_budget, task_memory_for_limit
from tokenmill.tasks.common.memory import WORKING_BYTES
from tokenmill.tasks.common.system import available_memory
from tokenmill.tasks.common.units import GB, MB
from tokenmill.tasks.config.groups import RunSettings

NEEDS = memory_needs(reference_bytes=45 * MB, compiled=True, remote=False)


def budget(cores=8, free=16 * GB, **options):
    return plan_budget(RunSettings.pick(options), NEEDS, cores=cores, free_bytes=free)


@pytest.mark.parametrize(("memory", "workers"), [("500MB", 1), ("750MB", 2), ("1.5GB", 5), ("100GB", 8)])
def test_workers_follow_from_the_ceiling_and_stay_inside_it(memory, workers):
    plan = budget(memory=memory)
    assert plan.workers == workers
    assert NEEDS.driver_bytes + workers * (plan.worker_memory_limit(workers) - NEEDS.shared_bytes) <= plan.ceiling
    assert task_memory_for_limit(plan.worker_memory_limit(workers), 1, NEEDS).free_bytes >= WORKING_BYTES


def test_the_default_is_a_share_of_what_is_free_or_all_of_it_if_the_job_needs_that():
    assert budget().ceiling == pytest.approx(11.2 * GB)
    assert budget(free=900 * MB).workers == 1
    with pytest.raises(InputError, match="The free memory"):
        budget(free=400 * MB)


@pytest.mark.parametrize("options", [{}, {"workers": 4}, {"workers": 2, "worker_memory": "2GB"}])
def test_a_refusal_names_a_ceiling_that_works(options):
    with pytest.raises(InputError, match='memory="300MB" is too small') as refusal:
        budget(memory="300MB", **options)
    figure = re.search(r'Use memory="([\d.]+[MG]B)"', str(refusal.value))[1]
    assert budget(memory=figure, **options).workers == options.get("workers", 1)


def test_a_limit_too_small_for_a_worker_is_refused():
    with pytest.raises(InputError, match="`worker_memory` is too small"):
        budget(worker_memory="200MB")


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage", "cache"),
    [
        ("0::/pod/app", "sys/fs/cgroup/pod", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/docker/abc\n0::/",
            "sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_free_memory_is_within_the_cgroups_above_us(tmp_path, groups, folder, limit, usage, cache):
    files = {"proc/self/cgroup": groups, f"{folder}/{limit}": "1000", f"{folder}/{usage}": "700"}
    for name, text in (files | {f"{folder}/memory.stat": f"{cache} 500\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 800


def test_dasks_pages_are_left_out_where_they_would_cost_a_worker():
    tight, roomy = budget(memory="500MB"), budget(memory="550MB")
    assert (tight.has_dask_pages, roomy.has_dask_pages) == (False, True)
    assert roomy.worker_memory_limit(1) - tight.worker_memory_limit(1) == 20 * MB


def test_a_tokenizer_that_is_small_in_a_worker_must_still_fit_while_it_loads():
    needs = memory_needs(reference_bytes=125 * MB, loaded_bytes=312 * MB, compiled=True, remote=False)
    with pytest.raises(InputError, match='Use memory="800MB"'):
        plan_budget(RunSettings.pick({"memory": "600MB"}), needs, cores=2, free_bytes=16 * GB)


def test_a_table_on_a_server_and_a_function_leave_room_for_two_workers_in_1_gb():
    needs = memory_needs(reference_bytes=18 * MB, compiled=True, remote=False, database=True, user_code=True)
    assert plan_budget(RunSettings(memory="1GB"), needs, cores=2, free_bytes=10**10).workers == 2


@pytest.mark.parametrize(
    ("limit", "threads", "trimmed_at"),
    [(400 * MB, 1, [340, 360, 335]), (400 * MB, 2, [300, 340, 360, 335]), (0, 1, [])],
)
def test_a_heap_is_trimmed_when_it_has_grown_near_the_limit(monkeypatch, limit, threads, trimmed_at):
    trims = []
    monkeypatch.setattr(worker, "release_free_memory", lambda: trims.append(size))
    heap = worker._HeapTrimmer(
        SimpleNamespace(
            monitor=SimpleNamespace(get_process_memory=lambda: size * MB),
            memory_manager=SimpleNamespace(memory_limit=limit),
            state=SimpleNamespace(nthreads=threads),
        )
    )
    for size in (200, 300, 340, 341, 360, 250, 335):  # noqa: B007
        heap.make_room(worker.HEADROOM_BYTES)
    assert trims == trimmed_at
