"""A stand-in for the Hub on loopback: the routes that `huggingface_hub`'s file system calls, for one dataset."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME, TOKEN = "owner/corpus", "hf_dummy-token"


class _Hub(BaseHTTPRequestHandler):
    def answer(self):
        url, commits = urlsplit(self.path), self.server.commits
        head = hashlib.sha1(repr(self.server.files).encode()).hexdigest()
        commits[head] = dict(self.server.files)
        path, body = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if pinned := re.search("[0-9a-f]{40}", path):
            path = path.replace(pinned[0], "main")
        self.commit = pinned[0] if pinned else head
        self.files = files = commits[self.commit]
        if found := re.fullmatch(f"/datasets/{NAME}/resolve/main/(.+)", path):
            return self.send_file(files[found[1]]) if is_allowed else self.send(401, b"", {"X-Error-Code": "GatedRepo"})
        if re.fullmatch(f"/api/datasets/{NAME}(/revision/main)?", path):
            return self.send_json({"id": NAME, "sha": self.commit})
        if path == f"/api/datasets/{NAME}/paths-info/main":
            asked = parse_qs(body.decode())["paths"]
            return self.send_json([entry for entry in self.entries() if entry["path"] in asked])
        if found := re.fullmatch(f"/api/datasets/{NAME}/tree/main/?(.*)", path):
            prefix, is_deep = f"{found[1]}/".lstrip("/"), "recursive=true" in url.query.lower()
            under = [entry for entry in self.entries() if entry["path"].startswith(prefix)]
            listed = [entry for entry in under if is_deep or "/" not in entry["path"][len(prefix) :]]
            return self.send_json(listed) if listed else self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_GET = do_POST = answer

    def entries(self):
        files = self.files
        for folder in {name.rpartition("/")[0] for name in files} - {""}:
            yield {"type": "directory", "path": folder, "oid": "0" * 40, "size": 0}
        for name, content in files.items():
            yield {"type": "file", "path": name, "oid": hashlib.sha1(content).hexdigest(), "size": len(content)}

    def send_file(self, content):
        if not (found := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, content)
        return self.send(206, content[int(found[1]) : int(found[2] or len(content)) + 1])

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers=()):
        self.send_response_only(status)
        for header in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def gated_dataset(files):
    """Yields the endpoint. Anyone may list the files, and reading them takes the token.

    A change to `files` is a new commit.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.files, server.commits = files, {}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
