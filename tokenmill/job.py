"""Run a job file: check every step, and then run them in order on one cluster."""

from collections.abc import Collection, Mapping
from typing import Any, Final, cast

from tokenmill.execute import Executor, conclude, executor
from tokenmill.flows.pack import with_strategy
from tokenmill.flows.planning.derive import PADDED, check_documents, check_objective, derivation_of
from tokenmill.flows.planning.folders import check_working_folders
from tokenmill.flows.planning.source import open_input
from tokenmill.flows.planning.tokenize import plan_tokenize
from tokenmill.flows.planning.train import plan_train
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.job_file import Job, Step, at, read_job
from tokenmill.tasks.dataset.manifest import NO_DATASET
from tokenmill.tasks.dataset.summary import Summary
from tokenmill.tasks.derive.split import REST, shares_of
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.files import absolute, real_place
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.spec import record_spec
from tokenmill.tasks.settings import SplitSettings
from tokenmill.tasks.shape.layout import check_shape
from tokenmill.tasks.sources.splits import SPLITS, TRAIN
from tokenmill.tasks.units import plural

SUMMED: Final = ("partitions", "partitions_reused", "retries", "workers_lost", "seconds")
Makers = dict[str, Step]  # by the real place of the folder that each will write


def run_job(path: str, client: Any, overrides: Mapping[str, Any], *, is_command: bool) -> Summary:
    """Run a job file. `overrides` are run settings, which win over the file's."""
    job = read_job(path, overrides, has_client=client is not None)
    summaries: list[Summary] = []
    for step in job.steps:
        with at(step.place):
            for dataset in [step.output] if step.reads_text else [step.output, *step.inputs]:
                check_working_folders(job.run, Folder(absolute(dataset)))
    with executor(job.run, client, is_command=is_command) as ready:
        makers = _check_steps(ready, job)
        if job.run.dry_run:
            steps = plural(len(job.steps), "step")
            ready.progress.say(f"Dry run: the checks of {steps} passed, and nothing was written.")
        for number, step in enumerate(() if job.run.dry_run else job.steps, 1):
            ready.progress.say(f"Step {number} of {len(job.steps)}: {step.settings.command}")
            with at(step.place):
                result = cast(Summary, ready.run(_context_of(ready, job, step, makers)))
            summaries.append({"command": step.settings.command, **result})
        summary = _summary_of(summaries, ready.progress.meter.peak)
    conclude(summary, job.run, is_command=is_command)
    return summary


def _check_steps(ready: Executor, job: Job) -> Makers:
    makers: Makers = {}
    for step in job.steps:
        with at(step.place):
            # The first step's own checks come before any work anyway.
            if makers or job.run.dry_run:
                check = _check_text_step if step.reads_text else _check_dataset_step
                check(_context_of(ready, job, step, makers), step, makers)
            makers |= dict.fromkeys(_folders_of(step), step)
    return makers


def _context_of(ready: Executor, job: Job, step: Step, makers: Makers) -> FlowContext:
    source = step.inputs if step.reads_text else step.inputs[0]
    arguments: dict[str, Any] = {**step.arguments, "is_trained_by_job": _waits_for_tokenizer(step, makers)}
    # They may lie in this step's input, where a rerun would find them.
    arguments["later_outputs"] = [later.output for later in job.steps[job.steps.index(step) + 1 :]]
    return ready.context(step.settings, source, step.output, arguments)


def _waits_for_tokenizer(step: Step, makers: Makers) -> bool:
    return any(real_place(name) in makers for name in step.arguments.values())


def _folders_of(step: Step) -> list[str]:
    if step.settings.tuning.splits:
        return [f"{real_place(step.output)}/{name}" for name in SPLITS]
    if step.settings.command != "split":
        return [real_place(step.output)]
    return [f"{real_place(step.output)}/{name}" for name in shares_of(dict(step.settings[SplitSettings].fraction), 0)]


def _check_text_step(context: FlowContext, step: Step, makers: Makers) -> None:
    """Make the step's own checks, as far as what it reads is there already."""
    is_tokenize = step.settings.command == "tokenize"
    if any(real_place(name) in makers for name in step.inputs):
        return
    if not _waits_for_tokenizer(step, makers):
        (plan_tokenize if is_tokenize else plan_train)(context)
    elif is_tokenize:
        check_shape(step.settings, open_input(context, step.settings).spec.renderer)
        _check_output(context, context.output / TRAIN if step.settings.tuning.splits else context.output)


def _check_dataset_step(context: FlowContext, step: Step, makers: Makers) -> None:
    command, joins_rows = step.settings.command, step.settings.command in ("pack", "export")
    folder = context.output / REST if command == "split" else context.output
    if not (maker := makers.get(real_place(step.inputs[0]))):
        derivation = derivation_of(with_strategy(context) if command == "pack" else context, folder)
        if joins_rows:
            check_documents(derivation)
        return
    _check_output(context, folder, unless={"strategy"})  # the default strategy depends on the data
    if (kind := maker.settings.command) in NO_DATASET:
        raise InputError(f"{step.inputs[0]} will hold {NO_DATASET[kind]}, and no dataset. Set `input`.")
    while maker and not maker.reads_text:
        if command == maker.settings.command == "pack":
            raise InputError(f"{step.inputs[0]} will be packed already. Pack the dataset that it is made from.")
        maker = makers.get(real_place(maker.inputs[0]))
    if joins_rows and maker and maker.settings.shape.pad:
        raise InputError(PADDED.format(command))
    if joins_rows and maker and maker.settings.command == "tokenize":
        check_objective(command, record_spec(maker.settings, keeps_empty=False).renderer.objective, step.inputs[0])


def _check_output(context: FlowContext, folder: Folder, unless: Collection[str] = ()) -> None:
    settings = {name: value for name, value in context.settings.recorded().items() if name not in unless}
    context.ledger(folder).earlier.check_settings(settings)


def _summary_of(steps: list[Summary], peak_memory_bytes: int) -> Summary:
    """The counts of the last step's output, and the sums of the work."""
    last: Mapping[str, object] = steps[-1] if steps else {"dry_run": True}
    summary = {
        **{name: last[name] for name in ("dry_run", "output", "records", "rows", "tokens", "skipped") if name in last},
        **{name: sum(step[name] for step in steps) for name in SUMMED},
        "engine": next((step["engine"] for step in reversed(steps) if step["engine"]), None),
        "warnings": [warning for step in steps for warning in step["warnings"]],
        "steps": steps,
        "peak_memory_bytes": peak_memory_bytes,
    }
    return cast(Summary, summary)
