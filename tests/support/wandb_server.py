"""As much of W&B's server, on loopback, as its library needs to create, resume and log a run."""

import gzip
import json
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from support.loopback import served

KEY = "k" * 40


class Run:
    def __init__(self):
        self.rows, self.summary, self.fields, self.exit_code = {}, "{}", {}, None

    def curve(self, key):
        return [(row["step"], row[key]) for row in self.rows.values() if key in row]

    def bucket(self, name):
        tail = [json.dumps(row) for row in self.rows.values()][-1:]
        return {
            "id": name,
            "name": name,
            "displayName": self.fields.get("displayName"),
            "project": {"id": "p", "name": "millpond", "entity": {"id": "e", "name": "ann"}},
            "config": self.fields.get("config", "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": self.summary,
            "historyTail": json.dumps(tail),
            "historyLineCount": len(self.rows),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class Wandb:
    def __init__(self):
        self.runs, self.url = defaultdict(Run), None
        self.refusals = 0  # of the next requests to open a run

    def answer(self, path, asked):
        if path.endswith("/file_stream"):
            run, files = self.runs[path.split("/")[-2]], asked.get("files") or {}
            if history := files.get("wandb-history.jsonl"):
                run.rows |= dict(enumerate(map(json.loads, history["content"]), history["offset"]))
            if summary := files.get("wandb-summary.json"):
                run.summary = summary["content"][-1]
            run.exit_code = asked.get("exitcode")
            return {}
        query, given = asked.get("query", ""), asked.get("variables") or {}
        name = given.get("name") or given.get("id")
        if "upsertBucket" in query:
            self.runs[name].fields |= {key: one for key, one in given.items() if one}
            return {"data": {"upsertBucket": {"bucket": self.runs[name].bucket(name)}}}
        if "RunResumeStatus" in query and self.refusals:
            self.refusals -= 1
            return {"errors": [{"message": "Not now."}]}
        if "RunResumeStatus" in query:
            bucket = self.runs[name].bucket(name) if name in self.runs else None
            return {"data": {"model": {"bucket": bucket}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "u", "entity": "ann", "username": "ann"}}}


@contextmanager
def running_wandb():
    wandb = Wandb()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            reply = json.dumps(wandb.answer(self.path, json.loads(body))).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    with served(Handler) as wandb.url:
        yield wandb


def point_at(patch, url, folder):
    """Keeps the library to that address, and out of the user's own folders."""
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        patch.setenv(f"WANDB_{name}", str(folder))
    patch.setenv("NETRC", str(folder / "netrc"))
    patch.setenv("WANDB_BASE_URL", url)
    patch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", url)
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    patch.setenv("WANDB_API_KEY", KEY)
    patch.delenv("WANDB_MODE", raising=False)
