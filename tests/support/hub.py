"""A model hub on loopback, with public, gated and private models, and outages."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from support.serving import COMMIT

_NAME = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)")


class Hub:
    def __init__(self, token):
        self.token, self.url = token, None
        self.models, self.access = {}, {}
        self.sent = []  # the names of the files
        self.failing = {}  # a part of a path, and the status that it gets

    def add(self, name, folder, access="public"):
        self.models[name] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.access[name] = access

    def answer(self, method, path, authorization):
        for part, status in self.failing.items():
            if part in path:
                return status, b"", {"Retry-After": "0"}
        model = found[1] if (found := _NAME.match(path)) else None
        is_trusted = authorization == f"Bearer {self.token}"
        if model not in self.models or (self.access[model] == "private" and not is_trusted):
            return 404 if is_trusted else 401, b"", {"X-Error-Code": "RepoNotFound"}
        files, name = self.models[model], path.rpartition("/")[2]

        def described(name):
            size, digest = len(files[name]), hashlib.sha1(files[name]).hexdigest()
            return {"type": "file", "path": name, "rfilename": name, "size": size, "oid": digest}

        listing = list(map(described, files))
        if "/tree/" in path:
            return 200, json.dumps(listing).encode(), {}
        if path.startswith("/api/"):
            return 200, json.dumps({"id": model, "sha": COMMIT, "siblings": listing}).encode(), {}
        if self.access[model] == "gated" and not is_trusted:
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        self.sent.extend([name] * (method == "GET"))
        return 200, files[name], {"ETag": described(name)["oid"]}


@contextmanager
def running_hub(token, kind=Hub):
    hub = kind(token)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            status, body, headers = hub.answer(self.command, path, self.headers["Authorization"])
            self.send_response(status)
            usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
            for key, value in (usual | headers).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()


@contextmanager
def gated_hub(model, token):
    """With `acme/gated`. Gives its URL, and the list of the files that it has sent."""
    with running_hub(token) as hub:
        hub.add("acme/gated", model, "gated")
        yield hub.url, hub.sent


def point_at(patch, url, token, cache):
    """The library has read its environment already."""
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(constants, "HF_HUB_CACHE", str(cache))
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    patch.setenv("HF_TOKEN", token)


def pointed_at(url, token, cache, work, scratch):
    """For the sandbox's process."""
    point_at(pytest.MonkeyPatch(), url, token, cache)
    return work(scratch)
