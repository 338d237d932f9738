"""Run a job file: check every step, and then run them in order on one cluster."""

from collections.abc import Mapping
from typing import Any

from tokenmill.execute import Executor, conclude, executor
from tokenmill.flows import plan, train_plan
from tokenmill.flows.call import Call, Summary
from tokenmill.flows.derive import PADDED, check_documents, derivation_of
from tokenmill.flows.source import open_source
from tokenmill.job_file import Step, at, read_job
from tokenmill.tasks.derive.split import REST, shares_of
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import absolute
from tokenmill.tasks.settings import SplitSettings
from tokenmill.tasks.shape.layout import outputs_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import NO_DATASET
from tokenmill.tasks.units import plural

SUMMED = ("partitions", "partitions_reused", "retries", "workers_lost", "seconds")
Makers = dict[str, Step]  # by the folder that each will write


def run_job(path: str, client: Any, overrides: Mapping[str, Any], *, is_command: bool) -> Summary:
    job, summaries = read_job(path, overrides, has_client=client is not None), list[Summary]()
    with executor(job.run, client, is_command=is_command) as ready:
        makers: Makers = {}
        for step in job.steps:
            with at(step.place):
                # The first step's own checks come before any work anyway.
                if makers or job.run.dry_run:
                    check = _check_text_step if step.reads_text else _check_dataset_step
                    check(_call_of(ready, step, makers), step, makers)
                makers |= dict.fromkeys(_folders_of(step), step)
        for number, step in enumerate(() if job.run.dry_run else job.steps, 1):
            ready.progress.say(f"Step {number} of {len(job.steps)}: {step.settings.command}")
            with at(step.place):
                summaries.append({"command": step.settings.command, **ready.run(_call_of(ready, step, makers))})
        if job.run.dry_run:
            ready.progress.say(
                f"Dry run: the checks of {plural(len(job.steps), 'step')} passed, and nothing was written."
            )
        summary = _summary_of(summaries) | {"peak_memory_bytes": ready.progress.meter.peak}
    return conclude(summary, job.run, is_command=is_command)


def _call_of(ready: Executor, step: Step, makers: Makers) -> Call:
    source = step.inputs if step.reads_text else step.inputs[0]
    return ready.call(
        step.settings, source, step.output, **step.arguments, is_trained_by_job=_waits_for_tokenizer(step, makers)
    )


def _waits_for_tokenizer(step: Step, makers: Makers) -> bool:
    return any(absolute(name) in makers for name in step.arguments.values())


def _folders_of(step: Step) -> list[str]:
    if step.settings.command != "split":
        return [absolute(step.output)]
    return [f"{absolute(step.output)}/{name}" for name in shares_of(dict(step.settings[SplitSettings].fraction), 0)]


def _check_text_step(call: Call, step: Step, makers: Makers) -> None:
    """Make the step's own checks, as far as what it reads is there already."""
    is_tokenize = step.settings.command == "tokenize"
    if any(absolute(name) in makers for name in step.inputs):
        return
    if not _waits_for_tokenizer(step, makers):
        (plan if is_tokenize else train_plan).plan_of(call)
    elif is_tokenize:
        outputs_of(step.settings.shape, open_source(call.source, step.settings, call.output).request)
        _check_output(call, call.output)


def _check_dataset_step(call: Call, step: Step, makers: Makers) -> None:
    command, joins_rows = step.settings.command, step.settings.command in ("pack", "export")
    folder = call.output / REST if command == "split" else call.output
    if not (maker := makers.get(absolute(step.inputs[0]))):
        derivation = derivation_of(call, folder)
        if joins_rows:
            check_documents(derivation)
        return
    _check_output(call, folder)
    if (kind := maker.settings.command) in NO_DATASET:
        raise InputError(f"{step.inputs[0]} will hold {NO_DATASET[kind]}, and no dataset. Set `input`.")
    while maker and not maker.reads_text:
        if command == maker.settings.command == "pack":
            raise InputError(f"{step.inputs[0]} will be packed already. Pack the dataset that it is made from.")
        maker = makers.get(absolute(maker.inputs[0]))
    if joins_rows and maker and maker.settings.shape.pad:
        raise InputError(PADDED.format(command))


def _check_output(call: Call, folder: Folder) -> None:
    call.ledger(folder).check_settings(call.settings.recorded())


def _summary_of(steps: list[Summary]) -> Summary:
    """The counts of the last step's output, and the sums of the work."""
    last = steps[-1] if steps else {"dry_run": True}
    return {
        **{name: last[name] for name in ("dry_run", "output", "records", "rows", "tokens", "skipped") if name in last},
        **{name: sum(step[name] for step in steps) for name in SUMMED},
        "engine": next((step["engine"] for step in reversed(steps) if step["engine"]), None),
        "warnings": [warning for step in steps for warning in step["warnings"]],
        "steps": steps,
    }
