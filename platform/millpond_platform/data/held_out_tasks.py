"""Tells the graders of a method that does not sample what each held-out row asks and expects."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from millpond_platform.chat.messages import Chat
from millpond_platform.data.dataset import Dataset
from millpond_platform.data.prompts.prompt import Prompt
from millpond_platform.data.source_rows import Source
from millpond_platform.packing.forest import CHOSEN, Example
from millpond_platform.spec.methods import MethodName


def held_out_tasks(
    source: Source, dataset: Dataset, rows: Iterable[int], method: MethodName, tokenizer: Any
) -> Iterator[bytes]:
    """Yields the task of the last reply that each of these rows trains."""
    for number in rows:
        row = dataset.rows[number]
        columns, is_good = source.columns(row), True
        if method == "sft":
            chat, last = source.chat(row), dataset.tokens.examples_of([number])[-1]
            if np.all(last.trained[1:]):
                yield _halves(last, columns, tokenizer).task
                continue
        else:
            chat, label = max(source.comparison(row).sides, key=lambda side: side.label)
            is_good = label == CHOSEN
        prompt = Prompt.before(chat, chat.replies[-1], columns)
        yield (prompt if is_good else prompt._replace(expected=None)).task


def _halves(example: Example, columns: dict[str, Any], tokenizer: Any) -> Prompt:
    """Where every token is trained, the model is asked to continue the first half."""
    middle = len(example.tokens) // 2
    asked, expected = (
        tokenizer.decode(ids.tolist(), skip_special_tokens=True)
        for ids in (example.tokens[:middle], example.tokens[middle:])
    )
    return Prompt(Chat([{"role": "user", "content": asked}], []), expected, columns)
