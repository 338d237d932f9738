"""A whole job under a memory cap, on input three times the cap.

The cap is a watcher that kills every process of the job once they hold more than it together, as a container's limit
would. A cgroup needs rights that a test cannot count on, and an rlimit holds for only one process.
"""

import json
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from processes import held_by
from support import GPT2, backend, command

pytestmark = pytest.mark.slow

CAP_BYTES = 800 * 10**6
DOCUMENT = " information" * 85_000  # 1 MB, in long words, which are quick to encode
DOCUMENTS, KEPT_TOKENS = 2400, 4096


class KilledAtTheCap(Exception):
    pass


def run_capped(words, folder):
    """The summary of a command that has stayed under the cap."""
    with (folder / "summary.json").open("w") as summary, psutil.Popen(command(*words, "--json"), stdout=summary) as job:
        while job.poll() is None:
            processes = [job, *job.children(recursive=True)]
            if (held := held_by(processes)) > CAP_BYTES:
                for process in processes:
                    with suppress(psutil.Error):
                        process.kill()
                raise KilledAtTheCap(f"{held:,} bytes")
            with suppress(psutil.TimeoutExpired):
                job.wait(0.1)
    assert job.returncode == 0
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture
def job_file(tmp_path):
    """The input is one compressed file, and so one partition that a single task must stream."""
    two_lines = "".join(json.dumps({"text": DOCUMENT, "score": score}) + "\n" for score in (0, 1))
    frame = pa.compress(two_lines.encode(), "zstd", asbytes=True)
    (tmp_path / "in.jsonl.zst").write_bytes(frame * (DOCUMENTS // 2))
    backend(GPT2).save(str(tmp_path / "tokenizer.json"))

    def write(**more):
        tokenize = {"input": f"{tmp_path}/in.jsonl.zst", "tokenizer": f"{tmp_path}/tokenizer.json"}
        tokenize |= {"where": "score > 0", "append_eos": True, "max_length": KEPT_TOKENS}
        tokenize |= {"output": f"{tmp_path}/ids", **more}
        steps = [{"tokenize": tokenize}, {"pack": {"length": 1024, "output": f"{tmp_path}/packed"}}]
        (tmp_path / "job.yaml").write_text(json.dumps({"steps": steps}))
        return tmp_path / "job.yaml"

    return write


def test_a_job_stays_under_a_cap_of_a_third_of_its_input(job_file, tmp_path):
    summary = run_capped(["run", job_file(), "--memory", CAP_BYTES, "--dashboard", "127.0.0.1:0"], tmp_path)
    tokenized, packed = summary["steps"]
    assert tokenized["records"] * len(DOCUMENT) > 3 * CAP_BYTES
    assert (tokenized["workers_lost"], packed["workers_lost"], packed["tokens"]) == (0, 0, DOCUMENTS // 2 * KEPT_TOKENS)
    first_row = pq.ParquetFile(min(tmp_path.glob("packed/*.parquet"))).read_row_group(0)["input_ids"][0]
    assert first_row.as_py() == backend(GPT2).encode(DOCUMENT[:20_000]).ids[:1024]


def test_the_cap_kills_a_job_that_keeps_its_batches(job_file, tmp_path):
    (tmp_path / "leak.py").write_text("kept = []\n\ndef keep(batch):\n    kept.append(batch)\n    return batch\n")
    words = ["run", job_file(map=f"{tmp_path}/leak.py:keep"), "--memory", "4GB", "--dashboard", "off"]
    with pytest.raises(KilledAtTheCap):
        run_capped(words, tmp_path)
