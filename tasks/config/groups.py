"""Every setting, declared once. Flags, keywords in Python and the keys of job files all come from here."""

import os
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
)

from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.cleaning import RULES
from tokenmill.tasks.config.conditions import Condition, parse_condition
from tokenmill.tasks.config.formats import FORMAT_CHOICES
from tokenmill.tasks.config.renderers import RENDERERS
from tokenmill.tasks.config.values import (
    AcceptedType,
    Chars,
    Classes,
    Codec,
    Conditions,
    Dashboard,
    Date,
    Delimiter,
    Emitted,
    Factors,
    Filters,
    FormatName,
    Functions,
    Languages,
    Lengths,
    NamedWords,
    Names,
    Options,
    Path,
    Paths,
    Redactions,
    Seconds,
    Seed,
    SettingsGroup,
    Shares,
    Size,
    Thresholds,
    TokenCount,
    UserFiles,
    Version,
    Words,
    setting,
    split_path_and_column,
)
from tokenmill.tasks.user_code.bundle import UserFile
from tokenmill.tasks.user_code.fingerprint import fingerprint_text
from tokenmill.tasks.user_code.function import UserFunction, share_code_bundle


class ReadSettings(SettingsGroup):
    """Reading"""

    text: NamedWords = setting(
        ("text",),
        "[NAME=]COLUMN_OR_TEMPLATE",
        "The column to encode, or a template such as '{title} {text}'. Repeat it for several texts.",
        repeatable=True,
    )
    text_pair: str | None = setting(None, "COLUMN_OR_TEMPLATE", "The second text of a sentence pair.")
    keep: Words = setting((), "COLUMN", "A column to copy into each row. Repeatable.", repeatable=True)
    label: str | None = setting(None, "COLUMN", "A class or a score, written as the number `labels`.")
    classes: Classes = setting((), "A,B,C", "The classes, numbered in this order. Default: all that occur, sorted.")
    limit: PositiveInt | None = setting(None, "N", "Read only the first N records.")
    format: FormatName = setting(
        "auto", "NAME", f"The format of the files, where their names do not tell: {', '.join(FORMAT_CHOICES[1:])}."
    )
    encoding: Codec = setting("utf-8", "NAME", "The encoding of files that have no byte order mark.")
    delimiter: Delimiter | None = setting(None, "CHAR", "What separates CSV cells. Default: found from the header.")
    no_quotes: bool = setting(False, None, "Quotes in a CSV or TSV file are ordinary characters.")
    quote_escape: Literal["double", "backslash"] | None = setting(
        None, None, "How a quoted CSV or TSV cell holds a quote: doubled, or after a backslash as Spark writes it."
    )
    column_names: Names = setting((), "A,B,C", "The columns of a CoNLL file, or of a CSV file or sheet with no header.")
    field: str | None = setting(None, "KEY", "The key under which a JSON file holds its array of records.")
    split_by: Literal["line", "paragraph", "file"] = setting("line", None, "What one record of a text file is.")
    table: str | None = setting(
        None, "NAME", "The database's table or view, or the workbook's sheet. Default: the only one."
    )
    query: str | None = setting(None, "SQL", "A query to read in place of a table.")
    key: str | None = setting(
        None, "COLUMN", "The unique column that splits a server's table. Default: its primary key."
    )
    on_empty: Literal["skip", "keep"] | None = setting(
        None, None, "For records with no text. Default: skip, but keep for data in memory or several texts."
    )
    on_bad_record: Literal["stop", "skip"] = setting("stop", None, "For records that cannot be read or encoded.")

    @property
    def names_columns(self) -> bool:
        """Whether `text` or `keep` was given."""
        return "text" in self.model_fields_set or bool(self.keep)


