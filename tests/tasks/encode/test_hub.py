"""A Hub that fails, played by a server on loopback. Only a failure that a rerun cannot cure is bad input."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tokenmill import InputError, TokenmillError
from tokenmill.tasks.encode.load import save_named_tokenizer


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.status:  # else the connection just closes
            self.send_response(self.server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (429, TokenmillError, r"Hub is limiting requests \(HTTP 429\). Rerun later"),
        (503, TokenmillError, r"Hub is not available \(HTTP 503\). Rerun later"),
        (None, TokenmillError, "Hub cannot be reached"),
        (403, InputError, "could not be loaded"),
        (404, InputError, "could not be loaded"),
    ],
)
def test_an_outage_is_a_failed_run_and_a_wrong_name_is_bad_input(hub, tmp_path, status, kind, message):
    hub.status = status
    with pytest.raises(TokenmillError, match=message) as raised:
        save_named_tokenizer("owner/name", tmp_path, {})
    assert raised.type is kind
