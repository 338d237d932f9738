"""Which groups of settings each command takes, and a command's settings as they are checked and recorded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from tokenmill.tasks.common.errors import InputError, did_you_mean
from tokenmill.tasks.config import groups
from tokenmill.tasks.config.groups import (
    CleanSettings,
    CountSettings,
    DroppedSettings,
    FineTuningSettings,
    ReadSettings,
    RenderSettings,
    RunSettings,
    ShapeSettings,
    TransformSettings,
    VocabSettings,
)
from tokenmill.tasks.config.values import SettingsGroup, format_setting, keyword_to_flag

G = TypeVar("G", bound=SettingsGroup)

ANSWERING = ("completion", "chosen")  # the renderers whose rows end with an EOS by default

# For keywords of transformers, `datasets` and pandas: ours, and advice that the commands which take ours give.
FOREIGN_KEYWORDS = {
    "truncation": ("max_length", "Pass max_length=N, which truncates unless overflow= says otherwise."),
    "padding": ("pad", "Pass pad=True with max_length=N. Without it, a loader pads each batch to its longest row."),
    "pad_to_max_length": ("pad", "Pass pad=True with max_length=N."),
    "add_special_tokens": ("no_special_tokens", "They are added unless you pass no_special_tokens=True."),
    "add_eos_token": ("append_eos", "Pass append_eos=True."),
    "return_overflowing_tokens": ("overflow", "Pass overflow='window' with max_length=N."),
    "return_attention_mask": ("emit", "Pass emit='attention_mask'."),
    "return_token_type_ids": ("emit", "Pass emit='token_type_ids'."),
    "return_length": ("emit", "Pass emit='length'."),
    "return_tensors": ("emit", "Leave it out. A loader gives NumPy arrays, and its torch() gives tensors."),
    "max_seq_length": ("max_length", "Pass max_length=N."),
    "block_size": ("length", "Pass length=N."),
    "batched": ("map", "Leave it out. Records are always read in batches, and a map= function gets a batch."),
    "batch_size": ("map", "Leave it out. Batches are sized in bytes, and partition_size= sets the size of a task."),
    "num_proc": ("workers", "Pass workers=N."),
    "num_workers": ("workers", "Pass workers=N."),
    "n_workers": ("workers", "Pass workers=N."),
    "n_jobs": ("workers", "Pass workers=N."),
    "memory_limit": ("memory", "Pass memory= for the whole run, or worker_memory= for each worker."),
    "remove_columns": ("keep", "Columns are dropped unless keep= names them."),
    "columns": ("keep", "Name the columns to encode with text=, and those to copy with keep=."),
    "input_columns": ("text", "Name the columns to encode with text=."),
    "text_column": ("text", "Pass text=COLUMN."),
    "dataset_text_field": ("text", "Pass text=COLUMN."),
    "load_from_cache_file": ("overwrite", "A rerun reuses finished work unless you pass overwrite=True."),
    "storage_options": ("storage_option", "Pass storage_option={...}."),
    "sep": ("delimiter", "Pass delimiter=CHAR."),
    "quoting": ("no_quotes", "Pass no_quotes=True if quotes are ordinary characters."),
    "escapechar": ("quote_escape", "Pass quote_escape='backslash'."),
    "splits": ("text", "Only tokenize writes splits. Name the files of one split as the input."),
    "probabilities": ("share", "Pass share={name: share}. A share is of the tokens, and not of the rows."),
    "weights": ("share", "Pass share={name: share}. A share is of the tokens, and not of the rows."),
    "threshold": ("near", "Pass near=SIMILARITY, such as 0.8."),
    "nrows": ("limit", "Pass limit=N."),
}

GROUPS = [kind for kind in vars(groups).values() if isinstance(kind, type) and issubclass(kind, SettingsGroup)]


def keyword_fields(group: type[SettingsGroup]) -> dict[str, Any]:
    """Each keyword's declaration. A last underscore only keeps a name clear of pydantic's own."""
    return {name.removesuffix("_"): field for name, field in group.model_fields.items()}


class CommandSchema(NamedTuple):
    """A command's name, the groups of settings that it takes, and those of their keywords that it does not."""

    command: str
    groups: tuple[type[SettingsGroup], ...]
    unused: tuple[str, ...] = ()

    @property
    def keywords(self) -> dict[str, Any]:
        """The declaration of each keyword that the command takes."""
        declared = (keyword_fields(group).items() for group in self.groups)
        return {name: field for group in declared for name, field in group if name not in self.unused}


