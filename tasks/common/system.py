"""What this process runs on: the machine's memory, other processes, and the installed libraries.

All that is particular to Linux is here. On another system each function falls back on what psutil or POSIX offers.
"""

import os
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import psutil

from tokenmill.tasks.common.errors import InputError

IS_LINUX: bool = psutil.LINUX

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

LIBRARIES = ("tokenmill", "tokenizers", "pyarrow")  # whose versions decide the output's bytes


def available_memory(root: Path = Path("/")) -> int:
    """What the machine has available, within the limit of every cgroup above this process."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
        for controller, mount, limit, usage, cached in CGROUPS:
            group = Path(groups.get(controller, "/").lstrip("/"))
            for folder in (root / mount / path for path in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used = int((folder / usage).read_text()) - sum(int(stat.get(name, 0)) for name in cached)
                    free = min(free, int((folder / limit).read_text()) - used)
    return free


def measure_memory(process: psutil.Process) -> int:
    """A process's share of the memory that the kernel cannot take back: its anonymous and shared pages, by proportion.

    Where the system does not tell those apart, this is the PSS or the RSS, which are larger.
    """
    try:
        if not IS_LINUX:
            return int(process.memory_info().rss)
        with suppress(OSError, KeyError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            kibibytes = dict(line.split()[:2] for line in lines)
            return 1024 * (int(kibibytes["Pss_Anon:"]) + int(kibibytes["Pss_Shmem:"]))
        return int(process.memory_full_info().pss)
    except psutil.Error:
        return 0


def group_processes(leader: Callable[[int], int]) -> dict[int, list[int]]:
    """The ids of all processes, by their group (`os.getpgid`) or by their session (`os.getsid`)."""
    found: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with suppress(OSError):
            found.setdefault(leader(pid), []).append(pid)
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Kill those of the processes that are still there."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def can_fork() -> bool:
    """Whether a process may go on as a copy of itself. The system libraries of macOS do not survive that."""
    return IS_LINUX


def name_this_process(name: str) -> None:
    """Set the name that `top` and `ps -e` show."""
    if IS_LINUX:
        Path("/proc/self/comm").write_text(name)


def short_socket_folder(folder: Path) -> str:
    """A path to a folder that leaves room for a socket's name, since the whole may have only 108 bytes."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}" if IS_LINUX else str(folder)


def process_start_time(pid: int) -> int:
    """A process's start time, which tells it from a later process with the same id.

    Linux gives it in ticks, which setting the clock cannot move.
    """
    if IS_LINUX:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return int(psutil.Process(pid).create_time())


def host_identity() -> list[str]:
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


@cache
def installed_versions() -> dict[str, str]:
    """The version of each of LIBRARIES that this process has."""
    return {name: version(name) for name in LIBRARIES}


def check_versions(place: str, found: Mapping[str, object], wanted: Mapping[str, str]) -> None:
    """Refuse a scheduler or a worker whose versions are not the driver's."""
    for name, wanted_version in wanted.items():
        if found.get(name) != wanted_version:
            has = f"{name} {found[name]}" if isinstance(found.get(name), str) else f"no {name}"
            raise InputError(
                f"{place} has {has}, and the driver has {wanted_version}.", "Install the same one everywhere."
            )
