"""Azure's copies, and the errors of its client and of Google's. The errors are real, but no client is ever made."""

import threading
from contextlib import asynccontextmanager
from importlib import import_module
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.asyn import get_loop
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from support import read

from tokenmill.flows.output import lease
from tokenmill.tasks.common.errors import InputError, StorageError
from tokenmill.tasks.io.folder import Folder


class Store(MemoryFileSystem):
    """Its copies go as adlfs' do: the blob is there at once, and is empty until the last of `states` is reached."""

    protocol, cachable = "store", False
    states, fault = [], None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("store://"))

    @property
    def loop(self):
        return get_loop()

    @property
    def service_client(self):
        return self

    def split_path(self, path):
        return *path.lstrip("/").split("/", 1), None

    def cp_file(self, old, new):
        self.pipe_file(new, b"")
        self.sources[new] = old

    @asynccontextmanager
    async def get_blob_client(self, container, blob):
        async def get_blob_properties():
            status, progress = self.states.pop(0) if len(self.states) > 1 else self.states[0]
            if status == "success":
                self.pipe_file(path, self.cat_file(self.sources[path]))
            return SimpleNamespace(copy=SimpleNamespace(status=status, progress=progress, status_description="500"))

        path = f"/{container}/{blob}"
        yield SimpleNamespace(get_blob_properties=get_blob_properties)

    def ls(self, *arguments, **options):
        self.fault("list")
        return super().ls(*arguments, **options)

    def _open(self, path, mode="rb", **options):
        return _Reader(self, path) if mode == "rb" else super()._open(path, mode, **options)


class _Reader(AbstractBufferedFile):
    def read(self, length=-1):
        self.fs.fault("read" if self.loc else "peek")
        return super().read(length)

    def _fetch_range(self, start, end):
        return self.fs.store[self.path].getvalue()[start:end]


@pytest.fixture
def folder(monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)
    for name, value in {"store": {}, "pseudo_dirs": [""], "sources": {}, "fault": lambda *_: None}.items():
        monkeypatch.setattr(Store, name, value, raising=False)
    folder = Folder("store://container/out")
    folder.write("old", b"rows")
    return folder


@pytest.mark.parametrize("action", ["move", "copy", "move_all", "write_lines"])
@pytest.mark.parametrize("pending", [0, 3])
def test_a_copy_is_awaited_before_its_source_is_removed(folder, monkeypatch, action, pending):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0")  # progress is what keeps the wait going
    Store.states = [*(("pending", f"{done}/4") for done in range(pending)), ("success", "4/4")]
    arguments = {"move_all": [[("old", "new")]], "write_lines": ["new", [b"rows"]]}.get(action, ["old", "new"])
    getattr(folder, action)(*arguments)
    assert folder.read("new").strip() == b"rows"
    assert folder.has("old") == (action in ("copy", "write_lines"))


@pytest.mark.parametrize(
    ("status", "cause"), [("failed", "failed"), ("aborted", "aborted"), ("pending", "no progress")]
)
def test_a_copy_that_does_not_succeed_keeps_its_source_and_leaves_nothing(folder, monkeypatch, status, cause):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0")
    Store.states = [("pending", "1/4"), (status, "1/4")]
    with pytest.raises(StorageError, match=f"store://container/out/new: The copy .*{cause}"):
        folder.move("old", "new")
    assert (folder.read("old"), folder.has("new")) == (b"rows", False)


def from_gcs(status, message="Try later"):
    from gcsfs.retry import validate_response

    validate_response(status, f'{{"error": {{"code": {status}, "message": "{message}"}}}}', "bucket/key")


def from_google(module, name):
    raise getattr(import_module(module), name)("Try later")


def from_azure(name, status=None):
    from azure.core import exceptions

    response = status and SimpleNamespace(status_code=status, reason="", text=lambda: "")
    message = "No luck at https://account.blob.core.windows.net/c/b?sig=s3cret\nRequestId:1"
    raise getattr(exceptions, name)(message, **{"response": response} if status else {})


def from_upload(*arguments):
    try:
        from_azure(*arguments)
    except Exception as error:
        raise RuntimeError(f"Failed to upload block: {error}!") from error


RETRIED, REFUSED, MISSING = (StorageError, "rerun"), (InputError, "Check the credentials"), (InputError, "not found")
FAILURES = [
    (from_gcs, (503,), RETRIED),
    (from_gcs, (429,), RETRIED),
    (from_gcs, (502,), RETRIED),
    (from_gcs, (400, "invalid part"), RETRIED),
    (from_gcs, (401,), REFUSED),
    (from_gcs, (403,), REFUSED),
    (from_google, ("gcsfs.retry", "ChecksumError"), RETRIED),
    (from_google, ("google.auth.exceptions", "TransportError"), RETRIED),
    (from_google, ("google.auth.exceptions", "DefaultCredentialsError"), REFUSED),
    (from_google, ("google.api_core.exceptions", "ServiceUnavailable"), RETRIED),
    (from_azure, ("ServiceRequestError",), RETRIED),
    (from_azure, ("IncompleteReadError",), RETRIED),
    (from_azure, ("HttpResponseError", 503), RETRIED),
    (from_azure, ("HttpResponseError", 403), REFUSED),
    (from_azure, ("ClientAuthenticationError",), REFUSED),
    (from_azure, ("ResourceNotFoundError", 404), MISSING),
    (from_upload, ("ServiceResponseError",), RETRIED),
    (from_upload, ("HttpResponseError", 403), REFUSED),
]


@pytest.mark.services
@pytest.mark.parametrize(("fail", "arguments", "expected"), FAILURES)
def test_a_clients_error_names_the_place_and_is_never_taken_for_a_damaged_file(folder, fail, arguments, expected):
    with folder.writing("in.parquet") as handle:
        pq.write_table(pa.table({"text": [f"row {n}" for n in range(20_000)]}), handle)
    assert read(folder.url_of("in.parquet")).records == 20_000
    Store.fault = lambda _, request: request == "peek" or fail(*arguments)
    for action in (folder.list, lambda: read(folder.url_of("in.parquet"))):
        with pytest.raises(expected[0], match=f"^store://container/out.*{expected[1]}") as caught:
            action()
        assert "s3cret" not in str(caught.value)


@pytest.mark.services
@pytest.mark.parametrize(
    "fail", [lambda: from_gcs(503), lambda: from_azure("ServiceRequestError"), lambda: from_gcs(403), lambda: 1 / 0]
)
def test_a_claim_is_renewed_again_after_any_error(folder, monkeypatch, fail):
    def fault(_, request):
        requests.append(request)
        if len(requests) <= 2:
            fail()
        has_recovered.set()

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    requests, has_recovered = [], threading.Event()
    with lease.Lease(folder, print) as held:
        Store.fault = fault
        assert has_recovered.wait(60)
        held.check(look=True)
    assert not lease.is_leased(folder)
