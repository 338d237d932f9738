import os

# Before anything can load botocore, here or in a worker: it must never look for real credentials.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret")
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(TOKENIZERS_PARALLELISM="false", HF_DATASETS_OFFLINE="1")

import random
from types import SimpleNamespace

import pytest
from support import WORDS, numbered_text, read_rows, word_tokenizer, write_jsonl

import tokenmill
from tokenmill.tasks.dataset.check import find_problems


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """A real cluster of worker processes, which most tests share."""
    import dask
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    spill = str(tmp_path_factory.mktemp("spill"))
    with (
        # A cluster gives up a worker that is absent 15 s after a death, as one is that a test kills again and again.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", local_directory=spill, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    from servers import seaweedfs

    with seaweedfs(tmp_path_factory.mktemp("weed")) as url:
        yield url


@pytest.fixture(scope="session", autouse=True)
def tokenizers_load_in_this_process():
    """A child process costs each call a second. The tests of the command, which runs by itself, still have one."""

    def in_this_process(purpose, folder, function, say):
        listeners.append(say)
        return function()

    listeners = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.flows.planning.tokenizer.run_in_child", in_this_process)
        patch.setattr("tokenmill.flows.planning.tokenizer.without_torch", lambda function: function())
        patch.setattr("tokenmill.flows.planning.tokenizer.send_to_parent", lambda news: listeners[-1](news))
        yield


@pytest.fixture(scope="session", autouse=True)
def small_inputs_wait_for_the_kernels():
    """On a new machine, most tests would otherwise run on the reference engine, and compare it with itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.flows.commands.tokenize.find_room_for_reference", lambda *_: 0)
        yield


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(client, out):
    """`tokenmill.tokenize` on the shared cluster."""

    def run(source, **settings):
        defaults = {"tokenizer": word_tokenizer(), "output": out, "client": client, "quiet": True}
        return tokenmill.tokenize(source, **defaults | settings)

    return run


@pytest.fixture
def derive(client, tmp_path):
    """A function that reads datasets, on the shared cluster. It verifies what that writes."""

    def derive(command, source, output=None, **settings):
        settings = {"client": client, "quiet": True, "output": tmp_path / (output or command)} | settings
        result = getattr(tokenmill, command)(source, **settings)
        for data in result.values() if command == "split" else [result] if command != "export" else []:
            assert not list(find_problems(data._folder, data._manifest))
        return result

    return derive


@pytest.fixture
def rows(run):
    return lambda source, **settings: read_rows(run(source, **settings))


@pytest.fixture
def words_json(tmp_path):
    path = tmp_path / "words.json"
    word_tokenizer().save(str(path))
    return path


@pytest.fixture
def lines_file(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("".join(f"{WORDS[n % 50]} {WORDS[n // 50]}\n" for n in range(1000)))
    return path


@pytest.fixture(scope="session")
def numbered(client, tmp_path_factory):
    """103 rows in shards of 50, 50 and 3, and the files that they came from. Row n has the kept `id` n."""
    folder = tmp_path_factory.mktemp("numbered")
    (folder / "in").mkdir()
    for name, numbers in (("a", range(50)), ("b", range(50, 100)), ("c", range(100, 103))):
        write_jsonl(
            folder / f"in/{name}.jsonl", [{"id": n, "text": numbered_text(n), "name": f"n{n}"} for n in numbers]
        )
    settings = {
        "tokenizer": word_tokenizer(),
        "keep": ["id", "name"],
        "append_eos": True,
        "client": client,
        "quiet": True,
    }
    tokenmill.tokenize(folder / "in", output=folder / "data", **settings)
    return SimpleNamespace(data=folder / "data", text=folder / "in")


@pytest.fixture(scope="session")
def sources(client, tmp_path_factory):
    """Datasets to mix, of about 12 shards each. `short` has 6,000 rows of about 20 tokens, and `long` 120 of 2,000."""
    folder, rng, datasets = tmp_path_factory.mktemp("sources"), random.Random(0), {}
    for name, rows, longest, size in (("short", 6000, 39, "50KB"), ("long", 120, 3999, "80KB")):
        records = [{"id": n, "text": " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))} for n in range(rows)]
        settings = {"keep": "id", "append_eos": True, "partition_size": size, "client": client, "quiet": True}
        source = write_jsonl(folder / f"{name}.jsonl", records)
        datasets[name] = tokenmill.tokenize(source, tokenizer=word_tokenizer(), output=folder / name, **settings)
    return datasets
