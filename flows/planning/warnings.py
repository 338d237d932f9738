"""Warnings about the input, for every flow that reads text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tokenmill.flows.context import FlowContext
from tokenmill.tasks.common.errors import quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.manifest import SKIPPED
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.shape.fit import NOTHING_TO_TRAIN
from tokenmill.tasks.sources.formats.html import DAMAGED

UNSPLIT_RECORDS = 100  # a partition with fewer is large because its records are


def skipped_warnings(totals: Totals, receipts: Sequence[Receipt], folder: Folder) -> Iterator[str]:
    """Warn of any bad records that were skipped and of damage in a crawl, and say where."""

    def count_damaged(receipt: Receipt) -> int:
        return receipt["skipped"].get(DAMAGED, 0) - receipt.get("map_drops", {}).get(DAMAGED, 0)

    if DAMAGED in totals["skipped"] and (lost := sum(map(count_damaged, receipts))):
        damaged = (receipt["inputs"] for receipt in filter(count_damaged, receipts))
        names = quote_names(dict.fromkeys(" or ".join(paths[:3]) + "…" * (len(paths) > 3) for paths in damaged), 5)
        yield f"Skipped {plural(lost, 'damaged or cut-off record')} in {names}. To get those, fetch the files again."
    if count := totals["skipped"].get("bad_record"):
        yield f"Skipped {plural(count, 'bad record')}, listed in {folder}/{SKIPPED}."


def fine_tuning_warnings(totals: Totals, tokenizer: TokenizerInfo, settings: Settings) -> Iterator[str]:
    """Warn of what a model would not learn from the rows."""
    if count := totals["skipped"].get(NOTHING_TO_TRAIN):
        yield f"Skipped {plural(count, 'record')} with nothing to train: no answer, or none within --max-length."
    if count := totals.get("left_out_messages"):
        yield (
            f"The chat template leaves out tools, or messages that are not trained, in {plural(count, 'place')}. "
            "To show those to the model, name a --chat-template that writes them."
        )
    if count := totals.get("control_tokens_as_text"):
        yield (
            f"The records spell {plural(count, 'control token')}, encoded as plain text so that none forges a turn. "
            "Pass --trust-special-tokens to encode them as tokens."
        )
    yield from template_warnings(tokenizer)
    if tokenizer.chat and tokenizer.chat.prints_date and not settings.tuning.chat_date:
        yield f"The chat template can print the date, and was told {tokenizer.chat.today}. Set it with --chat-date."


def template_warnings(tokenizer: TokenizerInfo) -> Iterator[str]:
    """Warn of a chat template that may have been written for another tokenizer, or only for inference."""
    if tags := tokenizer.missing_tags:
        yield (
            f"The chat template writes {quote_names(tags, 5)}, which the vocabulary lacks, so each is split into "
            "pieces. If they are meant to be tokens, add them to the tokenizer."
        )
    if tokenizer.leaves_answers_open:
        yield (
            "The chat template trains no token at the end of a last answer, so a model may not learn to stop. "
            "Name a --chat-template that ends each answer."
        )


def unsplit_file_warnings(context: FlowContext, source: Source, receipts: Sequence[Receipt]) -> Iterator[str]:
    """Warn of a file that one worker had to read while others had nothing to do."""
    partitions_of = Counter(path for receipt in receipts for path in receipt["inputs"])
    fair_share = sum(receipt["counts"].get("text_bytes", 0) for receipt in receipts) / max(context.pool.most_workers, 2)
    for receipt in receipts if source.files else ():
        counts, [path, *others] = receipt["counts"], receipt["inputs"]
        is_large = counts.get("text_bytes", 0) > max(2 * context.settings.run.partition_size, fair_share)
        if is_large and not others and partitions_of[path] == 1 and counts["records"] >= UNSPLIT_RECORDS:
            yield f"{path} could not be split, which limited the parallelism. Several smaller files would run faster."
