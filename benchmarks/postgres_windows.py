"""Job 3 from 5 GB in PostgreSQL, on two workers under 1 GB. The server shares the machine, and is not counted."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from harness import DATA, GPT2, Verdicts, fresh, measure, tokenize
from sqlite_windows import CEILING, LENGTH, make_database, windows_match

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import Postgres, postgres

JOIN = """
def join(frame):
    frame = frame.dropna(subset=["title", "text"], how="all")
    return frame.assign(total_text=frame["title"].fillna("") + " " + frame["text"].fillna(""))
"""


def copy_table(path: Path, server: Postgres) -> int:
    server.execute("CREATE UNLOGGED TABLE documents (id bigint PRIMARY KEY, title text, text text COMPRESSION lz4)")
    with closing(sqlite3.connect(path)) as source, server.connect() as target:
        with target.cursor().copy("COPY documents FROM STDIN") as copy:
            for row in source.execute("SELECT * FROM documents"):
                copy.write_row(row)
        return target.execute("SELECT count(*) FROM documents").fetchone()[0]


def main() -> None:
    path, output = make_database(5 * 10**9), fresh("out")
    (DATA / "join.py").write_text(JOIN)
    flags = ["--map", f"{DATA}/join.py:join", "--batch-format", "pandas", "--text", "total_text", "--keep", "id"]
    flags += ["--tokenizer", GPT2, "--max-length", LENGTH, "--overflow", "window", "--emit", "length,labels"]
    with postgres() as server, Verdicts() as verdict:
        records = copy_table(path, server)
        words = [server.url, "--table", "documents", *flags, "--memory", CEILING, "--workers", 2, "--output", output]
        run = measure(tokenize(*words), sample_seconds=0.2)
        verdict(f"{run}, {run.summary['tokens']:,} tokens, under 1 GB", run.peak_bytes <= CEILING)
        verdict(
            f"all {records:,} records, on two workers", (run.summary["records"], run.summary["workers"]) == (records, 2)
        )
        verdict("the windows equal return_overflowing_tokens on the SQLite table", windows_match(path, output))
        again = measure(tokenize(*words), sample_seconds=1)
        verdict(f"a rerun: {again}", again.summary["partitions_reused"] == run.summary["partitions"])


if __name__ == "__main__":
    main()
