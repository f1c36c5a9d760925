"""Finds what kind of data an evaluation was given, and says where each of its rows came from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Literal

from millpond_platform.chat.messages import Chat
from millpond_platform.common.data_parts import Part
from millpond_platform.common.errors import BadRowError, DataError
from millpond_platform.common.progress import Observer
from millpond_platform.common.tasks import Task
from millpond_platform.data.dataset import Dataset
from millpond_platform.data.prompts.prompt import Prompt
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.readings import parsed_rows, readings_of

DataKind = Literal["chats", "text", "pairs", "labels", "prompts", "prompts with answers"]

_ROWS_TRIED = 100
_HASH_BYTES = 8


class PlacedTask(Task):
    """A task with its row's place, by which models with different tokenizers are paired."""

    file: str
    line: int
    sha256: str
    prompt_tokens: int  # of preference data


def kind_of(parts: Sequence[Part], options: ReadOptions) -> DataKind:
    """Returns the kind that most of the first rows are of. A pipe is taken to hold chats."""
    every = (
        (place, row)
        for place, (part, own, _) in enumerate(readings_of(parts, options, for_training=False))
        for row in parsed_rows(filter(Path.is_file, part.files), own, Observer())
    )
    rows = [*islice(every, _ROWS_TRIED)]

    def read_as(method: str) -> list[Any]:
        own = replace(options, columns=replace(options.columns, method=method))
        try:
            readings, found = readings_of(parts, own, for_training=False), []
        except DataError:  # a source names columns that this method cannot use
            return []
        for place, row in rows:
            with suppress(BadRowError):
                found.append(readings[place].reader.read(row)[1])
        return found

    chats: list[Chat] = read_as("sft")
    is_text = bool(chats) and all(chat.text is not None for chat in chats)
    counts: dict[DataKind, int] = {
        "pairs": len(read_as("dpo")),
        "labels": len(read_as("kto")),
        "text" if is_text else "chats": len(chats),
    }
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    prompts: list[Prompt] = read_as("grpo")
    if any(prompt.expected for prompt in prompts):
        return "prompts with answers"
    return "prompts" if prompts else "chats"  # whose reader explains the most


def placed_tasks(dataset: Dataset, tasks: Sequence[bytes]) -> Iterator[bytes]:
    """Adds each row's place to its task. Without graders there are no tasks, only the places."""
    for number, row in enumerate(dataset.rows):
        task = Task.model_validate_json(tasks[number]) if tasks else Task(messages=[])
        placed = PlacedTask(
            **dict(task),
            file=PurePath(row.place.file).name,
            line=row.place.line,
            sha256=row.digest[:_HASH_BYTES].hex(),
            prompt_tokens=dataset.prompt_lengths[number] if dataset.prompt_lengths else 0,
        )
        yield placed.model_dump_json().encode()
