"""URLs other than S3's take the same path."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import read

from tokenmill import InputError

LINES = [f"w{n % 100}" for n in range(100_000)]
BODY = "\n".join(LINES).encode()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if "whole" not in self.path else None
        body = BODY[int(wanted[1]) : int(wanted[2]) + 1] if wanted else BODY
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_file_is_read_in_ranges(site):
    found = read(f"{site}/in.txt", partition_size="100KB")
    assert (found.texts, len(found.partitions)) == (LINES, 4)


def test_the_secrets_in_a_url_are_not_stored(site, run, out):
    url = site.replace("//", "//user:hunter2@") + "/in.txt?token=hunter2"
    assert len(run(url, keep="_source", limit=5)) == 5
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_urls_that_differ_only_in_their_query_are_not_taken_for_one(site):
    with pytest.raises(InputError, match="Several inputs are"):
        read([f"{site}/in.txt?part=1", f"{site}/in.txt?part=2"])


def test_a_server_that_sends_only_whole_files_is_named(site):
    with pytest.raises(InputError, match="cannot send part of a file"):
        read(f"{site}/whole.txt", partition_size="100KB")