def dataset_schema(command: str, *groups: type[SettingsGroup]) -> CommandSchema:
    """The schema of a command that reads a dataset: its own groups, and the settings for running."""
    return CommandSchema(command, (*groups, RunSettings), ("engine", "max_bad_records", "keep_missing", "rewritten"))


_NO_RUN = tuple(keyword_fields(RunSettings).keys() - {"engine", "max_bad_records", "storage_option"})
_NO_LABEL = ("label", "classes")
_READING = (ReadSettings, TransformSettings, CleanSettings)
_TOKENIZING = (*_READING, DroppedSettings, RenderSettings, FineTuningSettings, ShapeSettings, RunSettings)
_NO_COMPARING = (
    *(name for group in (RenderSettings, FineTuningSettings, ShapeSettings) for name in keyword_fields(group)),
    *("keep", *_NO_LABEL, "text_pair", "map_version", "scheduler", "cluster_timeout", "output_storage_option"),
    *("overwrite", "prune", "keep_missing", "rewritten", "keep_versions", "dry_run", "dropped"),
)
# These are used without the command's module: by the stages, the loaders and the help.
TOKENIZE = CommandSchema("tokenize", _TOKENIZING)
TRAIN = CommandSchema(
    "train", (VocabSettings, CountSettings, *_READING, DroppedSettings, RunSettings), ("keep", *_NO_LABEL)
)
CLEAN = CommandSchema("clean", (*_READING, DroppedSettings, RunSettings), (*_NO_LABEL, "text_pair", "engine"))
RUN = CommandSchema("run", (RunSettings,))
COMPARE = CommandSchema("compare", _TOKENIZING, _NO_COMPARING)
STREAM = CommandSchema("stream", _TOKENIZING, (*_NO_RUN, "splits", "dropped"))
READ = CommandSchema(
    "read",
    (*_READING, RunSettings),
    (*(name for name in _NO_RUN if name != "partition_size"), *_NO_LABEL, "engine", "text_pair", "map_version"),
)


