"""A model hub on loopback, with one gated model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.serving import COMMIT


@contextmanager
def gated_hub(model, token):
    """Gives its URL, and the list of the files that it has sent."""
    files, sent = {path.name: path.read_bytes() for path in model.iterdir()}, []

    def described(name):
        size, digest = len(files[name]), hashlib.sha1(files[name]).hexdigest()
        return {"type": "file", "path": name, "rfilename": name, "size": size, "oid": digest}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name, listing = path.rpartition("/")[2], list(map(described, files))
            if "/tree/" in path:
                self.answer(200, json.dumps(listing).encode())
            elif path.startswith("/api/"):
                self.answer(
                    200, json.dumps({"id": "x", "sha": COMMIT, "siblings": listing}).encode()
                )
            elif self.headers["Authorization"] != f"Bearer {token}":
                self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            elif name in files:
                sent.extend([name] * (self.command == "GET"))
                self.answer(200, files[name], {"ETag": described(name)["oid"]})
            else:
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, body, headers=()):
            self.send_response(status)
            usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
            for key, value in (usual | dict(headers)).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