class TransformSettings(SettingsGroup):
    """Filtering and changing records"""

    where: Conditions = setting(
        (),
        "'COLUMN OP VALUE'",
        "Keep the records for which this holds, such as 'lang in en,de'. Repeatable.",
        repeatable=True,
    )
    map: Functions = setting(
        (),
        "FILE.py:FUNCTION",
        "Your function from a batch to a batch, or MODULE:FUNCTION. Repeatable.",
        repeatable=True,
    )
    batch_format: Literal["dict", "pandas", "arrow"] = setting("dict", None, "What a --map function gets.")
    map_depends: UserFiles = setting(
        (), "FILE", "A file that a function reads. Workers get it, and reruns compare it. Repeatable.", repeatable=True
    )
    map_version: Version | None = setting(None, "TEXT", "What a rerun compares, in place of the functions' code.")

    @property
    def conditions(self) -> list[Condition]:
        """The conditions of `--where`, parsed."""
        return [parse_condition(text) for text in self.where]

    @property
    def functions(self) -> list[UserFunction]:
        """The functions of `--map`, each with all the files that it needs."""
        return share_code_bundle(self.map, self.map_depends, self.map_version)

    @field_validator("map_depends")
    @classmethod
    def _needs_map(cls, files: tuple[UserFile, ...], info: ValidationInfo) -> tuple[UserFile, ...]:
        if files and info.data.get("map") == ():
            raise ValueError("it names a file that a --map function reads. Add --map, or drop it")
        return files

    @field_serializer("map_depends")
    def _recorded_files(self, files: tuple[UserFile, ...]) -> list[dict[str, str]]:
        return [{"name": os.path.basename(file.path), "sha256": file.sha256} for file in files]

    @model_serializer(mode="wrap")
    def _with_imports(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The user's modules are recorded beside the functions, so that a refusal can name the one that changed."""
        imports = sorted({entry for function in self.map for entry in function.imports if self.map_version is None})
        recorded = [{"name": name, "sha256": fingerprint} for name, fingerprint in imports]
        return {**dump(self), **({"map_imports": recorded or None} if self.map else {})}

    @field_serializer("map")
    def _recorded(self, functions: tuple[UserFunction, ...]) -> list[dict[str, str]]:
        version = None if self.map_version is None else fingerprint_text(self.map_version)
        return [{"name": function.name, "sha256": version or function.fingerprint} for function in functions]


class CleanSettings(SettingsGroup):
    """Cleaning text"""

    language: Languages = setting((), "CODE,...", "Keep only these languages, such as en,de, or any.", repeatable=True)
    filter: Filters = setting((), "NAME,...", "Quality filters: gopher, c4, fineweb.", repeatable=True)
    filter_option: Thresholds = setting(
        {}, "RULE=VALUE", "Move a rule's threshold, or turn it off. Repeatable.", repeatable=True
    )
    decontaminate: Paths = setting(
        (), "PATH[:COLUMN]", "Drop the records that quote an item of this test set. Repeatable.", repeatable=True
    )
    redact: Redactions = setting((), "email,ip", "Replace these addresses with a fixed stand-in.", repeatable=True)

    @property
    def is_used(self) -> bool:
        """Whether any step of cleaning is asked for."""
        return bool(self.language or self.filter or self.decontaminate or self.redact)

    @property
    def thresholds(self) -> dict[str, float | None]:
        """The threshold of each rule, or None if it is turned off."""
        return {name: self.filter_option.get(name, rule.threshold) for name, rule in RULES.items()}

    @field_validator("filter_option")
    @classmethod
    def _needs_filter(cls, options: dict[str, float | None], info: ValidationInfo) -> dict[str, float | None]:
        for name in (rule.partition(".")[0] for rule in options):
            if name not in info.data.get("filter", (name,)):
                raise ValueError(f"it moves a rule of {name}, which --filter does not name. Add that, or drop it")
        return options

    @field_serializer("decontaminate")
    def _recorded_test_sets(self, words: tuple[str, ...]) -> list[str]:
        """A test set may move, and its URL may hold a secret. Its content is in the key of each receipt."""
        pairs = map(split_path_and_column, words)
        return [f"{os.path.basename(path.partition('?')[0].rstrip('/'))}:{column}" for path, column in pairs]


class DroppedSettings(SettingsGroup):
    """Cleaning text"""

    dropped: Path | None = setting(None, "DIR", "Also write a text dataset of all that is dropped, with the reasons.")

    @model_serializer
    def _recorded(self) -> dict[str, Any]:
        """Record nothing, since the folder of the dropped records does not change the output's rows."""
        return {}


_RENDERER_FLAGS: dict[str, Any] = {
    name: (str | None, setting(None, "COLUMN", help)) for name, help in RENDERERS.items()
}
RenderSettings = create_model("RenderSettings", __base__=SettingsGroup, __doc__="Fine-tuning", **_RENDERER_FLAGS)


class FineTuningSettings(SettingsGroup):
    """Fine-tuning"""

    prompt: str | None = setting(None, "COLUMN", "What --completion or --chosen answers. It is not trained.")
    rejected: str | None = setting(None, "COLUMN", "The worse answer, beside --chosen.")
    system: str | None = setting(None, "COLUMN", "The system prompt, if its column is not called system.")
    ignore: Words = setting(
        (), "FIELD", "A column or a message's field to leave out on purpose. Repeatable.", repeatable=True
    )
    word_labels: str | None = setting(None, "COLUMN", "A label for each of --words, put on the word's first token.")
    train_on: Literal["assistant", "last", "all"] = setting(
        "assistant", None, "Train on every answer of a conversation, on the last, or on all the text."
    )
    chat_template: Path | None = setting(
        None, "FILE", "A Jinja file, or the name of one of the tokenizer's templates. Default: the tokenizer's."
    )
    chat_date: Date | None = setting(None, "YYYY-MM-DD", "What a chat template takes for today. Default: 2026-01-01.")
    trust_special_tokens: bool = setting(
        False, None, "Let a user's or a tool's text spell control tokens, as apply_chat_template does."
    )
    splits: bool = setting(False, None, "Write OUTPUT/train, validation and test, by the input's folder or file names.")

    @model_serializer(mode="wrap")
    def _recorded(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A template is recorded by its content, once the tokenizer has been loaded."""
        return {name: value for name, value in dump(self).items() if name != "chat_template"}


class ShapeSettings(SettingsGroup):
    """Shaping rows"""

    max_length: Lengths = setting(
        {}, "[NAME=]N", "The most ids in a row, special tokens included. Repeat it for several texts.", repeatable=True
    )
    min_length: Lengths = setting(
        {}, "[NAME=]N", "Skip records with fewer ids than this, special tokens included.", repeatable=True
    )
    overflow: Literal["truncate", "window", "drop"] = setting("truncate", None, "For records over --max-length.")
    truncate_side: Literal["right", "left"] = setting("right", None, "Which end of a long text is cut off.")
    stride: NonNegativeInt = setting(0, "N", "How many tokens neighbouring windows share.")
    pad: bool = setting(False, None, "Pad every row to --max-length, and emit attention_mask.")
    pad_side: Literal["right", "left"] = setting("right", None, "Where --pad, and the loaders, put the padding.")
    pad_token: str | None = setting(None, "TOKEN", "The token to pad with. Default: the tokenizer's.")
    append_eos: bool = setting(False, None, "End each row with one end-of-sequence token.")
    no_append_eos: bool = setting(False, None, "Do not end a completion or a preference with that token.")
    eos_token: str | None = setting(None, "TOKEN", "The end-of-sequence token. Default: the tokenizer's.")
    no_special_tokens: bool = setting(False, None, "Leave out the tokens that the tokenizer puts around a text.")
    split_special_tokens: bool = setting(False, None, "Encode text that spells a special token as plain text.")
    emit: Emitted = setting(
        (),
        "COLUMN,...",
        "More columns: attention_mask, token_type_ids, length, labels, offsets, word_ids, special_tokens_mask.",
        repeatable=True,
    )


class VocabSettings(SettingsGroup):
    """The vocabulary. These can change on a rerun with no new count."""

    vocab_size: Annotated[int, Field(gt=0, le=10_000_000)] | None = setting(
        None, "N", "How many tokens to make, the special ones and the alphabet included."
    )
    add_tokens: Annotated[int, Field(gt=0, le=5_000_000)] | None = setting(
        None, "N", "With --extend: how many tokens to add."
    )
    min_frequency: Annotated[int, Field(ge=0, lt=2**53)] | None = setting(
        None, "N", "Stop when the most frequent pair is rarer than this."
    )
    special_tokens: Words = setting(
        (), "TOKEN", "A special token, to get one of the first ids. Repeatable.", repeatable=True
    )
    limit_alphabet: NonNegativeInt | None = setting(None, "N", "Keep only this many of the most frequent characters.")
    initial_alphabet: Chars = setting(
        "", "CHARS", "Characters to include, even if the corpus lacks them.", repeatable=True
    )
    continuing_subword_prefix: str | None = setting(None, "TEXT", "The mark of a token that does not start a word.")
    end_of_word_suffix: str | None = setting(None, "TEXT", "The mark of a token that ends a word.")
    max_token_length: NonNegativeInt | None = setting(None, "N", "Keep merged tokens under this many characters.")
    word_table: Size | None = setting(
        None, "SIZE", "Train on a sample of at most this many bytes of distinct words, which is quicker and not exact."
    )
    merge_table: Size | None = setting(
        None, "SIZE", "The most bytes of words to merge at a time. It never changes the result. Default: by --memory."
    )


class CountSettings(SettingsGroup):
    """Counting"""

    weight: Factors = setting((), "GLOB=FACTOR", "Count these files so many times over. Repeatable.", repeatable=True)
    counts: Annotated[bool, AcceptedType("bool | str | PathLike[str] | list[str]")] = setting(
        False, None, "The input is a table with the columns word and count."
    )


class ShuffleSettings(SettingsGroup):
    """Shuffling"""

    seed: Seed = setting(0, "N", "The same seed gives the same order. Default: 0.")


class SplitSettings(SettingsGroup):
    """Splitting"""

    fraction: Factors = setting(
        ..., "NAME=SHARE", "A split and its share of the records. Repeatable. The rest is train.", repeatable=True
    )
    seed: Seed = setting(0, "N", "Another seed gives other splits. Default: 0.")


class PackSettings(SettingsGroup):
    """Packing"""

    length: Annotated[int, Field(gt=0, le=2**20)] = setting(..., "N", "The most ids in a packed row.")
    strategy: Literal["concat", "best-fit"] = setting(
        "concat", None, "Fill every row, or keep whole every document that fits, as masked data always does."
    )


class DedupSettings(SettingsGroup):
    """Deduplicating"""

    near: Annotated[float, Field(ge=0.3, le=1)] | None = setting(
        None, "SIMILARITY", "Also remove records whose word 5-grams have this Jaccard similarity, such as 0.8."
    )


class MixSettings(SettingsGroup):
    """Mixing"""

    share: Shares = setting(
        (), "NAME=SHARE", "A dataset's share of the tokens. Repeatable. Default: by their sizes.", repeatable=True
    )
    tokens: TokenCount | None = setting(
        None, "N", "The size of the mixture, such as 2B. Default: until the first dataset runs out."
    )
    seed: Seed = setting(0, "N", "The same seed gives the same order. Default: 0.")


class ExportSettings(SettingsGroup):
    """Exporting"""

    to: Literal["jsonl", "megatron", "datatrove", "nanogpt", "llmc", "olmo"] = setting(
        ..., None, "The format to write: JSON Lines, or that of a trainer."
    )


class RunSettings(SettingsGroup):
    """Running"""

    memory: Size | None = setting(
        None, "SIZE", "The ceiling for all local processes together, such as 2GB. Default: 70% of what is free."
    )
    workers: PositiveInt | None = setting(None, "N", "Local workers. Default: as many as cores and --memory allow.")
    worker_memory: Size | None = setting(None, "SIZE", "Each local worker's limit. Default: its share of --memory.")
    scheduler: str | None = setting(None, "ADDRESS", "Run on this Dask scheduler in place of a local cluster.")
    cluster_timeout: Seconds | None = setting(
        None, "SECONDS", "How long to wait for your cluster. Default: 30 for its scheduler, and 600 for a worker."
    )
    stall_timeout: Seconds = setting(900, "SECONDS", "Restart a worker that makes no progress for this long.")
    spill_dir: Path | None = setting(
        None, "DIR", "Where the driver and local workers spill. Default: the temporary folder."
    )
    dashboard: Dashboard = setting(
        "127.0.0.1:8787", "ADDRESS", "Where the local cluster serves Dask's dashboard, or off."
    )
    partition_size: Size = setting(32 * MB, "SIZE", "The input bytes for one task. It decides the shards.")
    engine: Literal["auto", "compiled", "reference"] = setting("auto", None, "Both engines give the same ids.")
    storage_option: Options = setting(
        {}, "KEY=VALUE", "An fsspec option for URLs, such as anon=true. Repeatable.", repeatable=True
    )
    output_storage_option: Options = setting(
        {}, "KEY=VALUE", "Options for the output, in place of --storage-option. Repeatable.", repeatable=True
    )
    max_bad_records: NonNegativeInt = setting(1000, "N", "Give up when more records than this were skipped as bad.")
    overwrite: bool = setting(False, None, "Replace what is in the output folder.")
    prune: bool = setting(False, None, "Drop the rows of inputs that have vanished since the last run.")
    keep_missing: bool = setting(False, None, "Keep the rows of input files that have vanished since the last run.")
    rewritten: Words = setting((), "PATH", "With --keep-missing: drop the old rows of this changed or missing file.")
    keep_versions: Annotated[int, Field(ge=0, le=1000)] | None = setting(
        None, "N", "How many earlier versions of the output to keep. Default: as on the last run, or 0."
    )
    dry_run: bool = setting(False, None, "Check and describe the run, but write nothing.")
    quiet: bool = setting(False, None, "Show no progress and no summary.")
    json_: bool = setting(False, None, "Print the summary to standard output as one JSON object.")
