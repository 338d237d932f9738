"""Read a job file into steps, and check all that can be checked without looking at the data."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import yaml

from tokenmill.dataset import listed_datasets, named_datasets
from tokenmill.flows.command import Command
from tokenmill.flows.commands import COMMANDS, load_command
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.config.settings import Settings, keyword_fields, suggest_keyword
from tokenmill.tasks.io.files import absolute_url, check_path, filesystem, is_within, redact_credentials, storage_errors

OF_LOCAL_CLUSTER = ("workers", "worker_memory")
OF_THE_JOB = (
    *(*OF_LOCAL_CLUSTER, "memory", "scheduler", "cluster_timeout", "stall_timeout", "spill_dir", "dashboard"),
    *("dry_run", "json", "quiet"),
)
DEEPEST = 30
VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class Step:
    """One command of a job file. `place` says where in the file it stands, for messages."""

    place: str
    command: Command[Any]
    settings: Settings
    inputs: tuple[str, ...]
    output: str
    arguments: dict[str, str]
    names: tuple[str, ...] = ()  # of the inputs of a mixture
    against: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        """All the raw input or the datasets that the step reads."""
        return *self.inputs, *self.against

    @property
    def writes(self) -> tuple[str, ...]:
        """The output, and the folder of `dropped`."""
        return (self.output, self.settings.dropped) if self.settings.dropped else (self.output,)

    @property
    def main_dataset(self) -> str:
        """What the next step reads, unless it names its input."""
        return f"{self.output}/train" if self.splits else self.output

    @property
    def splits(self) -> Collection[str]:
        """The names of the datasets that the step writes inside its output, if the output is not itself one."""
        return self.command.split_names(self.settings)


@dataclass(frozen=True)
class Job:
    """A parsed job file: the run settings at its top, and its steps in order."""

    run: RunSettings
    steps: list[Step]


class _Keys(dict[Any, Any]):
    line = 0


class _Yaml(yaml.SafeLoader):
    """Mappings know their line, and a key that is given twice is an error, where YAML would keep the last."""

    def keys(self, node: yaml.MappingNode) -> _Keys:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).replace("-", "_")) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        keys = _Keys(self.construct_mapping(node, deep=True))
        keys.line = node.start_mark.line + 1
        return keys


_Yaml.add_constructor("tag:yaml.org,2002:map", _Yaml.keys)
# Values stay as they are written, as on a command line. YAML would make False of the language `no`, and 1.1 of `1.10`.
for _kind in ("int", "float", "timestamp"):
    _Yaml.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
_Yaml.add_constructor(
    "tag:yaml.org,2002:bool", lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place` before the message of any InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise error.within(place) from None


def read_job(path: str, overrides: Mapping[str, Any], *, has_client: bool = False) -> Job:
    """Read and check a job file. `overrides` are run settings, which win over the file's."""
    document, name = _load_yaml(path), redact_credentials(path)
    with errors_at(name):
        if not isinstance(document, dict) or not isinstance(document.get("steps"), list) or not document["steps"]:
            raise InputError("A job file needs `steps:`, a list such as `- tokenize: {input: ..., output: ...}`.")
        shared = _to_keywords({key: value for key, value in document.items() if key != "steps"})
        for key in {*shared, *overrides} - keyword_fields(RunSettings).keys():
            remedy = suggest_keyword(key, keyword_fields(RunSettings)) or " Other settings go in their step."
            raise InputError(f"{key!r} is no setting of the whole job.", remedy)
        overrides = {
            key: value for key, value in overrides.items() if value is not None and value is not False and value != ()
        }
        if has_client or "scheduler" in overrides:  # so that a laptop's file runs on a cluster as it is
            shared = {key: value for key, value in shared.items() if key not in (*OF_LOCAL_CLUSTER, "scheduler")}
        run = RunSettings.pick(shared | overrides | {"json_": overrides.get("json", shared.get("json"))})
    steps: list[Step] = []
    for number, entry in enumerate(document["steps"], 1):
        place = f"{name}, step {number}" + (f" (line {entry.line})" if isinstance(entry, _Keys) else "")
        with errors_at(place):
            steps.append(_parse_step(place, entry, shared, overrides, steps, os.path.dirname(absolute_url(path))))
    return Job(run, steps)


def _load_yaml(path: str) -> Any:
    with storage_errors(url := absolute_url(path)):
        system, place = filesystem(url, {})
        text = system.cat_file(place)
    try:
        document = yaml.load(text, _Yaml)
        is_too_deep = _is_too_deep(document)
    except RecursionError:
        is_too_deep = True
    except yaml.YAMLError as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "it is not text"
        place = f"{redact_credentials(path)}, line {mark.line + 1}" if mark else redact_credentials(path)
        raise InputError(
            f"{cause}.", "Fix the YAML; a value with braces, brackets or a colon needs quotes.", place=place
        ) from None
    if is_too_deep:
        raise InputError(
            f"its lists or mappings are nested over {DEEPEST} deep.",
            "Check its brackets.",
            place=redact_credentials(path),
        )
    return document


def _is_too_deep(document: Any) -> bool:
    """This goes a level at a time, since an alias can make a list hold itself."""
    level = [document]
    for _ in range(DEEPEST):
        nested = {id(value): value for value in level if isinstance(value, dict | list)}
        level = [item for value in nested.values() for item in (value.values() if isinstance(value, dict) else value)]
    return bool(level)


