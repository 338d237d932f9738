"""What the benchmarks share: their data, and a measurement taken from outside the measured processes."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import psutil
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("BENCHMARK_DATA") or ROOT / "scratch/benchmarks").resolve()
RELEASE = "7c3c57e"  # 0.1.0, which takes turns with today's code
SAMPLE_SECONDS = 0.05

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-multilingual-uncased"

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def corpus(name: str) -> Path:
    path = DATA / f"{name}.jsonl"
    if not path.exists():
        subprocess.run([sys.executable, Path(__file__).with_name("corpus.py"), DATA, name], check=True)
    return path


def both_corpora() -> list[Path]:
    return [corpus("prose"), corpus("multilingual")]


def documents(*paths: Path) -> Iterator[str]:
    for path in paths:
        with path.open("rb") as lines:
            yield from (orjson.loads(line)["text"] for line in lines)


def fresh(name: str) -> Path:
    shutil.rmtree(DATA / name, ignore_errors=True)
    return DATA / name


def rows_of(folder: Path) -> Iterator[Any]:
    """A dataset's rows, as Arrow batches."""
    for shard in sorted(folder.glob("*.parquet")):
        yield from pq.ParquetFile(shard).iter_batches(1024)


@dataclass(frozen=True)
class Run:
    code: int
    seconds: float
    peak_bytes: int
    output: str
    errors: str

    @property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.output.splitlines()[-1]))

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.peak_bytes / 1e6:7,.0f} MB"


def memory_held(process: psutil.Process) -> int:
    """What the ceiling counts: the anonymous and shared pages, by proportion."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def tree_pss(root: psutil.Process) -> int:
    try:
        return sum(map(memory_held, (root, *root.children(recursive=True))))
    except psutil.Error:
        return 0


def measure(
    command: Sequence[object],
    *,
    check: bool = True,
    sample_seconds: float = SAMPLE_SECONDS,
    after_output: bool = False,
) -> Run:
    """Wall time, and the peak of `memory_held` summed over the process tree.

    `after_output` starts at its first print.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        root = psutil.Process(process.pid)
        while process.poll() is None:
            if not after_output or os.fstat(output.fileno()).st_size:
                peak = max(peak, tree_pss(root))
            with suppress(subprocess.TimeoutExpired):
                process.wait(sample_seconds)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        run = Run(process.returncode, seconds, peak, output.read(), errors.read())
    if check and run.code:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{run.errors}")
    return run


def command(*words: object) -> list[str]:
    return [sys.executable, "-m", "tokenmill", *map(str, words), "--json"]


def tokenize(*words: object) -> list[str]:
    return command("tokenize", *words)


def release_tree(revision: str = RELEASE) -> Path:
    """The source at a git revision. It is kept, since Numba compiles a kernel again when its file is new."""
    if not (tree := DATA / f"release-{revision}").exists():
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial := fresh("release"), filter="data")
        partial.rename(tree)
    return tree


def in_tree(tree: Path, words: Sequence[object]) -> list[object]:
    """A command that imports tokenmill from this source."""
    return ["env", "-C", DATA, f"PYTHONPATH={tree}", *words]


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of an environment of its own, since peers conflict with transformers and with each other."""
    folder = DATA / "peers" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


@contextmanager
def watch_disk(folder: Path, seconds: float) -> Iterator[list[int]]:
    """Sample a folder's size this often, into the list that it yields."""
    done, sizes = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(seconds):
            sizes.append(disk_bytes(folder))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


class Verdicts:
    """Prints each claim with its result, and exits with 1 at the end if any was false."""

    def __init__(self) -> None:
        self._failed = False

    def __call__(self, claim: str, holds: bool) -> None:
        print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)
        self._failed |= not holds

    def __enter__(self) -> "Verdicts":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._failed:
            sys.exit(1)
