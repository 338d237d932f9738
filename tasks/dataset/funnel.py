"""The funnel of a run that cleans: how many records each step got, and why it dropped some, with samples."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill.tasks.config.cleaning import FILTERS, RULES
from tokenmill.tasks.dataset.receipts import Receipt, sum_counts
from tokenmill.tasks.dataset.summary import DropSample, FunnelStep, Totals
from tokenmill.tasks.shape.fit import NOTHING_TO_TRAIN
from tokenmill.tasks.sources.formats.html import PAGE_REASONS

SAMPLES = 3  # for each reason

# The reasons of each step, in the order of the steps. A function may give any reason, so its own are counted apart.
STEPS = {
    "read": (*PAGE_REASONS, "bad_record", "empty"),
    "where": ("filtered",),
    "map": (),
    "language": ("language",),
    **{name: tuple(rule for rule in RULES if rule.startswith(f"{name}.")) for name in FILTERS},
    "decontaminate": ("contaminated",),
    "shape": ("too_short", "too_long", NOTHING_TO_TRAIN),
}


def build_funnel(settings: Mapping[str, Any], totals: Totals, receipts: Sequence[Receipt]) -> list[FunnelStep]:
    """The steps that a run with these recorded settings has, and those that have dropped a record."""
    samples, map_drops = _collect_samples(receipts), sum_counts(receipt.get("map_drops", {}) for receipt in receipts)
    others = Counter(totals["skipped"]) - Counter(map_drops)
    funnel, records = list[FunnelStep](), totals["records"]
    for step, known in STEPS.items():
        reasons = map_drops if step == "map" else {reason: others[reason] for reason in known if reason in others}
        if reasons or step == "read" or settings.get(step) or step in settings["filter"]:
            left = records - sum(reasons.values()) + (step == "map") * totals.get("added_by_map", 0)
            shown = {reason: samples[reason] for reason in reasons}
            funnel.append(FunnelStep(step=step, records=records, left=left, skipped=reasons, samples=shown))
            records = left
    return funnel


def _collect_samples(receipts: Iterable[Receipt]) -> Mapping[str, list[DropSample]]:
    samples = defaultdict[str, list[DropSample]](list)
    for receipt in receipts:
        for reason, piece, position, text in receipt.get("samples", ()):
            if len(samples[reason]) < SAMPLES:
                source = f"{receipt['inputs'][piece]}:{receipt['units'][piece]} {position}"
                samples[reason].append(DropSample(source=source, text=text))
    return samples
