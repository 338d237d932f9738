"""Kubernetes' API from inside a pod. It needs only the standard library."""

import json
import os
import ssl
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

GROUPS = {"daskjobs": "apis/kubernetes.dask.org/v1", "deployments": "apis/apps/v1", "pods": "api/v1"}


class Api:
    def __init__(self, account: Path) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        self._server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        self._account = account
        self._namespace = (account / "namespace").read_text()
        trust = ssl.create_default_context(cafile=account / "ca.crt")
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=trust))

    def call(self, method: str, kind: str, name: str = "", body: object = None) -> Any:
        """None if there is no such object."""
        token = (self._account / "token").read_text()  # anew each time, as it expires
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        url = f"{self._server}/{GROUPS[kind]}/namespaces/{self._namespace}/{kind}/{name}"
        request = Request(url, json.dumps(body).encode() if body else None, headers, method=method)
        try:
            with self._opener.open(request, timeout=30) as answer:
                return json.load(answer)
        except HTTPError as error:
            if error.code == 404 and name:
                return None
            raise OSError(f"Kubernetes answers {error.code}: {error.read().decode()}") from None
