"""Run a job file: check every step, and then run them in order on one cluster."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final, Unpack, cast

from tokenmill.api.call import Path, taking_settings
from tokenmill.dataset import dataset_folder
from tokenmill.execute import (
    Runner,
    check_working_folders,
    dataset_request,
    open_runner,
    print_result,
    to_output_folder,
)
from tokenmill.flows.command import DatasetTraits, Request, StepForecast, TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.monitor.report import JobOutput, write_job_report
from tokenmill.flows.planning.source import open_input
from tokenmill.job_file import Job, Step, errors_at, read_job, writes_text
from tokenmill.keywords import RunKeywords
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import RUN
from tokenmill.tasks.dataset.manifest import NO_DATASET, SETTINGS, read_manifest
from tokenmill.tasks.dataset.summary import Summary
from tokenmill.tasks.io.files import absolute_url, canonical_url, redact_credentials
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.layout import check_shape
from tokenmill.tasks.pipeline.spec import build_record_spec
from tokenmill.tasks.sources.layouts import TRAIN

SUMMED: Final = ("partitions", "partitions_reused", "retries", "workers_lost", "seconds")
Makers = dict[str, Step]  # by the real place of the folder that each will write

if TYPE_CHECKING:
    from distributed import Client


@taking_settings(RUN)
def run(
    job: Path, *, client: "Client | None" = None, dry_run: bool = False, **settings: Unpack[RunKeywords]
) -> Summary:
    """Run a job file's steps in order, and return the summary. The keywords override the run settings at its top.

    Example:
        >>> summary = tokenmill.run("job.yaml", memory="2GB")
        >>> [step["command"] for step in summary["steps"]]
        ['tokenize', 'pack']
    """
    summary = run_job(os.fspath(job), client, {**settings, "dry_run": dry_run}, is_command=False)
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return summary


def run_job(path: str, client: Any, overrides: Mapping[str, Any], *, is_command: bool) -> Summary:
    """Run a job file. `overrides` are run settings, which win over the file's."""
    job = read_job(path, overrides, has_client=client is not None)
    summaries: list[Summary] = []
    for step in job.steps:
        with errors_at(step.place):
            for dataset in step.writes if step.command.reads_text else [step.output, *step.reads]:
                check_working_folders(job.run, Folder(absolute_url(dataset)))
    with open_runner(job.run, client, is_command=is_command, runs_one_flow=False) as runner:
        makers = _check_steps(runner, job)
        for number, step in enumerate(() if job.run.dry_run else job.steps, 1):
            runner.progress.say(f"Step {number} of {len(job.steps)}: {step.settings.command}")
            with errors_at(step.place):
                result = cast(
                    Summary, runner.run(runner.context(step.settings, step.output), _build_request(job, step, makers))
                )
            summaries.append({"command": step.settings.command, **result})
        summary = _summarize_job(summaries, runner.progress.meter.peak)
        if job.run.dry_run:
            summary = cast(Summary, {**summary, "redone_in_full": _report_dry_run(runner, job)})
    print_result(summary, job.run, is_command=is_command)
    return summary


def report_on_job(path: str, overrides: Mapping[str, Any], output: str | None, by: str | None) -> dict[str, Any]:
    """Write the report on what a job file's steps have written, and return its facts."""
    outputs = []
    for number, step in enumerate(read_job(path, overrides).steps, 1):
        folder = to_output_folder(step.output, step.settings.run)
        folders = [folder / name for name in step.splits if (folder / name).has(SETTINGS)] or [folder]
        outputs += [JobOutput(number, step.settings.command, one) for one in folders]
    return write_job_report(redact_credentials(path), outputs, output, by)


def _check_steps(runner: Runner, job: Job) -> Makers:
    makers: Makers = {}
    for step in job.steps:
        with errors_at(step.place):
            # The first step's own checks come before any work anyway.
            if makers or job.run.dry_run:
                context = runner.context(step.settings, step.output)
                with context.resources:
                    _check_step(context, job, step, makers)
            output = canonical_url(step.output)
            makers |= dict.fromkeys([f"{output}/{name}" for name in step.splits] or [output], step)
            if step.settings.dropped:
                makers[canonical_url(step.settings.dropped)] = step
    return makers


