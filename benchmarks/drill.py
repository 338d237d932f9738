"""Faults at seeded moments in every command, on a disk and on S3. The output must not show them.

    drill.py [SEED] [FAULTS] [COMMAND...] [disk|S3]

It needs `weed` on the PATH, as `make test-services` installs it, and `unshare`, to mount a small disk of its own.
Each command is drilled as a first run, under --overwrite, and as a rerun on other input with --prune.
The seed fixes the kinds of fault and their triggers. Where each lands also depends on the machine's pace.
"""

import hashlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.flows.runtime.forking import WORKER_NAME

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import fsspec
import orjson
import psutil
from crawls import write_crawl
from harness import Verdicts, command, corpus, fresh, measure
from servers import faulty_proxy, seaweedfs
from support import OF_THE_RUN
from tokenizer_files import tokenizer_file

HANG_SECONDS, STOP_SECONDS = 300, 10
KILL_WORKER, KILL_DRIVER, SIGTERM = "kill -9 a worker", "kill -9 the driver", "SIGTERM"
OUTAGE, FULL_DISK = "S3 outage", "full disk"


FIRST_RUN, OVERWRITE, PRUNE = MODES = ("a first run", "--overwrite", "--prune")
COMMANDS = ("tokenize", "train", "shuffle", "split", "pack", "export", "dedup", "mix", "clean")
PLACES = ("disk", "S3")


@dataclass
class Case:
    """One command on one kind of storage."""

    words: list[Any]
    old_words: list[Any]  # the same command on other input, which writes what is then replaced
    system: Any  # it reaches the storage past the proxy
    output: str
    kinds: list[str]
    mode: str = FIRST_RUN
    old: list[set[str]] = field(default_factory=list)  # the names that a reader sees, in each folder of the output
    new: list[set[str]] = field(default_factory=list)

    @property
    def folders(self) -> list[str]:
        names = {"split": ("train", "test"), "clean": ("text", "dropped")}.get(self.words[0])
        return [f"{self.output}/{name}" for name in names] if names else [self.output]

    @property
    def output_flags(self) -> list[str]:
        if self.words[0] == "clean":
            return ["--output", self.folders[0], "--dropped", self.folders[1]]
        return ["--output", self.output]

    @property
    def aims_at_swap(self) -> bool:
        """Chance alone seldom hits the final swap. On a disk it is too short to be waited for."""
        return self.mode != FIRST_RUN and OUTAGE in self.kinds

    def begin(self, mode: str) -> None:
        self.mode = mode
        if mode != FIRST_RUN:
            size = "3MB" if mode == OVERWRITE else "2MB"
            measure(command(*self.old_words, "--partition-size", size, *self.output_flags))
            self.old = self.visible()

    def command(self) -> list[str]:
        """As a user would, this drops --overwrite once there is something to resume."""
        starts_anew = self.mode == OVERWRITE and not self.receipts() and not self.is_swapping() and self.is_old()
        flags = ["--overwrite"] * starts_anew + ["--prune"] * (self.mode == PRUNE)
        return command(*self.words, "--partition-size", "2MB", *flags, *self.output_flags)

    def names_in(self, folder: str) -> set[str]:
        with suppress(FileNotFoundError):
            return {path.rpartition("/")[2] for path in self.system.ls(folder)}
        return set()

    def receipts(self) -> int:
        inner = ".tokenmill" if self.mode == FIRST_RUN else ".tokenmill/next/.tokenmill"
        return sum(len(self.names_in(f"{folder}/{inner}/receipts")) for folder in self.folders)

    def visible(self) -> list[set[str]]:
        return [self.names_in(folder) - {".tokenmill"} for folder in self.folders]

    def is_old(self) -> bool:
        settings = (self.system.cat_file(f"{folder}/.tokenmill/settings.json") for folder in self.folders)
        return all(b'"partition_size": 3000000' in text for text in settings if b'"kind": "dropped"' not in text)

    def is_swapping(self) -> bool:
        return any("manifest.json" in self.names_in(f"{folder}/.tokenmill/next/.tokenmill") for folder in self.folders)

    def has_one_version(self) -> bool:
        """Whether each folder is complete, with exactly the old files or exactly the new ones."""
        is_complete = all("manifest.json" in self.names_in(f"{folder}/.tokenmill") for folder in self.folders)
        versions = zip(self.visible(), self.old, self.new, strict=True)
        return is_complete and all(names in (old, new) for names, old, new in versions)

    def take(self) -> dict[str, str]:
        """The checksum of every file, hidden ones too. The folder is then removed."""
        paths = [path for path in self.system.find(self.output) if not path.endswith(OF_THE_RUN)]
        found = {
            path.partition("/drilled/")[2]: hashlib.sha256(self.system.cat_file(path)).hexdigest() for path in paths
        }
        self.system.rm(self.output, recursive=True)
        return found


