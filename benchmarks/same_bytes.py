"""The shards of `prose`, for 1 and 2 workers, either engine, and after `kill -9` and a rerun."""

import hashlib
import subprocess
import time
from pathlib import Path

from harness import BERT, GPT2, Verdicts, corpus, fresh, measure, tokenize


def digests(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir() if path.is_file()}


def main() -> None:
    with Verdicts() as verdict:
        for name in (GPT2, BERT):
            output = fresh("out")
            command = tokenize(corpus("prose"), "--tokenizer", name, "--output", output, "--partition-size", "4MB")
            measure([*command, "--workers", 1, "--memory", "1GB"])
            first = digests(output)
            for flags in (["--workers", "2"], ["--engine", "reference"]):
                fresh("out")
                measure([*command, *flags])
                verdict(f"{name}, {' '.join(flags)}: the same {len(first)} shards", digests(output) == first)

            fresh("out")
            with subprocess.Popen([*command, "--quiet"]) as driver:
                while len(list(output.glob("*.parquet"))) < 5 and driver.poll() is None:
                    time.sleep(0.01)
                driver.kill()
            reused = measure(command).summary["partitions_reused"]
            same = digests(output) == first
            verdict(f"{name}, killed and rerun with {reused} partitions reused", same and 0 < reused < len(first))


if __name__ == "__main__":
    main()