def _report_dry_run(runner: Runner, job: Job) -> list[str]:
    """Say that the checks have passed, and which steps cost a whole run each time. Returns a sentence for each."""
    reasons = enumerate((step.command.redone_in_full for step in job.steps), 1)
    redone = [f"Step {number}: {reason}" for number, reason in reasons if reason]
    runner.progress.say(f"Dry run: the checks of {plural(len(job.steps), 'step')} passed, and nothing was written.")
    for sentence in redone:
        runner.progress.say(sentence)
    return redone


def _build_request(job: Job, step: Step, makers: Makers) -> Request:
    if not step.command.reads_text:
        datasets = dict(zip(step.names, step.inputs, strict=True)) if step.names else step.inputs[0]
        return dataset_request(step.settings, datasets, step.against)
    request: TextRequest = step.command.request(
        step.inputs,
        later_outputs=[path for later in job.steps[job.steps.index(step) + 1 :] for path in later.writes],
        tokenizer_is_trained_by_job=_waits_for(step.arguments.values(), makers),
        **step.arguments,
    )
    return request


def _waits_for(paths: Iterable[str], makers: Makers) -> bool:
    return any(canonical_url(path) in makers for path in paths)


def _check_step(context: FlowContext, job: Job, step: Step, makers: Makers) -> None:
    """Plan the step if all that it reads is there already, and else make the checks that the earlier steps allow."""
    settings, command = step.settings, step.command
    if not _waits_for([*step.reads, *step.arguments.values()], makers):
        command.plan(context, _build_request(job, step, makers))
    elif not command.reads_text:
        _check_output(context, step)
        for path in step.reads:
            if canonical_url(path) not in makers:
                read_manifest(dataset_folder(path, settings.run.storage_option))
        datasets = [_predict_traits(path, job, makers) for path in step.reads if canonical_url(path) in makers]
        command.check_forecast(StepForecast(settings, step.names, datasets))
    elif settings.command == "tokenize" and not _waits_for(step.reads, makers):  # only its tokenizer is missing
        request = cast(TextRequest, _build_request(job, step, makers))
        check_shape(settings, open_input(context, request, settings).spec.renderer)
        _check_output(context, step)
    else:
        build_record_spec(settings, keeps_empty=False)  # which checks the settings, and reads any test sets
        _check_output(context, step)


def _check_output(context: FlowContext, step: Step) -> None:
    settings = {
        name: value for name, value in step.settings.recorded().items() if name not in step.command.compared_late
    }
    context.find_earlier_runs(context.output / TRAIN if step.splits else context.output).matching_settings(settings)


def _predict_traits(path: str, job: Job, makers: Makers) -> DatasetTraits:
    """Describe a dataset by the steps that will make it. Raises InputError if they will make none."""
    if writes_text(path, job.steps):
        return DatasetTraits(path, is_packed=False, is_padded=False, objective=None, is_text=True)
    maker = makers[canonical_url(path)]
    if (kind := maker.settings.command) in NO_DATASET:
        raise InputError(f"{path} will hold {NO_DATASET[kind]}, and no dataset.", "Set `input`.")
    lineage = [step.settings for step in _upstream_steps(maker, makers)]
    tokenizing = [settings for settings in lineage if settings.command == "tokenize"]
    objectives = (build_record_spec(settings, keeps_empty=False).renderer.objective for settings in tokenizing)
    return DatasetTraits(
        path,
        is_packed=any(settings.command == "pack" for settings in lineage),
        is_padded=any(settings.shape.pad for settings in tokenizing),
        objective=next(filter(None, objectives), None),
        is_text=False,
    )


def _upstream_steps(step: Step, makers: Makers) -> Iterator[Step]:
    """A step, and all the steps that its rows come from."""
    yield step
    for name in () if step.command.reads_text else step.inputs:
        if maker := makers.get(canonical_url(name)):
            yield from _upstream_steps(maker, makers)


def _summarize_job(steps: list[Summary], peak_memory_bytes: int) -> Summary:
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
