"""A Dask Bag of `code` with a function mapped over it: the driver sees no text, and a killed run resumes.

Then an adaptive cluster, which should grow with the backlog.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from harness import GPT2, Verdicts, corpus, fresh, measure, rows_of

CEILING = 2 * 10**9
# Every byte that the driver gets from the cluster passes through Dask's `from_frames`.
BAG = f"""
import json, sys
import dask.bag, distributed.comm.tcp as tcp, tokenmill

received, from_frames = 0, tcp.from_frames

async def counting(frames, *arguments, **keywords):
    global received
    received += sum(memoryview(frame).nbytes for frame in frames)
    return await from_frames(frames, *arguments, **keywords)

def clean(line):
    record = json.loads(line)
    return dict(id=record["id"], text=record["text"].replace("\\t", "    "))

tcp.from_frames = counting
bag = dask.bag.read_text(sys.argv[1], blocksize="16MB").map(clean)
data = tokenmill.tokenize(bag, tokenizer={GPT2!r}, keep="id", output=sys.argv[2], memory={CEILING})
print(json.dumps(data.summary | dict(received=received)))
"""
ADAPTIVE = f"""
import json, sys
from distributed import Client, LocalCluster
import tokenmill

if __name__ == "__main__":
    with LocalCluster(n_workers=1, threads_per_worker=1, memory_limit="1GB", host="127.0.0.1",
                      dashboard_address="127.0.0.1:0", worker_dashboard_address=None) as cluster:
        cluster.adapt(minimum=1, maximum=8)
        with Client(cluster) as client:
            tokenmill.tokenize(sys.argv[1], tokenizer={GPT2!r}, output=sys.argv[2], partition_size="8MB",
                               client=client, json=True)
"""


def shards_of(folder: Path) -> list[str]:
    """Their names hold their checksums."""
    return sorted(path.name for path in folder.glob("*.parquet"))


def main() -> None:
    from transformers import AutoTokenizer

    path, output = corpus("code"), fresh("out")
    with Verdicts() as verdict:
        run = measure([sys.executable, "-c", BAG, path, output], sample_seconds=0.2)
        claim = f"{run.summary['tokens']:,} tokens: {run}, under 2 GB, with {run.summary['workers_lost']} workers lost"
        verdict(claim, run.peak_bytes <= CEILING and not run.summary["workers_lost"])
        received = run.summary["received"]
        verdict(f"the driver received {received / 1e6:.2f} MB of {path.stat().st_size / 1e6:,.0f}", 0 < received < 2e6)
        with path.open() as lines:
            records = [(record["id"], record["text"][:2000]) for record in map(json.loads, lines)]
        ids = pq.read_table(output, columns=["id"])["id"].to_pylist()
        verdict(f"its {len(ids):,} rows are in the bag's order", ids == [key for key, _ in records])
        encode = AutoTokenizer.from_pretrained(GPT2).encode
        firsts = ((batch["id"][0].as_py(), batch["input_ids"][0].as_py()) for batch in rows_of(output))
        short = {key: text for key, text in records if len(text) < 2000}
        same = [row == encode(short[key].replace("\t", "    ")) for key, row in firsts if key in short]
        verdict(f"{len(same)} of them were compared with transformers, and are equal", bool(same) and all(same))

        clean, partitions = shards_of(output), run.summary["partitions"]
        output = fresh("out")
        with subprocess.Popen([sys.executable, "-c", BAG, path, output], stderr=subprocess.DEVNULL) as driver:
            while len(list(output.glob(".tokenmill/receipts/*"))) < partitions // 2 and driver.poll() is None:
                time.sleep(0.1)
            driver.kill()
        run = measure([sys.executable, "-c", BAG, path, output], sample_seconds=0.2)
        reused = run.summary["partitions_reused"]
        claim = f"after kill -9, a rerun reused {reused} of {partitions} partitions, and wrote the same shards: {run}"
        verdict(claim, partitions // 2 <= reused < partitions and shards_of(output) == clean)

        run = measure([sys.executable, "-c", ADAPTIVE, path, fresh("out")], sample_seconds=1)
        verdict(f"adapt(1, 8) reached {run.summary['workers']} workers", run.summary["workers"] == 8)


if __name__ == "__main__":
    main()
