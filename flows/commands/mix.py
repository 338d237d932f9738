"""The `mix` flow: write several datasets as one, in which each has its share of the tokens throughout."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import ceil

from tokenmill.flows.command import Command, DatasetRequest, StepForecast
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.planning.derive import Derivation, copy_lineage_files, prepare_derivation
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.config.groups import MixSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import Manifest, mark_windows_shuffled, window_info
from tokenmill.tasks.dataset.receipts import sum_counts
from tokenmill.tasks.dataset.shards import identify_lineage
from tokenmill.tasks.dataset.summary import DryRun, MixedDataset
from tokenmill.tasks.dataset.text import not_tokenized_error
from tokenmill.tasks.mix.mixture import (
    Mixture,
    left_out_warnings,
    repeat_warnings,
    token_shares,
    tokens_without_repeats,
)
from tokenmill.tasks.mix.write import READER_BYTES, MixSpec, TokenRange, dataset_count_key, mix_rows


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check the datasets, the shares and the output."""
    settings, mixture = context.settings[MixSettings], Mixture.open(request.datasets)
    shares = token_shares(dict(settings.share), mixture.tokens)
    tokens = settings.tokens or tokens_without_repeats(shares, mixture.tokens)
    folders = {name: source.stored.folder for name, source in mixture.sources.items()}
    first, *others = folders.values()
    origin = " ".join(f"{name}={output_root(folder)}" for name, folder in folders.items())
    derivation = prepare_derivation(context, first, others=others, origin=origin, extra_bytes=lambda *_: READER_BYTES)

    totals = {name: source.manifest["totals"] for name, source in mixture.sources.items()}
    bytes_per_token = sum(shares[name] * own["output_bytes"] / own["tokens"] for name, own in totals.items())
    own_counts = [dataset_count_key(name, count) for name in folders for count in ("rows", "tokens")]
    taken = {name: share * tokens for name, share in shares.items()}
    warn_of_size = repeat_warnings if settings.tokens else left_out_warnings
    warnings = [*mixture.dropped_column_warnings(), *warn_of_size(taken, mixture.tokens)]
    size, mix = ceil(tokens * bytes_per_token), MixSpec(folders, mixture.identities, shares, settings.seed)
    files = copy_lineage_files(context, (source.stored for source in mixture.sources.values()))
    derivation = replace(
        derivation, source=mixture.stored, size=size, lineage_files=files, own_counts=own_counts, warnings=warnings
    )

    def dry_run() -> DryRun:
        partitions = sum(1 for _ in _plan_partitions(derivation, tokens))
        return context.dry_run(partitions, size, context.facts(warnings)) | {"tokens": round(tokens)}

    return derivation.as_plan(partial(run, mixture, mix, tokens), dry_run)


def run(mixture: Mixture, mix: MixSpec, tokens: float, derivation: Derivation) -> ManifestDraft:
    """Write a mixture of this many tokens."""
    shards = (shard for source in mixture.sources.values() for shard in source.table.shards)
    lineage = [stable_hash(map(identify_lineage, shards))] if derivation.source.has_lineage else []
    context, spec = derivation.context, derivation.spec(mix.key_fields, *lineage)
    context.progress.begin("Mixing", derivation.size)
    task, partitions = partial(mix_rows, spec, mix), _plan_partitions(derivation, tokens)
    done = run_missing_partitions(context, derivation.ledger, "mix", task, lambda one: one.key(spec), partitions)

    manifests = [source.manifest for source in mixture.sources.values()]
    changes: Manifest = {
        "kept": list(derivation.source.kept),
        "has_separator": all(manifest["has_separator"] for manifest in manifests),
        "splits": max(manifest["splits"] for manifest in manifests),
        "windows": mark_windows_shuffled(next(filter(None, map(window_info, manifests)), None)),
        "totals": {"datasets": _totals_by_dataset(mixture, sum_counts(receipt["counts"] for receipt in done.receipts))},
    }
    return derivation.draft_dataset(done, changes)


def _plan_partitions(derivation: Derivation, tokens: float) -> Iterator[TokenRange]:
    """Ranges of the mixture's tokens, each of which reads about `--partition-size` of the datasets."""
    step = ceil(tokens * derivation.context.settings.run.partition_size / derivation.size)
    for index, start in enumerate(range(0, ceil(tokens), step)):
        end = min(start + step, tokens)
        yield TokenRange(index, start, end, int(derivation.size * (end - start) / tokens))


def _totals_by_dataset(mixture: Mixture, counts: Mapping[str, int]) -> dict[str, MixedDataset]:
    taken = {}
    for name, source in mixture.sources.items():
        rows, tokens = (counts.get(dataset_count_key(name, count), 0) for count in ("rows", "tokens"))
        share, epochs = tokens / max(counts["tokens"], 1), rows / source.table.total("rows")
        taken[name] = MixedDataset(rows=rows, tokens=tokens, share=share, epochs=epochs)
    return taken


def _check_forecast(forecast: StepForecast) -> None:
    for dataset in (dataset for dataset in forecast.datasets if dataset.is_text):
        raise not_tokenized_error(dataset.path)
    token_shares(dict(forecast.settings[MixSettings].share), dict.fromkeys(forecast.names, 1))


COMMAND = Command(
    dataset_schema("mix", MixSettings),
    DatasetRequest,
    plan,
    reads_several=True,
    check_forecast=_check_forecast,
    redone_in_full="mix writes every row again when any of its datasets has changed.",
)
