"""From S3 to S3, against SeaweedFS on loopback."""

import gzip
import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import xlsxwriter
from crawls import article, extracted, records
from kills import Killed, killed_at
from servers import faulty_proxy, free_ports
from support import PROSE, WORDS, cli, read, shard_bytes

import tokenmill
from tokenmill import InputError, TokenmillError
from tokenmill.flows.output.lease import Lease
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.history import GUARD
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.source import open_source

pytestmark = pytest.mark.services

KEY, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
TEXTS = [f"{WORDS[n % 100]} {WORDS[n // 100]}" for n in range(2000)]


@pytest.fixture
def proxy(endpoint):
    with faulty_proxy(endpoint) as proxy:
        yield proxy


@pytest.fixture
def s3(endpoint):
    """Another client of the same server."""
    return s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)


@pytest.fixture
def root(tmp_path):
    return f"s3://private/{tmp_path.name}"


def stored(s3, folder):
    return {path.rpartition("/")[2]: s3.cat_file(path) for path in s3.ls(folder) if s3.isfile(path)}


def lines(texts):
    return "".join(f"{text}\n" for text in texts).encode()


def test_the_command_runs_from_s3_to_s3_on_its_own_cluster(s3, endpoint, root, words_json, lines_file, out):
    s3.put_file(str(lines_file), f"{root}/in/lines.txt")
    flags, env = ["--tokenizer", words_json, "--partition-size", 2000], os.environ | {"AWS_ENDPOINT_URL": endpoint}
    cli("tokenize", f"{root}/in", "--output", f"{root}/out", *flags, env=env, check=True)
    cli("tokenize", lines_file, "--output", out, *flags, check=True)
    assert stored(s3, f"{root}/out") == shard_bytes(out)
    assert "is sound: 4 shards, 1,000 rows" in cli("verify", f"{root}/out", env=env, check=True).stdout
    assert "'w0 w0'" in cli("inspect", f"{root}/out", env=env, check=True).stdout


def test_a_rerun_sees_what_another_client_added_and_replaced(s3, endpoint, root, run):
    def rerun(output):
        return run(
            f"{root}/in",
            output=f"{root}/{output}",
            storage_option={"endpoint_url": endpoint, "secret": SECRET, "key": KEY},
        )

    s3.pipe({f"{root}/in/{name}.txt": lines([word]) for name, word in zip("bcd", WORDS, strict=False)})
    assert len(rerun("out")) == 3
    s3.pipe({f"{root}/in/a.txt": lines(["w8"]), f"{root}/in/c.txt": lines(["w9"])})
    data = rerun("out")
    assert (data.summary["partitions"], data.summary["partitions_reused"]) == (4, 2)
    rerun("fresh")
    assert stored(s3, f"{root}/out") == stored(s3, f"{root}/fresh")
    assert not s3.find(f"{root}/out/.tokenmill/tmp")


def everything_in(s3, folder):
    """The bytes of every file, and the cells and metadata of each shard, which zstd would hide from a search."""
    files = [s3.cat_file(path) for path in s3.find(folder)]
    tables = [pq.read_table(pa.BufferReader(data)) for data in files if data.startswith(b"PAR1")]
    return b"".join([*files, *(repr((table.to_pylist(), table.schema.metadata)).encode() for table in tables)])


def test_no_secret_is_stored_and_the_search_would_find_one(s3, endpoint, root, run):
    options = {"storage_option": {"endpoint_url": endpoint, "secret": SECRET, "key": KEY}, "keep_versions": 1}
    s3.pipe_file(f"{root}/in.jsonl", lines(json.dumps({"text": text, "y": "a"}) for text in TEXTS))
    for length in (1, 2):
        settings = {"keep": "_source", "label": "y", "max_length": length, "overwrite": True}
        run(f"{root}/in.jsonl", output=f"{root}/out", **settings, **options)
    found = everything_in(s3, f"{root}/out")
    assert (SECRET.encode() in found, f"{root}/in.jsonl:byte 0".encode() in found) == (False, True)


def test_a_name_with_brackets_leaves_the_dataset_that_it_would_match(s3, endpoint, root, run, lines_file):
    options = {"storage_option": {"endpoint_url": endpoint}}
    run(lines_file, output=f"{root}/ob1", **options)
    before = s3.cat(s3.find(f"{root}/ob1"))
    for _ in range(2):
        data = run(lines_file, output=f"{root}/ob[1]", overwrite=True, **options)
    assert (len(data[:]["input_ids"]), s3.cat(s3.find(f"{root}/ob1"))) == (1000, before)


