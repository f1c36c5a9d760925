"""The Hub's datasets, for `running_hub`. Each push makes a commit, and moves `main` to it."""

import hashlib
import json
import re
from urllib.parse import unquote

_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class DatasetHub:
    def __init__(self, token):
        self.token, self.url = token, None
        self.commits, self.gated = {}, set()
        self.sent = []  # the paths of the files
        self.is_down = False

    def push(self, name, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(name, {}).update(dict.fromkeys([commit, "main"], (commit, files)))
        return commit

    def answer(self, method, path, authorization):
        if self.is_down:
            return 403, b"", {}
        found = _ROUTE.fullmatch(path)
        if not found or found[1] not in self.commits:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        name, route, revision, file = (unquote(one or "") for one in found.groups())
        if (revision or "main") not in self.commits[name]:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        commit, files = self.commits[name][revision or "main"]
        listing = {
            path: {"type": "file", "path": path, "size": len(content)}
            | {"oid": hashlib.sha1(content).hexdigest()}
            for path, content in files.items()
        }
        if route != "resolve":
            body = list(listing.values()) if route == "tree" else {"id": name, "sha": commit}
            return 200, json.dumps(body).encode(), {}
        if name in self.gated and authorization != f"Bearer {self.token}":
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        self.sent.extend([file] * (method == "GET"))
        return 200, files[file], {"ETag": listing[file]["oid"], "X-Repo-Commit": commit}
