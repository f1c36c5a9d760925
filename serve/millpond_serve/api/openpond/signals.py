"""Takes a bundle's signals: preferences as pairs, and the replies that a teacher is shown."""

import json
from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeVar

from millpond_platform.common.documents import parse
from millpond_platform.common.errors import RequestError
from millpond_platform.common.parsing import parse_json
from millpond_platform.common.text import counted
from millpond_platform.wire.openpond.bundle import Task
from millpond_platform.wire.openpond.preferences import PreferenceSignal, ReplySignal

SIGNALS = "evidence/signals"
SPLITS = ("train", "validation", "frozen_eval")
SHOWN_A_REPLY = ("opsd", "sdft")  # the methods whose teacher reads a row's expected reply
_Signal = TypeVar("_Signal", PreferenceSignal, ReplySignal)
_UNAPPROVED, _UNKNOWN = "for not being approved", "whose task is not in the bundle"


class Pairs(NamedTuple):
    lines: dict[str, list[str]]  # of each split, where line n is the nth file or is blank
    notes: tuple[str, ...]


def pairs_in(files: Mapping[str, bytes], splits_of_tasks: Mapping[str, str]) -> Pairs:
    """A signal that names no task is trained on. One whose task is unknown may be held out."""
    lines: dict[str, list[str]] = {split: [] for split in SPLITS}
    left_out: Counter[str] = Counter()
    for path in _paths(files):
        for own in lines.values():
            own.append("")
        if not (signal := _signal(PreferenceSignal, "preference", path, files[path])):
            continue
        split = splits_of_tasks.get(signal.task_id) if signal.task_id else "train"
        if signal.approved and split:
            lines[split][-1] = _row(signal.id or path, signal)
        else:
            left_out[_UNKNOWN if signal.approved else _UNAPPROVED] += 1
    notes = [f"Left out {counted(n, 'preference signal')} {why}." for why, n in left_out.items()]
    if not any(lines["train"]):
        message = f"{SIGNALS}/ has no approved signal of the kind preference for a training task."
        field = "payload.resolvedBundle.files"
        raise RequestError("invalid_bundle", " ".join([message, *notes, "Add some."]), field)
    return Pairs(lines, tuple(notes))


def targets_in(
    files: Mapping[str, bytes], tasks: Container[str], method: str
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the reply that a teacher is shown for each task, and notes on the signals left out.

    A correction goes before a demonstration, and otherwise the first by its path.
    """
    targets: dict[str, str] = {}
    left_out: Counter[tuple[str, str]] = Counter()
    for kind in ("correction", "demonstration", "feedback"):
        for path in _paths(files):
            if not (signal := _signal(ReplySignal, kind, path, files[path])):
                continue
            reply = (signal.corrected if kind == "correction" else signal.response) or ""
            for is_unfit, why in [
                (kind == "feedback", "for being about a reply that this run does not sample"),
                (method not in SHOWN_A_REPLY, "for being of use only to OPSD and SDFT"),
                (not signal.approved, _UNAPPROVED),
                (signal.task_id not in tasks, _UNKNOWN),
                (not reply.strip(), "for having no reply"),
                (signal.task_id in targets, "whose task has another signal's reply"),
            ]:
                if is_unfit:
                    left_out[f"{kind} signal", why] += 1
                    break
            else:
                targets[str(signal.task_id)] = reply
    notes = [f"Left out {counted(n, noun)} {why}." for (noun, why), n in left_out.items()]
    if targets:
        notes.append(f"Signals give the expected reply of {counted(len(targets), 'task')}.")
    return targets, tuple(notes)


def with_target(task: Task, targets: dict[str, str]) -> Task:
    """Puts a signal's reply where a reviewed batch has its target, unless the task has that."""
    metadata = (task.model_extra or {}).get("metadata") or {}
    admission = (metadata.get("admission") or {}) if isinstance(metadata, dict) else None
    if task.id not in targets or not isinstance(admission, dict):  # reading it names the fault
        return task
    target = admission.get("supervisedTarget") or {"text": targets[task.id]}
    own = metadata | {"admission": admission | {"supervisedTarget": target}}
    return task.model_copy(update={"metadata": own})


def _paths(files: Mapping[str, bytes]) -> list[str]:
    return sorted(path for path in files if path.startswith(f"{SIGNALS}/"))


def _signal(model: type[_Signal], kind: str, path: str, content: bytes) -> _Signal | None:
    raw = parse_json(content, path)
    if isinstance(raw, dict) and raw.get("kind") != kind:
        return None
    return parse(model, raw, path, "invalid_bundle")


def _row(name: str, signal: PreferenceSignal) -> str:
    """Writes each text as a message, so that none is taken for a transcript or for JSON."""
    row = {
        "id": name,
        "prompt": [{"role": "user", "content": signal.prompt}],
        "chosen": [{"role": "assistant", "content": signal.chosen}],
        "rejected": [{"role": "assistant", "content": signal.rejected}],
    }
    return json.dumps(row)
