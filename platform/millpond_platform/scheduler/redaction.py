"""Takes the data's rows out of a finished job: its tokens, and the texts of its sampled replies.

The adapter or model, the checkpoints, the losses and the scores stay. Every step is safe to repeat.
"""

import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy

from sqlalchemy import select

from millpond_platform.common.documents import timestamp
from millpond_platform.common.hashes import canonical_json, sha256
from millpond_platform.runs.output_manifest import TRACE
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import JobDocumentsRow, Json, OutputRow, PreparationRow
from millpond_platform.system.storage import Storage

DELETED = "[deleted]"
_HOLDERS_OF_TEXTS = ("samples", "replies", "qualification", "rollout", "groups", "scoring", "rows")
# A grader's error or feedback may quote the row that it failed on.
_TEXTS = {"prompt", "expected", "generated", "before", "after", "output", "text", "error"}
_TEXTS |= {"graderError", "feedback"}


def redact_folder(folder: Storage, *, has_replies: bool) -> dict[str, bytes]:
    """Deletes a job's tokens and reply texts. It returns the rewritten outputs, by path."""
    for name in folder.names_in("tokens"):
        if name.endswith(".arrow") or name.startswith("."):
            folder.remove(f"tokens/{name}")
    if not has_replies:  # a long run has thousands of event files
        return {}
    for attempt in folder.names_in("attempts"):
        folder.remove_folder(f"attempts/{attempt}/rollouts")
        for path in _whole_files(folder, f"attempts/{attempt}/events"):
            _redact_file(folder, path)
    results = [path for path in _whole_files(folder, "") if path in ("result.json", TRACE)]
    paths = [*results, *_whole_files(folder, "evaluations")]
    return {path: new for path in paths if (new := _redact_file(folder, path))}


def reissue_receipt(journal: Journal, redacted: dict[str, bytes]) -> None:
    """Lists the redacted outputs' new hashes, so that a download can still be verified."""
    session, job = journal.session, journal.job
    query = select(OutputRow).filter_by(job_id=job.id).order_by(OutputRow.position)
    *rows, own = session.scalars(query)  # the last output is the receipt
    changed = []
    for row in rows:
        if row.path in redacted and sha256(redacted[row.path]) != row.output["contentHash"]:
            _describe(row, redacted[row.path])
            changed.append(row.output["id"])
    documents = session.get_one(JobDocumentsRow, job.id)
    if not changed or not documents.receipt:
        return
    outputs = [{key: row.output[key] for key in ("id", "contentHash")} for row in rows]
    documents.receipt = documents.receipt | {"outputs": outputs, "issuedAt": timestamp(journal.now)}
    data = {"previousReceiptHash": own.output["contentHash"], "outputIds": sorted(changed)}
    _describe(own, canonical_json(documents.receipt))
    message = "The receipt was issued again, for the outputs whose replies were deleted."
    journal.add_event("retention", message, data)


def forget_graders(journal: Journal) -> None:
    """Deletes the graders, with their source, from all that the database has of a job."""
    session, job = journal.session, journal.job
    documents = session.get_one(JobDocumentsRow, job.id)
    documents.spec = without_graders(documents.spec, "recipe", "millpond")
    planned = without_graders(documents.planned, "recipe", "millpond")
    documents.planned = without_graders(planned, "plan")
    prepared = session.scalars(select(PreparationRow).filter_by(team=job.team, job_id=job.id))
    holders: list[JobDocumentsRow | PreparationRow] = [documents, *prepared]
    for row in holders:
        row.submission = without_graders(row.submission, "job", "recipe", "millpond")


def without_graders(document: Json, *path: str) -> Json:
    holder = document = deepcopy(document)
    for key in path:
        holder = holder.get(key) or {}
    holder.pop("graders", None)
    return document


def _describe(row: OutputRow, content: bytes) -> None:
    row.output = row.output | {"contentHash": sha256(content), "sizeBytes": len(content)}


def _whole_files(folder: Storage, inside: str) -> list[str]:
    """Lists the complete files, and removes those whose write was cut short."""
    paths = []
    for name in folder.names_in(inside):
        path = posixpath.join(inside, name)
        if name.startswith("."):
            folder.remove(path)
        else:
            paths.append(path)
    return paths


def _redact_file(folder: Storage, path: str) -> bytes | None:
    """Blanks a file's reply texts and returns its content, or None if it has no replies.

    It works on plain JSON, so that the fields of another release are kept."""
    is_lines = path.endswith(".jsonl")
    with suppress(FileNotFoundError):  # retention may be deleting the folder
        content = folder.read(path)
        try:
            documents = list(map(json.loads, content.splitlines() if is_lines else [content]))
        except ValueError:  # it is damaged, and may hold anything
            folder.remove(path)
            return None
        if holders := [holder for document in documents for holder in _holders_in(document)]:
            for holder in holders:
                holder.update({key: DELETED for key in _TEXTS if isinstance(holder.get(key), str)})
            texts = (json.dumps(one, indent=None if is_lines else 2) for one in documents)
            if (redacted := "".join(f"{text}\n" for text in texts).encode()) != content:
                folder.write(path, redacted)
            return redacted
    return None


def _holders_in(document: Json) -> Iterator[Json]:
    """Yields the replies within a document, and the groups and rollouts that they lie in."""
    for key in _HOLDERS_OF_TEXTS:
        inner = document.get(key)
        for one in inner if isinstance(inner, list) else [inner]:
            if isinstance(one, dict):
                yield one
                yield from _holders_in(one)
