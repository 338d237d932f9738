"""What every flow is given, and what it tells of its run."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.progress import Progress
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.store.folder import Folder

Summary = dict[str, Any]


@dataclass(frozen=True)
class Call:
    settings: Settings
    source: Any
    output: Folder
    arguments: dict[str, Any]  # those that are no settings, such as the tokenizer
    cluster: Cluster
    progress: Progress
    started: float = field(default_factory=time.monotonic)

    def facts(
        self, *, reused: int, warnings: Iterable[str], engine: str | None = None, reason: str | None = None
    ) -> Summary:
        """Those that differ between runs that give the same output."""
        return {
            "partitions_reused": reused,
            "engine": engine,
            "engine_reason": reason,
            "workers": self.cluster.most_workers,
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
