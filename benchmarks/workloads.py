"""The benchmarks' data sets, made from GSM8K's gsm8k_train.jsonl."""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_WORKED_EXAMPLES = 3


def long_reply(folder: Path, count: int) -> list[Row]:
    """The question, and the worked answer as the reply: little to share, and much to train."""
    return [_chat(None, row["question"], row["answer"]) for row in _gsm8k(folder, count)]


def shared_prompt(folder: Path, count: int) -> list[Row]:
    """One system prompt with three worked problems; the reply is the final number."""
    rows = _gsm8k(folder, count + _WORKED_EXAMPLES)
    worked = (f"Q: {row['question']}\nA: {row['answer']}" for row in rows[:_WORKED_EXAMPLES])
    system = "\n\n".join(["Solve the problem, and reply with the final number alone.", *worked])
    return [
        _chat(system, row["question"], row["answer"].rpartition("####")[2].strip())
        for row in rows[_WORKED_EXAMPLES:]
    ]


WORKLOADS: dict[str, Callable[[Path, int], list[Row]]] = {
    "long-reply": long_reply,
    "shared-prompt": shared_prompt,
}


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _gsm8k(folder: Path, count: int) -> list[Row]:
    with (folder / "gsm8k_train.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, count)]


def _chat(system: str | None, prompt: str, reply: str) -> Row:
    turns = [("system", system), ("user", prompt), ("assistant", reply)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}