def test_a_replacement_leaves_the_old_version_whole_and_then_to_its_loader(s3, endpoint, root, run, client):
    options, out = {"storage_option": {"endpoint_url": endpoint}}, f"{root}/out"
    s3.pipe({f"{root}/in/{name}.txt": lines([word]) for name, word in zip("bcd", WORDS, strict=False)})
    loader = tokenmill.load(run(f"{root}/in", output=out, keep_versions=1, **options), batch_size=None)
    before = stored(s3, out)
    s3.pipe({f"{root}/in/a.txt": b"\xff", f"{root}/in/c.txt": lines(["w9"])})
    with pytest.raises(InputError, match="a.txt, line 1"):
        run(f"{root}/in", output=out, overwrite=True, **options)
    assert (stored(s3, out), len(tokenmill.open(out, **options))) == (before, 3)

    s3.pipe_file(f"{root}/in/a.txt", lines(["w8"]))
    with pytest.raises(Killed), killed_at(client, lambda method, url: url.endswith(GUARD)):
        run(f"{root}/in", output=out, **options)
    assert tokenmill.open(out, **options)["input_ids"] == [[12], [4], [13], [6]]
    assert run(f"{root}/in", output=out, **options).summary["partitions_reused"] == 4
    run(f"{root}/in", output=f"{root}/fresh", **options)
    assert stored(s3, out) == stored(s3, f"{root}/fresh")
    assert [row["input_ids"].tolist() for row in loader] == [[4], [5], [6]]


def test_a_shard_that_is_moved_while_it_is_open_is_found_again(s3, proxy, root, run, lines_file):
    data = run(lines_file, output=root, storage_option={"endpoint_url": proxy.url})
    loader, [shard] = tokenmill.load(data, batch_size=None), data.files

    def move(method, path):
        if method == "GET" and path.endswith(".parquet") and s3.exists(shard):
            s3.mv(shard, shard.replace("/part-", "/.tokenmill/versions/1/part-"))

    proxy.fault = move
    assert (len(list(loader)), s3.exists(shard)) == (1000, False)


def test_a_run_that_stopped_resumes(s3, endpoint, root, run):
    settings = {"output": f"{root}/out", "storage_option": f"endpoint_url={endpoint}"}
    s3.pipe({f"{root}/in/{n:02}.txt": lines(TEXTS) for n in range(12)} | {f"{root}/in/z.txt": b"\xff"})
    with pytest.raises(InputError, match=r"s3://private/.*/z.txt, line 1"):
        run(f"{root}/in/*.txt", **settings)
    with pytest.raises(InputError, match="not complete"):
        tokenmill.open(f"{root}/out", storage_option={"endpoint_url": endpoint})
    s3.pipe_file(f"{root}/in/z.txt", b"w1")
    data = run(f"{root}/in/*.txt", **settings)
    assert (len(data), data.summary["partitions_reused"] > 5) == (24_001, True)


@pytest.mark.parametrize("suffix", ["txt", "txt.gz", "jsonl", "json", "csv", "parquet", "arrow"])
def test_each_format_is_read_in_ranges(s3, endpoint, root, suffix):
    table = pa.table({"text": TEXTS})
    with s3.open(url := f"{root}/in.{suffix}", "wb") as file:
        if suffix == "parquet":
            pq.write_table(table, file, row_group_size=100)
        elif suffix == "arrow":
            with pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table, 100)
        else:
            file.write(
                {
                    "txt": lines(TEXTS),
                    "txt.gz": gzip.compress(lines(TEXTS)),
                    "jsonl": lines(map(json.dumps, table.to_pylist())),
                    "json": json.dumps(table.to_pylist(), indent=1).encode(),
                    "csv": lines(["text", *TEXTS]),
                }[suffix]
            )
    found = read(url, partition_size=3000, storage_option={"endpoint_url": endpoint})
    assert found.texts == TEXTS
    assert (len(found.partitions) > 1) == (suffix != "txt.gz")


def test_anonymous_input_and_data_in_memory_go_to_a_private_output(s3, endpoint, root, run):
    s3.pipe_file("public/in.txt", lines(TEXTS))
    options = {"storage_option": ["anon=true", f"endpoint_url={endpoint}"], "output": f"{root}/out"}
    with pytest.raises(InputError, match=r"s3://private/.*Check the credentials"):
        run("s3://public/in.txt", **options)
    options["output_storage_option"] = f"endpoint_url={endpoint}"
    assert len(run("s3://public/in.txt", **options)) == 2000
    assert len(run({"text": TEXTS[:7]}, overwrite=True, **options)) == 7