@dataclass(frozen=True)
class Settings:
    """The settings of one command, by group: `settings[PackSettings].length`."""

    command: str
    groups: tuple[SettingsGroup, ...]

    @classmethod
    def parse(cls, options: Mapping[str, Any], schema: CommandSchema = TOKENIZE) -> Self:
        """Check a command's options, and sort them into groups. An unknown or invalid one raises InputError."""
        known = schema.keywords
        for name in options.keys() - known.keys():
            raise InputError(f"There is no setting {name!r}.", suggest_keyword(str(name), known))
        options = {**options, "json_": options.get("json")}
        if options.get("append_eos") is False and any(options.get(name) for name in ANSWERING):
            options["no_append_eos"] = True
        if options.get("append_eos") and options.get("no_append_eos"):
            raise InputError("--append-eos and --no-append-eos say the opposite.", "Give one of them.")
        return cls(schema.command, tuple(group.pick(options) for group in schema.groups))

    def __getitem__(self, kind: type[G]) -> G:
        return next(group for group in self.groups if isinstance(group, kind))

    @property
    def read(self) -> ReadSettings:
        """The settings for reading the input."""
        return self[ReadSettings]

    @property
    def transform(self) -> TransformSettings:
        """The settings of `--where` and `--map`."""
        return self[TransformSettings]

    @property
    def cleaning(self) -> CleanSettings:
        """The settings of the languages, the filters, decontamination and redaction."""
        return self[CleanSettings]

    @property
    def dropped(self) -> str | None:
        """The folder for the dropped records, if they are to be kept."""
        return next((group.dropped for group in self.groups if isinstance(group, DroppedSettings)), None)

    @property
    def has_funnel(self) -> bool:
        """Whether the run accounts for its dropped records step by step, and keeps samples of them."""
        return self.command == "clean" or self.cleaning.is_used or self.dropped is not None

    @property
    def renderers(self) -> dict[str, str]:
        """The renderers whose flags were given, each with its column."""
        groups = (group for group in self.groups if isinstance(group, RenderSettings))
        return {name: column for group in groups for name, column in group if column is not None}

    @property
    def tuning(self) -> FineTuningSettings:
        """The settings for fine-tuning. A command that has none gets their defaults."""
        return next((group for group in self.groups if isinstance(group, FineTuningSettings)), FineTuningSettings())

    @property
    def label_column(self) -> str | None:
        """The column whose values become numbers: one for each record, or one for each word."""
        return self.read.label or self.tuning.word_labels

    @property
    def prescans_labels(self) -> bool:
        """Whether the input has to be read once first, to find the classes."""
        return bool(self.label_column) and not self.read.classes

    @property
    def shape(self) -> ShapeSettings:
        """The settings for shaping rows."""
        return self[ShapeSettings]

    @property
    def appends_eos(self) -> bool:
        """Whether a row that is plain text is to end with the EOS token."""
        return self.shape.append_eos or (
            not self.shape.no_append_eos and not self.renderers.keys().isdisjoint(ANSWERING)
        )

    @property
    def run(self) -> RunSettings:
        """The settings for running, such as the memory ceiling and the cluster."""
        return self[RunSettings]

    def updated(self, kind: type[SettingsGroup], **values: Any) -> Self:
        """A copy with other values in one group. They are not checked."""
        groups = (group.model_copy(update=values) if isinstance(group, kind) else group for group in self.groups)
        return replace(self, groups=tuple(groups))

    def recorded(self) -> dict[str, Any]:
        """The settings that decide the output's bytes."""
        dumps = (group.model_dump(mode="json") for group in self.groups if group is not self.run)
        return {name: value for dump in dumps for name, value in dump.items()} | {
            "partition_size": self.run.partition_size
        }


def suggest_keyword(name: str, known: Collection[str]) -> str:
    """A sentence to append to the message about an unknown keyword, or nothing if no `known` one is like it."""
    ours, advice = FOREIGN_KEYWORDS.get(name, ("", ""))
    return f" {advice}" if ours in known else did_you_mean(name, known)


def non_default_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded settings less the defaults, so that a setting which a later release adds changes nothing."""
    return {name: value for name, value in recorded.items() if setting_default(name) != value}


def comparable_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What two runs must have in common to give the same rows."""
    return {name: comparable_value(value) for name, value in non_default_settings(recorded).items()}


def comparable_value(value: Any) -> Any:
    """A recorded value, less the name of a tokenizer or a function, which is the same whatever it is called."""
    if isinstance(value, list):
        return [comparable_value(item) for item in value]
    return value["sha256"] if isinstance(value, dict) and value.keys() == {"name", "sha256"} else value


def describe_settings(recorded: Mapping[str, Any]) -> str:
    """The recorded settings that are not defaults, as flags."""
    return ", ".join(
        f"{keyword_to_flag(name)} {format_setting(value)}" for name, value in non_default_settings(recorded).items()
    )


def setting_default(name: str) -> Any:
    """A setting's default, in the form in which it is recorded. Commands that share a name share its default."""
    fields = (group.model_fields.get(name) for group in GROUPS)
    default = next((field.default for field in fields if field and not field.is_required()), None)
    return list(default) if isinstance(default, tuple) else default