class Run:
    def __init__(self, words: list[str]) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.driver = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=self._log)
        self.has_full_disk = False

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self.driver.pid).children(recursive=True)
        return []

    def workers(self) -> Iterator[psutil.Process]:
        for process in self.family():
            with suppress(psutil.Error):
                if process.name() == WORKER_NAME:
                    yield process

    def lasts(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Whether it still runs after that wait."""
        end = time.monotonic() + seconds
        while self.driver.poll() is None and time.monotonic() < end and not until():
            time.sleep(0.05)
        return self.driver.poll() is None

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()


@dataclass
class Drill:
    rng: random.Random
    proxy: Any
    disk: Path
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    slowest_stop: float = 0
    stops_in_a_swap: int = 0

    def start(self, case: Case) -> Run:
        """Look at what the last run has left, and start the next."""
        if case.mode != FIRST_RUN:
            self.stops_in_a_swap += (is_swapping := case.is_swapping())
            if not is_swapping and not case.has_one_version():
                self.problems.append(f"{case.words[0]} under {case.mode} left neither the old output nor the new.")
        return Run(case.command())

    def finish_despite(self, case: Case, kinds: list[str], stride: int) -> None:
        """Run the command to its end, as a scheduler would: again whenever a fault has stopped it."""
        run = self.start(case)
        while kinds:
            goal = case.receipts() + self.rng.randint(1, 2 * stride)
            # By time as well, so that faults also land in the start and in stages that leave no receipts.
            wait = self.rng.uniform(0.5, 4) if self.rng.random() < 0.15 else self.rng.uniform(6, 14)
            if kinds == [KILL_DRIVER] and case.aims_at_swap:
                goal, wait = sys.maxsize, HANG_SECONDS
            if not run.lasts(wait, lambda goal=goal: case.receipts() >= goal or case.is_swapping()):
                if self.is_complete(run):
                    return
                run = self.start(case)
            elif (is_stopped := self.strike(kinds[-1], run)) is None:
                kinds.insert(0, kinds.pop())
            else:
                self.faults[kinds.pop()] += 1
                run = self.start(case) if is_stopped else run
        for _ in range(3):
            if run.lasts(HANG_SECONDS):
                self.problems.append(f"A run hung:\n{run.log()}")
                run.driver.kill()
            elif self.is_complete(run):
                return
            run = self.start(case)
        sys.exit("\n".join(self.problems))

    def is_complete(self, run: Run) -> bool:
        """For a run that has ended by itself, which only a full disk may make it do early."""
        is_explained = run.has_full_disk and "Make room there" in run.log().splitlines()[-1]
        if "Traceback" in run.log() or (run.driver.returncode and not is_explained):
            self.problems.append(f"A run ended with {run.driver.returncode}:\n{run.log()}")
        return run.driver.returncode == 0

    def strike(self, kind: str, run: Run) -> bool | None:
        """Whether the fault was one that stops the run. None if there was nothing to strike."""
        if kind == KILL_WORKER:
            with suppress(IndexError, psutil.Error):
                self.rng.choice(list(run.workers())).kill()
                return False
            return None
        if kind == OUTAGE:
            fault, met = self.rng.choice([500, 503, "drop"]), []
            self.proxy.fault = lambda *_: met.append(1) or fault
            run.lasts(self.rng.choice([1, 2, 3, 4, 20]))
            self.proxy.fault = lambda *_: None
            return False if met else None
        if kind == FULL_DISK:
            run.has_full_disk = True
            with (self.disk / "ballast").open("wb", 0) as ballast:
                run.lasts(self.rng.uniform(2, 5), lambda: fill(ballast))
            (self.disk / "ballast").unlink()
            return False
        family, started = run.family(), time.monotonic()
        run.driver.kill() if kind == KILL_DRIVER else run.driver.terminate()
        run.driver.wait(HANG_SECONDS)
        self.slowest_stop = max(self.slowest_stop, time.monotonic() - started)
        if "Traceback" in run.log():
            self.problems.append(f"{kind} gave a traceback:\n{run.log()}")
        while living := [process for process in family if is_alive(process)]:
            if time.monotonic() - started > 2 * STOP_SECONDS:
                self.problems.append(f"{kind} left {living}")
                break
            time.sleep(0.05)
        return True


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def fill(ballast: Any) -> bool:
    for size in (2**24, 2**12):
        with suppress(OSError):
            while True:
                ballast.write(bytes(size))
    return False


def cases_of(disk: Path, endpoint: str) -> Iterator[tuple[str, Case]]:
    gpt2, local = tokenizer_file("GPT-2"), fsspec.filesystem("file")
    remote = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)
    (texts := disk / "texts").mkdir()
    lines = corpus("prose").read_bytes().splitlines(keepends=True)
    for name, part in {"new": lines[::2], "both": lines[1::16], "old": lines[3::16]}.items():
        (texts / f"{name}.jsonl").write_bytes(b"".join(part))
        remote.put_file(str(texts / f"{name}.jsonl"), f"private/texts/{name}.jsonl")
        write_crawl(texts / f"{name}.warc.gz", [orjson.loads(line)["text"] for line in part[::4]])
        remote.put_file(str(texts / f"{name}.warc.gz"), f"private/texts/{name}.warc.gz")
    run = ["--workers", 2, "--memory", "2GB", "--spill-dir", disk / "spill", "--dashboard", "off"]
    for place, system, root, own in (("disk", local, str(disk), FULL_DISK), ("S3", remote, "s3://private", OUTAGE)):
        text = {age: [f"{root}/texts/{age}.jsonl", f"{root}/texts/both.jsonl"] for age in ("new", "old")}
        ids = {age: [f"{root}/{age}-ids"] for age in text}
        crawls = {age: [path.replace(".jsonl", ".warc.gz") for path in text[age]] for age in text}
        tokenize = ["--tokenizer", gpt2, "--append-eos"]
        for age in text:
            measure(command("tokenize", *text[age], *tokenize, *run, "--partition-size", "2MB", "--output", *ids[age]))
        for name, sources, flags in (
            ("tokenize", text, tokenize),
            ("train", text, ["--vocab-size", 5000]),
            ("shuffle", ids, ["--seed", 1]),
            ("split", ids, ["--fraction", "test=0.2"]),
            ("pack", ids, ["--length", 512]),
            ("export", ids, ["--to", "megatron"]),
            ("dedup", ids, ["--near", 0.7]),
            ("mix", {age: [f"a={ids[age][0]}", f"b={ids['old'][0]}"] for age in ids}, ["--share", "a=0.8"]),
            ("clean", crawls, ["--language", "en", "--filter", "gopher,c4", "--redact", "email", "--keep", "url"]),
        ):
            new, old = ([name, *sources[age], *flags, *run] for age in ("new", "old"))
            kinds = [KILL_WORKER, own, KILL_DRIVER, KILL_WORKER, SIGTERM, own, KILL_DRIVER]
            yield f"{name} on {place}", Case(new, old, system, f"{root}/{name}/drilled", kinds)


def main(seed: int = 0, faults: int = 1000, chosen: Sequence[str] = ()) -> None:
    commands, places = ([name for name in names if name in chosen] or names for names in (COMMANDS, PLACES))
    (disk := fresh("drill-disk")).mkdir(parents=True)
    (server := fresh("drill-s3")).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", disk], check=True)
    with seaweedfs(server) as endpoint, faulty_proxy(endpoint) as proxy, Verdicts() as verdict:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        drill = Drill(random.Random(seed), proxy, disk)
        reported = 0
        share = -(-faults // (len(places) * len(commands) * len(MODES)))
        for name, case in cases_of(disk, endpoint):
            if case.words[0] not in commands or name.split()[-1] not in places:
                continue
            measure(case.command())
            receipts, case.new, clean = case.receipts(), case.visible(), case.take()
            for mode in MODES:
                kinds = [case.kinds[number % len(case.kinds)] for number in range(share)]
                drill.rng.shuffle(kinds)
                if case.aims_at_swap and KILL_DRIVER in kinds:  # the last fault, which waits for the swap
                    kinds.insert(0, kinds.pop(kinds.index(KILL_DRIVER)))
                stride = max(receipts // len(kinds), 1)
                while left := len(kinds):
                    case.begin(mode)
                    drill.finish_despite(case, kinds, stride)
                    found = case.take()
                    wrong = sorted(path for path in clean | found if clean.get(path) != found.get(path))
                    claim = f"{name}, {mode}: {len(clean)} files equal the clean run's after {left - len(kinds)} faults"
                    verdict(f"{claim} {wrong[:5] or ''}", not wrong)
                    print(*drill.problems[reported:], sep="\n", end="", flush=True)
                    reported = len(drill.problems)
        verdict(f"{drill.faults.total()} faults: {dict(drill.faults)}", drill.faults.total() >= faults)
        verdict(
            "no hang, traceback, stray process or broken output, and no run stopped but by a signal or a full disk",
            not drill.problems,
        )
        if "S3" in places:  # on a disk, the swap is too short to aim at
            verdict(f"{drill.stops_in_a_swap} runs were stopped in the final swap", drill.stops_in_a_swap > 0)
        verdict(f"the slowest stop took {drill.slowest_stop:.1f} s", drill.slowest_stop < STOP_SECONDS)


if __name__ == "__main__":
    if not os.environ.get("DRILL_HAS_MOUNTS"):  # the disk goes with this process, and no other sees it
        corpus("prose")  # apt cannot run in the namespace
        inner = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", inner, os.environ | {"DRILL_HAS_MOUNTS": "1"})
    main(*map(int, sys.argv[1:3]), chosen=sys.argv[3:])
