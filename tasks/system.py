"""All that is particular to Linux. On another system each function falls back on what psutil or POSIX offers."""

import ctypes
import mmap
import os
import socket
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

IS_LINUX: bool = psutil.LINUX

LLVM = ("libllvmlite",)  # 60 MB, which Numba needs to load the kernels and not to run them
# 20 MB, which pyarrow loads with its Parquet module. We open URLs with fsspec.
ARROW_CLOUD = ("libarrow_azure", "libarrow_gcs", "libarrow_s3", "libarrow_substrait")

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


def memory_of(process: psutil.Process) -> int:
    """A process's PSS, which divides each shared page among its users. Elsewhere it is the RSS, which is larger."""
    try:
        return int(process.memory_full_info().pss if IS_LINUX else process.memory_info().rss)
    except psutil.Error:
        return 0


def unmap_code(libraries: tuple[str, ...]) -> None:
    """Drop the unchanged pages of these libraries from this process. The system maps one again if it is needed."""
    for mapping in psutil.Process().memory_maps(grouped=False) if IS_LINUX else ():
        is_unchanged = "w" not in mapping.perms and not (mapping.anonymous or mapping.swap)
        if is_unchanged and any(name in mapping.path for name in libraries):
            start = int(mapping.addr.partition("-")[0], 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)


def can_fork() -> bool:
    """Whether a process may go on as a copy of itself. The system libraries of macOS do not survive that."""
    return IS_LINUX


def name_this_process(name: str) -> None:
    """Set the name that `top` and `ps -e` show."""
    if IS_LINUX:
        Path("/proc/self/comm").write_text(name)


def short_path_to(folder: Path) -> str:
    """A path to a folder that leaves room for a socket's name, since the whole may have only 108 bytes."""
    return f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}" if IS_LINUX else str(folder)


def start_time_of(pid: int) -> int:
    """A process's start time, which tells it from a later process with the same id.

    Linux gives it in ticks, which setting the clock cannot move.
    """
    if IS_LINUX:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return int(psutil.Process(pid).create_time())


def machine_marks() -> list[str]:
    """Facts that two processes share only if each can see the other, which those of two containers cannot."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    return marks


def processor_features() -> list[str]:
    """The lines that describe this processor's model and instructions, where the system lists them."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        first = takewhile(str.strip, lines)
        return [line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))]
    return []
