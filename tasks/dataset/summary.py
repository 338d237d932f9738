"""The summary that every command returns, and its two halves: the output's totals, and the facts of the run."""

from typing import Any, NotRequired, TypedDict


class TrainingResult(TypedDict):
    """What merging found."""

    vocab_size: int
    alphabet_size: int
    merges: int
    bytes_per_token: dict[str, float | None]
    warnings: list[str]


class MixedDataset(TypedDict):
    """What a mixture has taken of one dataset."""

    rows: int
    tokens: int
    share: float  # of the mixture's tokens
    epochs: float  # how many times its rows were gone through


class DropSample(TypedDict):
    """A record that was dropped: its file and position, and the start of its text."""

    source: str
    text: str


class FunnelStep(TypedDict):
    """One step of cleaning: how many records it got and passed on, and by reason those that it dropped."""

    step: str
    records: int
    left: int
    skipped: dict[str, int]
    samples: dict[str, list[DropSample]]


class Totals(TypedDict, total=False):
    """The counts of an output, which are the same for every run that gives it. Each command fills in only some."""

    records: int
    added_by_map: int
    rows: int
    tokens: int
    trained_tokens: int  # of fine-tuning data
    skipped: dict[str, int]
    partitions: int
    shards: int
    input_bytes: int
    missing_inputs: int  # whose rows `--keep-missing` has kept, if there are any
    output_bytes: int
    text_bytes: int
    # cleaning
    funnel: list[FunnelStep]
    taken_as_english: int  # of the filtered records, those in Latin script if no language was identified
    not_english: int  # and those that were exempt from the rules which need English
    test_items: dict[str, int]
    redacted_emails: int
    redacted_ips: int
    # tokenize
    text_tokens: int
    truncated_records: int
    truncated_tokens: int
    unknown_tokens: int
    spelled_special_tokens: int
    left_out_messages: int  # these for fine-tuning, if there are any
    left_out_reasoning: int
    control_tokens_as_text: int
    # pack
    waste: float
    # dedup
    found_in_against: int  # of the duplicates, those of a record in another dataset
    conflicts: int  # of labelled data: the records that stay because their labels differ from an earlier record's
    # mix
    datasets: dict[str, MixedDataset]
    # train
    vocab_size: int
    new_tokens: int  # of an extended tokenizer
    alphabet_size: int
    merges: int
    bytes_per_token: dict[str, float | None]
    exact: bool
    words: int
    word_bytes: int
    cut_words: int
    threshold: float
    kept_words: int
    kept_bytes: int
    share_kept: float


class _Facts(TypedDict):
    partitions_reused: int
    engine: str | None
    engine_reason: str | None
    workers: int
    workers_lost: int
    retries: int
    memory_bytes: int | None
    peak_memory_bytes: int
    warnings: list[str]


class RunFacts(_Facts):
    """What differs between runs that give the same output."""

    seconds: float
    dropped: NotRequired[str]  # the folder of `--dropped`
    word_table: NotRequired[int]  # of `train`; by default it follows the free memory


class Summary(Totals, RunFacts, total=False):
    """The object that `--json` prints."""

    output: str
    version: int
    keep_versions: int
    classes: list[str] | None
    splits: dict[str, "Summary"]  # of `split`, and of `tokenize --splits`
    command: str  # of a job's step
    steps: list["Summary"]  # of a job


class DryRun(_Facts, total=False):
    """What a dry run returns. A count is an estimate, or None if nothing is known of it."""

    dry_run: bool
    output: str
    seconds: float | None
    files: int
    partitions: int | None
    input_bytes: int | None
    records: int | None
    rows: int | None
    tokens: int | None
    output_bytes: int | None
    skipped: dict[str, int]
    sample: dict[str, Any]  # of `tokenize`
    input_columns: dict[str, str]  # of fine-tuning data: what becomes of each
    word_table: int  # of `train`
    redone_in_full: list[str]  # what a rerun must do again for all of the input, in a sentence for each such step
