"""The routes of a model hub that take uploads, on loopback. Every file comes inside its commit."""

import base64
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from support.loopback import served

WRITER, READER = "hf_writer", "hf_reader"  # both are ann's
_ROUTE = re.compile(r"/api/models/([^/]+/[^/]+)(.*)")


@dataclass
class Repo:
    is_private: bool = True
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return f"{self.commits:040}"

    def commit(self, body):
        for kind, value in (json.loads(line).values() for line in body.splitlines()):
            if kind == "header":
                assert value["parentCommit"] == self.sha
            elif kind == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            else:
                del self.files[value["path"]]
        self.commits += 1


class Hub:
    def __init__(self):
        self.repos, self.url, self.is_full = {}, None, False

    def answer(self, path, token, body):
        if token not in (WRITER, READER):
            return 401, {}
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": "ann"}
        if token == READER and (body or path.endswith("/write")):
            return 403, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.repos else 200
            self.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
            return status, {"url": f"{self.url}/{name}"}
        name, rest = _ROUTE.fullmatch(path).groups()
        if not (repo := self.repos.get(name)):
            return 404, {}
        if rest.startswith("/preupload"):
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {
                "files": [how | {"path": one["path"]} for one in json.loads(body)["files"]]
            }
        if rest.startswith("/commit"):
            if self.is_full:
                return 413, {"error": "There is no room."}
            repo.commit(body)
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}
        files = [{"rfilename": one} for one in repo.files]
        return 200, {"id": name, "sha": repo.sha, "private": repo.is_private, "siblings": files}


@contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, reply = hub.answer(self.path.partition("?")[0], token, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("X-Error-Code", "RepoNotFound" if status == 404 else "")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

    with served(Handler) as hub.url:
        yield hub