def test_what_cannot_be_read_is_refused(s3, endpoint, root):
    s3.pipe_file(f"{root}/docs.sqlite", b"SQLite format 3\0")
    options = {"endpoint_url": endpoint}
    with pytest.raises(InputError, match="SQLite reads only local files"):
        read(f"{root}/docs.sqlite", storage_option=options)
    with pytest.raises(InputError, match="nothing to read"):
        read(f"{root}/missing", storage_option=options)
    with pytest.raises(InputError, match="Check the credentials") as refusal:
        read(root, storage_option=options | {"key": KEY, "secret": "not-the-secret"})
    assert "not-the-secret" not in str(refusal.value)


def test_a_job_and_both_loaders_give_on_s3_what_they_give_on_a_disk(s3, endpoint, root, client, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for number, text in enumerate(PROSE[:8]):
        (tmp_path / f"in/{number}.txt").write_text(text)
        s3.pipe_file(f"{root}/in/{number}.txt", text.encode())
    (job := tmp_path / "job.yaml").write_text(
        """steps:
  - train: {input: "${AT}/in", vocab-size: 500, output: "${AT}/tok"}
  - tokenize: {input: "${AT}/in", append-eos: true, output: "${AT}/ids"}
  - split: {fraction: {test: 0.2}, output: "${AT}/splits"}
  - pack: {length: 32, output: "${AT}/packed"}
  - shuffle: {output: "${AT}/shuffled"}
  - export: {to: megatron, output: "${AT}/export"}
"""
    )
    options, batches = {"storage_option": {"endpoint_url": endpoint}}, []
    for place in (tmp_path, root):
        monkeypatch.setenv("AT", str(place))
        tokenmill.run(job, client=client, quiet=True, **options)
        loaded = tokenmill.load(f"{place}/shuffled", shuffle=True, **options)
        streamed = tokenmill.stream(f"{place}/in", tokenizer=f"{place}/tok", shuffle=True, **options)
        batches.append([batch["input_ids"].tolist() for loader in (loaded, streamed) for batch in loader])
    assert batches[0] == batches[1]
    for name in ("tok", "splits/test", "shuffled"):
        assert stored(s3, f"{root}/{name}") == shard_bytes(tmp_path / name)
    assert s3.cat_file(f"{root}/export/data-path.txt").startswith(f"{root}/export/part-".encode())


def failing(faults, method, part):
    """These faults, in turn, for the requests of one kind."""
    return lambda asked, path: faults.pop(0) if faults and asked == method and part in path else None


@pytest.mark.parametrize(
    ("faults", "method", "part"),
    [
        (["cut"], "GET", "/in/z.txt"),
        ([503, 503], "GET", "/in/z.txt"),
        ([503, "drop"], "PUT", "/part-"),
        ([500], "PUT", "manifest.json"),
    ],
)
def test_a_cut_body_and_a_passing_error_are_retried(s3, proxy, root, run, monkeypatch, faults, method, part):
    monkeypatch.setattr("tokenmill.tasks.sources.plan.CHECKED_FILES", 1)  # so that a worker meets the fault
    s3.pipe({f"{root}/in/{name}.txt": lines(TEXTS) for name in "az"})
    proxy.fault = failing(left := list(faults), method, part)
    data = run(f"{root}/in", output=f"{root}/out", storage_option={"endpoint_url": proxy.url})
    assert (len(data), left) == (4000, [])
    assert data.summary["retries"] == faults.count(503)  # s3fs and aiohttp repeat the others, or they come too late


def test_a_refusal_stops_the_run_at_once(s3, proxy, root, run, monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.sources.plan.CHECKED_FILES", 1)
    s3.pipe({f"{root}/in/{name}.txt": lines(TEXTS) for name in "az"})
    proxy.fault = failing(left := [403] * 9, "GET", "/in/z.txt")
    with pytest.raises(InputError, match=r"z.txt: AccessDenied. Check the credentials"):
        run(f"{root}/in", output=f"{root}/out", storage_option={"endpoint_url": proxy.url})
    assert len(left) == 8


def test_an_outage_is_waited_out_for_longer_than_botocore_would(s3, proxy, root, monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.io.s3.LONGEST_PAUSE_SECONDS", 0.01)
    s3.pipe_file(f"{root}/a", b"here")
    folder = Folder(root, {"endpoint_url": proxy.url, "config_kwargs": {"retries": {"max_attempts": 0}}})
    assert folder.read("a") == b"here"
    proxy.fault = failing(left := [503, "drop"] * 20, "GET", "/a")
    assert (folder.read("a"), left) == (b"here", [])


@pytest.mark.parametrize("fault", [503, "drop"])
def test_an_outage_is_waited_out_from_the_first_request(s3, proxy, root, monkeypatch, fault):
    monkeypatch.setattr("tokenmill.tasks.io.s3.LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("tokenmill.tasks.io.s3.FIRST_CONTACT_SECONDS", 0)
    s3.pipe_file(f"{root}/a", b"here")
    proxy.fault = failing(left := [fault] * 40, "GET", "/a")
    assert (Folder(root, {"endpoint_url": proxy.url}).read("a"), left) == (b"here", [])


@pytest.mark.parametrize("is_there", [True, False])
def test_an_outage_that_does_not_end_stops_the_run(proxy, root, monkeypatch, is_there):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "1")
    proxy.fault = lambda *_: 503
    folder = Folder(root, {"endpoint_url": proxy.url if is_there else f"http://127.0.0.1:{free_ports(1)[0]}"})
    with pytest.raises(TokenmillError, match=r"(status 503|Could not connect.*) \(tried for \d+ s\)") as failure:
        folder.list()
    assert not isinstance(failure.value, InputError)


def test_a_folder_is_listed_past_one_page(s3, endpoint, root):
    s3.pipe({f"{root}/{number}": b"x" for number in range(1100)} | {f"{root}/inner/file": b"x"})
    found = Folder(root, {"endpoint_url": endpoint}).list()
    assert (len(found), found["inner"].is_folder, found["7"].size) == (1101, True, 1)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_finished_run_waits_out_an_outage_to_remove_its_claim_and_a_stopped_one_does_not(
    s3, proxy, root, run, lines_file, monkeypatch, is_stopped
):
    monkeypatch.setattr("tokenmill.flows.output.lease.RELEASE_SECONDS", 0.01)
    is_over = threading.Event()

    def hold_up_the_removal(method, path):
        if method == "DELETE" and "/claim-" in path and not is_over.wait(60 if is_stopped else 3):
            is_over.set()
            return 503
        return None

    def stop(*_):
        raise KeyboardInterrupt

    proxy.fault = hold_up_the_removal
    if is_stopped:
        monkeypatch.setattr("tokenmill.flows.transaction._publish_outputs", stop)
    with pytest.raises(KeyboardInterrupt) if is_stopped else nullcontext():
        run(lines_file, output=root, storage_option={"endpoint_url": proxy.url})
    claims = [path for path in s3.find(root) if "/claim-" in path]
    is_over.set()
    assert len(claims) == is_stopped


def test_a_second_run_is_refused_on_s3(s3, endpoint, root, run, lines_file):
    options = {"endpoint_url": endpoint}
    with Lease(Folder(root, options), print), pytest.raises(InputError, match="being written by another run"):
        run(lines_file, output=root, storage_option=options)
    assert len(run(lines_file, output=root, storage_option=options)) == 1000


def test_an_object_that_is_replaced_during_the_run_stops_it(s3, proxy, root, run):
    s3.pipe_file(f"{root}/in.txt", lines(TEXTS))
    proxy.fault = lambda _, path: (
        s3.pipe_file(f"{root}/in.txt", lines(TEXTS[::-1])) and None if "/part-" in path else None
    )
    with pytest.raises(TokenmillError, match="in.txt changed during the run"):
        run(f"{root}/in.txt", output=f"{root}/out", storage_option={"endpoint_url": proxy.url})


def test_a_crawl_is_cleaned_from_s3_to_s3(s3, endpoint, root, client):
    s3.pipe(f"{root}/crawl/a.warc.gz", b"".join(records(texts := list(map(article, range(300))))))
    s3.pipe(f"{root}/bench.txt", texts[7].replace("\n", " ").encode())
    settings = {
        "storage_option": {"endpoint_url": endpoint},
        "partition_size": 400_000,
        "client": client,
        "quiet": True,
    }
    places = {name: f"{root}/{name}" for name in ("output", "dropped")}
    data = tokenmill.clean(f"{root}/crawl", decontaminate=f"{root}/bench.txt", **places, **settings)
    dropped = tokenmill.open(places["dropped"], storage_option=settings["storage_option"])
    assert (len(data), data.summary["partitions"] > 2, dropped["text"]) == (299, True, [extracted(texts[7])])
    assert dropped.trace(0)[0]["source"].startswith(f"{root}/crawl/a.warc.gz:byte ")


def test_a_workbook_and_a_conll_file_are_read_from_s3(s3, endpoint, root, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["text", *TEXTS])
    workbook = (tmp_path / "a.xlsx").read_bytes()
    conll = "".join(f"{first} O\n{second} O\n\n" for first, second in map(str.split, TEXTS)).encode()
    for name, content in {"a.xlsx": workbook, "b.xlsx.gz": gzip.compress(workbook), "c.conll": conll}.items():
        s3.pipe_file(f"{root}/{name}", content)
    assert read(root, storage_option={"endpoint_url": endpoint}, partition_size=10_000).texts == TEXTS * 3


@pytest.fixture
def requests(proxy):
    """Each request that passes the proxy, as its method and its path."""
    made = []
    proxy.fault = lambda *request: made.append(request)
    return made


def test_a_small_file_takes_one_request_and_a_large_one_still_appears_whole(proxy, requests, root):
    folder = Folder(root, {"endpoint_url": proxy.url})
    folder.write_lines("small", [b"a", b"b"])
    assert (list(folder.lines("small")), folder.read("small"), folder.has("none")) == ([b"a", b"b"], b"a\nb\n", False)
    assert [method for method, _ in requests] == ["PUT", "GET", "GET", "HEAD"]
    folder.write_lines("empty", [])
    assert list(folder.lines("empty")) == []

    large = [bytes([65 + number]) * 2**20 for number in range(20)]
    folder.write_lines("large", large)
    assert list(folder.lines("large")) == large
    with pytest.raises(ZeroDivisionError):
        folder.write_lines("cut", (line if line[0] < 84 else 1 / 0 for line in large))
    assert folder.list().keys() - {".tokenmill"} == {"small", "empty", "large"}


def test_an_input_of_several_blocks_is_read_whole(s3, proxy, root):
    texts = [f"{number} {'w' * 2**16}" for number in range(450)]
    s3.pipe_file(f"{root}/in.txt", lines(texts))
    found = read(f"{root}/in.txt", partition_size=20_000_000, storage_option={"endpoint_url": proxy.url})
    assert (found.texts == texts, len(found.partitions)) == (True, 2)


def test_a_shuffles_task_asks_once_for_each_bucket_file(s3, proxy, requests, root, client, numbered, out):
    settings = {"partition_size": 2000, "client": client, "quiet": True}
    data = tokenmill.shuffle(numbered.data, output=root, storage_option={"endpoint_url": proxy.url}, **settings)
    asked = Counter(request for request in requests if request[1].endswith(".arrow"))
    assert {(method, count) for (method, _), count in asked.items()} == {
        ("PUT", 1),
        ("GET", data.summary["partitions"]),
        ("DELETE", 1),
    }
    tokenmill.shuffle(numbered.data, output=out, **settings)
    assert (stored(s3, root), data.summary["partitions"] > 1) == (shard_bytes(out), True)


def test_throttled_requests_are_retried_and_change_no_byte(s3, proxy, root, client, tmp_path, monkeypatch, words_json):
    s3.pipe({f"{root}/in/{number}.txt": lines(TEXTS[number * 50 :][:100]) for number in range(4)})
    monkeypatch.setenv("DATA", f"{root}/in")
    monkeypatch.setenv("TOKENIZER", str(words_json))
    rng, refused, options = random.Random(0), [], {"storage_option": {"endpoint_url": proxy.url}}
    for out in (str(tmp_path), root):
        monkeypatch.setenv("OUT", out)
        tokenmill.run(Path(__file__).parents[2] / "examples/nightly.yaml", client=client, quiet=True, **options)
        proxy.fault = lambda *_: (refused.append(1) or 503) if rng.random() < 0.05 else None
    assert (stored(s3, f"{root}/packed"), len(refused) > 5) == (shard_bytes(tmp_path / "packed"), True)


def test_a_rerun_does_not_read_the_shards_that_the_last_one_renamed(s3, proxy, requests, root, run):
    settings = {"output": f"{root}/out", "storage_option": {"endpoint_url": proxy.url}}
    for name in "ba":
        s3.pipe_file(f"{root}/in/{name}.txt", lines([f"w{ord(name) - 96}"]))
        run(f"{root}/in", **settings)
        time.sleep(1.1)  # S3's times are whole seconds
    renamed = run(f"{root}/in", **settings).files[1].rpartition("/")[2]
    assert [method for method, path in requests if path.endswith(renamed) and method == "GET"] == []


def test_a_record_with_no_end_is_followed_once_and_not_from_each_place(s3, proxy, requests, root, monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.sources.formats.frames.LONGEST_RECORD_BYTES", 2**20)
    s3.pipe_file(f"{root}/in.txt", b"w" * 2**22)
    settings = Settings.parse({"storage_option": {"endpoint_url": proxy.url}})
    source = open_source(f"{root}/in.txt", settings, None, print)
    assert len(list(source.partitions(2**18, None))) == 1
    assert sum(method == "GET" for method, _ in requests) < 16 + 16 + 10  # the places, the record, and its head
