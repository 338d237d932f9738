"""What every flow is given, and what it tells of its run."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import check_cluster
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.store.check import summary_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.shelves import Shelves

Summary = dict[str, Any]


@dataclass(frozen=True)
class Call:
    settings: Settings
    source: Any
    output: Folder
    arguments: dict[str, Any]  # those that are no settings, such as the tokenizer
    cluster: Cluster
    shelves: Shelves
    started: float = field(default_factory=time.monotonic)
    claims: ExitStack = field(default_factory=ExitStack)  # whoever runs the flow closes it

    @property
    def progress(self) -> Progress:
        return self.cluster.progress

    def ledger(self, folder: Folder | None = None) -> Ledger:
        overwrite = self.settings.run.overwrite
        return Ledger(folder or self.output, self.settings.command, self.shelves, overwrite=overwrite)

    def claim(self, ledger: Ledger) -> None:
        """Call once the checks have passed, and before the first write."""
        path = self.claims.enter_context(ledger.claimed(self.progress.say))
        self.cluster.expected = self.cluster.expected._replace(output=ledger.folder, claim=path)
        if self.cluster.is_theirs and self.settings.run.overwrite:
            check_cluster(self.cluster)  # while the old output is still whole

    def complete(self, ledger: Ledger, manifest: Mapping[str, Any], **facts: Any) -> Summary:
        run = self.facts(**facts)
        ledger.complete(manifest, run, {"ceiling": run["memory_bytes"], **self.progress.meter.history()})
        return summary_of(ledger.folder, manifest)

    def facts(
        self, *, reused: int, warnings: Iterable[str], engine: str | None = None, reason: str | None = None
    ) -> Summary:
        """Those that differ between runs that give the same output."""
        now = self.progress.reading()
        return {
            "partitions_reused": reused,
            "engine": engine,
            "engine_reason": reason,
            "workers": self.cluster.most_workers,
            "workers_lost": now.workers_lost,
            "retries": now.retries,
            "memory_bytes": self.cluster.budget and self.cluster.budget.ceiling,
            "peak_memory_bytes": self.progress.meter.peak,
            "seconds": round(time.monotonic() - self.started, 2),
            "warnings": list(warnings),
        }

    def dry_summary(self, partitions: int | None, input_bytes: int | None, **facts: Any) -> Summary:
        """For a dry run that takes no sample."""
        unknown: Summary = {"records": None, "rows": None, "tokens": None, "skipped": {}}
        plan = {"dry_run": True, "output": str(self.output), "partitions": partitions, "input_bytes": input_bytes}
        return plan | unknown | self.facts(reused=0, **facts)
