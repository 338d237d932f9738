"""How much memory this machine can give."""

from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the controller, where it is mounted, the limit, the usage, and the part that is only cache.
CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def free_memory(root: Path = Path("/")) -> int:
    """What the machine has available, within the limit of every cgroup above this process."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
        for controller, mount, limit, usage, cache in CGROUPS:
            group = Path(groups.get(controller, "/").lstrip("/"))
            for folder in (root / mount / path for path in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used = int((folder / usage).read_text()) - sum(int(stat.get(name, 0)) for name in cache)
                    free = min(free, int((folder / limit).read_text()) - used)
    return free
