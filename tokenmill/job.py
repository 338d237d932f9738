"""Run a job file: check every step, and then run them in order on one cluster."""

from collections.abc import Mapping
from typing import Any

from tokenmill import display
from tokenmill.execute import Executor, executor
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
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.manifest import NO_DATASET
from tokenmill.tasks.units import plural

Makers = dict[str, Step]  # by the folder that each will write


def run_job(path: str, client: Any, overrides: Mapping[str, Any], *, count_caller: bool) -> Summary:
    job, summaries = read_job(path, overrides), list[Summary]()
    with executor(job.run, client, count_caller=count_caller) as ready:
        makers: Makers = {}
        for step in job.steps:
            with at(step.place):
                # The first step's own checks come before any work anyway.
                if makers or job.run.dry_run:
                    _check(_call_of(ready, step, makers), step, makers)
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
    if job.run.json_:
        display.print_json(summary)
    return summary


def _call_of(ready: Executor, step: Step, makers: Makers) -> Call:
    # A tokenizer that the job trains changes with its corpus, which is no change of settings.
    is_retrained = {"is_retrained": True} if absolute(step.arguments.get("tokenizer", "\0")) in makers else {}
    source = step.inputs if step.reads_text else step.inputs[0]
    return ready.call(step.settings, source, step.output, **step.arguments, **is_retrained)


def _folders_of(step: Step) -> list[str]:
    if step.settings.command != "split":
        return [absolute(step.output)]
    return [f"{absolute(step.output)}/{name}" for name in shares_of(step.settings[SplitSettings].fraction, 0)]


def _check(call: Call, step: Step, makers: Makers) -> None:
    """Make the step's own checks, as far as what it reads is there already."""
    command, settings = step.settings.command, step.settings
    maker = makers.get(absolute(step.inputs[0]))
    is_waiting = maker or any(absolute(name) in makers for name in step.arguments.values())
    if not is_waiting and step.reads_text:
        plan.plan_of(call) if command == "tokenize" else train_plan.plan_of(call)
        return
    if step.reads_text and not maker:
        source = open_source(call.source, settings, call.output)
        outputs_of(settings.shape, source.request) if command == "tokenize" else None
    folder = call.output / REST if command == "split" else call.output
    if not is_waiting:
        derivation = derivation_of(call, folder)
        check_documents(derivation) if command in ("pack", "export") else None
    elif command != "train":
        Ledger(folder, command, overwrite=settings.run.overwrite).check_settings(settings.recorded())
    if maker and not step.reads_text and maker.settings.command in NO_DATASET:
        raise InputError(
            f"{step.inputs[0]} will hold {NO_DATASET[maker.settings.command]}, and no dataset. Set `input`."
        )
    while maker and not maker.reads_text:
        maker = makers.get(absolute(maker.inputs[0]))
    if command in ("pack", "export") and maker and maker.settings.shape.pad:
        raise InputError(PADDED.format(command))


def _summary_of(steps: list[Summary]) -> Summary:
    """The counts of the last step's output, and the sums of the work."""
    last = steps[-1] if steps else {"dry_run": True}
    return {
        **{name: last[name] for name in ("dry_run", "output", "records", "rows", "tokens", "skipped") if name in last},
        **{name: sum(step[name] for step in steps) for name in ("partitions", "partitions_reused", "seconds")},
        "engine": next((step["engine"] for step in reversed(steps) if step["engine"]), None),
        "warnings": [warning for step in steps for warning in step["warnings"]],
        "steps": steps,
    }
