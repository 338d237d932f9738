"""What we rely on in the stores that inputs come from."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import s3fs
from huggingface_hub import HfApi, RepoFile
from support import read

import tokenmill
from tokenmill.tasks.common.errors import StorageError
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.files import filesystem
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.spec import build_record_spec
from tokenmill.tasks.sources.find import find_files
from tokenmill.tasks.sources.fingerprints import check_unchanged
from tokenmill.tasks.sources.formats import sqlite


def test_a_busy_database_is_a_fault_that_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0)
    path = tmp_path / "in.db"
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("CREATE TABLE t (text); INSERT INTO t VALUES ('a'); BEGIN EXCLUSIVE")
        for source in (path, tokenmill.sql("SELECT * FROM t", lambda: sqlite3.connect(path, timeout=0))):
            with pytest.raises(StorageError, match="database is locked"):
                read(source)
    assert read(path).texts == ["a"]


@pytest.mark.parametrize("name", ["/a.txt", "/*.txt"])
def test_a_file_on_the_hub_keeps_its_stamp_until_its_blob_changes(monkeypatch, name):
    blob = {"path": "a.txt", "size": 5, "oid": "first"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.HfFileSystem._repo_and_revision_exist", lambda *_: (True, None))
    monkeypatch.setattr(HfApi, "list_repo_tree", lambda *_, **__: [RepoFile(**blob)])
    monkeypatch.setattr(HfApi, "repo_info", lambda *_, **__: SimpleNamespace(sha=blob["oid"]))
    request = build_record_spec(Settings.parse({}), keeps_empty=False).request

    def stamps():
        options = {"endpoint": "http://127.0.0.1:9", "token": False}
        files = find_files([f"hf://datasets/owner/name{name}"], request, options, None).files
        check_unchanged(files)
        return [file.stamp for file in files]

    assert stamps() == stamps() == ["first"]
    blob["oid"] = "second"
    assert stamps() == ["second"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_has_one_s3_client_whatever_fsspec_caches(monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)

    def client(number):
        return filesystem(f"s3://bucket/{number}", {"endpoint_url": "http://127.0.0.1:9", "anon": True})[0].s3

    with ThreadPoolExecutor(4) as pool:
        [shared] = set(pool.map(client, range(8)))
    if not (child := os.fork()):
        code = 1
        try:
            code = int(client(0) is shared)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def bucket(endpoint, tmp_path):
    return Folder(f"s3://private/{tmp_path.name}", {"endpoint_url": endpoint})


@pytest.mark.services
def test_an_s3_key_is_neither_a_chain_nor_a_pattern(bucket):
    for name in ("in/x::y.txt", "in/z.txt", "a::b/1.txt", "[set A]/2.txt", "A/3.txt"):
        bucket.write(name, name.encode())
    wanted = {
        "in": ["in/x::y.txt", "in/z.txt"],
        "in/x::y.txt": ["in/x::y.txt"],
        "a::b/*.txt": ["a::b/1.txt"],
        "[set A]/*.txt": ["[set A]/2.txt"],
        "[A-B]/*.txt": ["A/3.txt"],
    }
    assert {name: read(bucket.url_of(name), storage_option=bucket.options).texts for name in wanted} == wanted
    both = [bucket.url_of("A"), bucket.url_of("A").replace("s3:", "s3a:")]
    assert read(both, storage_option=bucket.options).texts == ["A/3.txt"]


@pytest.mark.services
def test_the_parts_of_an_upload_are_equal_but_for_the_last(bucket):
    sizes = []
    events = filesystem(bucket.url, bucket.options)[0].s3.meta.events
    events.register("provide-client-params.s3.UploadPart", lambda params, **_: sizes.append(len(params["Body"])), "id")
    try:
        with bucket.writing("large") as handle:
            for size in (9, 8, 1):
                handle.write(bytes(size * MiB))
    finally:
        events.unregister("provide-client-params.s3.UploadPart", unique_id="id")
    assert sizes == [8 * MiB, 8 * MiB, 2 * MiB]