def _parse_step(
    place: str, entry: Any, shared: dict[str, Any], overrides: Mapping[str, Any], before: list[Step], folder: str
) -> Step:
    if not isinstance(entry, dict) or len(entry) != 1 or not isinstance(next(iter(entry.values())), dict):
        raise InputError("A step is a command with its keys indented under it, as in `- pack: {length: 2048, ...}`.")
    [(name, keys)] = entry.items()
    if name not in COMMANDS:
        raise InputError(f"There is no step {name!r}.", f"The steps are: {quote_names(COMMANDS)}.")
    command = load_command(name)
    keys, known = _to_keywords(keys), command.schema.keywords
    for key in keys:
        if key in OF_THE_JOB:
            raise InputError(f"{key!r} is a setting of the whole job.", "Move it to the top of the file.")
        if key not in (
            choices := [*known, *command.arguments, *["against"] * command.takes_against, "input", "output"]
        ):
            raise InputError(f"{name} has no key {key!r}.", suggest_keyword(key, choices))
    if "input" not in keys and before and not (command.reads_text or command.reads_several):
        keys["input"] = before[-1].main_dataset
    elif "input" not in keys and command.reads_text:
        latest = next((step for step in reversed(before) if step.settings.command != "train"), None)
        keys["input"] = latest.main_dataset if latest and writes_text(latest.main_dataset, before) else None
    needs_tokenizer = "tokenizer" in command.arguments
    if needs_tokenizer and (trained := [step.output for step in before if step.settings.command == "train"]):
        keys.setdefault("tokenizer", trained[-1])
    for key in ("input", "output", *["tokenizer"] * needs_tokenizer):
        if not keys.get(key):
            raise InputError(f"{name} needs the key {key!r}.")

    if functions := keys.get("map"):
        keys["map"] = [
            _resolve_function_path(str(one), folder)
            for one in (functions if isinstance(functions, list) else [functions])
        ]
    if files := keys.get("map_depends"):
        keys["map_depends"] = [
            _resolve_beside_job_file(str(file), folder) for file in (files if isinstance(files, list) else [files])
        ]
    if template := keys.get("chat_template"):
        keys["chat_template"] = _resolve_beside_job_file(str(template), folder)
    given, against = keys.pop("input"), _as_strings(keys.pop("against", None))
    named = named_datasets(given if isinstance(given, dict) else _as_strings(given)) if command.reads_several else {}
    inputs = _as_strings(list(named.values()) or given)
    output, arguments = str(keys.pop("output")), {key: str(keys.pop(key)) for key in command.arguments if key in keys}
    options = {key: value for key, value in (shared | keys | dict(overrides)).items() if key in known}
    step = Step(
        place, command, Settings.parse(options, command.schema), inputs, output, arguments, tuple(named), against
    )
    if len(inputs) > 1 and not (command.reads_text or named):
        raise InputError(f"{name} reads one dataset, and `input` names {len(inputs)}.")
    if command.reads_text and step.settings.run.keep_missing and any(writes_text(path, before) for path in inputs):
        raise InputError(
            f"{name} reads an earlier step's text dataset, so --keep-missing would keep its old rows beside the new.",
            "Write `keep-missing: true` only in the `clean` step that reads the files, and not for the whole job.",
        )
    for path in (*step.reads, output, *arguments.values()):
        check_path(path)
    for earlier in before:
        _check_overlap(earlier, step)
    return step


def writes_text(path: str, steps: Sequence[Step]) -> bool:
    """Whether these steps write a text dataset to a path: by `clean` or `dropped`, or from one that they wrote so."""
    for number, step in enumerate(steps):
        if step.settings.dropped and is_within(path, step.settings.dropped):
            return True
        if is_within(path, step.output):
            is_derived = not step.command.reads_text and step.settings.command != "export"
            return writes_text(step.inputs[0], steps[:number]) if is_derived else step.settings.command == "clean"
    return False


def _as_strings(value: Any) -> tuple[str, ...]:
    return tuple(map(str, listed_datasets(value)))


def _check_overlap(earlier: Step, step: Step) -> None:
    """Refuse an output that would replace what an earlier step writes or reads."""
    for theirs, own in product(earlier.writes, step.writes):
        if is_within(own, theirs) or is_within(theirs, own):
            other = redact_credentials(absolute_url(theirs))
            raise InputError(f"An earlier step writes {other}, which overlaps.", "Give each step an output of its own.")
    for name, own in product(earlier.reads, step.writes):
        if is_within(name, own):
            raise InputError(
                f"An earlier step reads {redact_credentials(name)}, which this would replace.", "Choose another output."
            )


def _resolve_function_path(function: str, folder: str) -> str:
    file, _, name = function.rpartition(":")
    return f"{_resolve_beside_job_file(file, folder)}:{name}" if file.endswith(".py") else function


def _resolve_beside_job_file(file: str, folder: str) -> str:
    """A file that is not in the working folder may lie beside the job file, as it does in the chart's pods."""
    is_beside = not os.path.exists(file) and os.path.isfile(os.path.join(folder, file))
    return os.path.join(folder, file) if is_beside else file


def _to_keywords(keys: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): _expand_variables(value) for key, value in keys.items()}


def _expand_variables(value: Any) -> Any:
    """A value with its environment variables filled in.

    This comes after parsing, so that a variable's value is never taken for YAML.
    """
    if isinstance(value, dict):
        return {_expand_variables(key): _expand_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_expand_variables, value))
    return VARIABLE.sub(_variable_value, value) if isinstance(value, str) else value


def _variable_value(match: re.Match[str]) -> str:
    escape, name, default = match.groups()
    if escape:
        return match[0][1:]
    if not os.environ.get(name) and default is None:
        raise InputError(f"The variable {name} is not set.", f"Set it, or write ${{{name}:-DEFAULT}}.")
    return os.environ.get(name) or default
