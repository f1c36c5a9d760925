"""Chooses and words what only SDPO's teacher reads: a reply that succeeded, or feedback."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millpond_platform.chat.encoder import ControlTokens
from millpond_platform.chat.reply_formats import without_thought
from millpond_platform.common.tasks import Task
from millpond_platform.data.prompts import wording
from millpond_platform.data.prompts.solutions import context_in
from millpond_platform.grading.grades import Grade
from millpond_platform.packing.samples import Sample
from millpond_platform.results.rollouts import GradedReply


def advice_for(grades: Sequence[Grade | GradedReply], least: float) -> list[int | str | None]:
    """Gives each of a group's replies the place of another that succeeded, or else its feedback.

    Nearly all take the best one, so their teachers share a prompt.
    """
    rewards = {at: one.reward for at, one in enumerate(grades) if one.reward is not None}
    solved = sorted((at for at in rewards if rewards[at] >= least), key=lambda at: -rewards[at])
    return [
        next((other for other in solved if other != at), grade.feedback or None)
        for at, grade in enumerate(grades)
    ]


def with_context(grade: Grade, task: Task) -> Grade:
    """Adds a row's `privileged_context` to a reply's feedback, which is what TRL takes it for."""
    if grade.reward is None or not (context := context_in(task.columns)):
        return grade
    return grade._replace(feedback="\n\n".join(filter(None, [context.text, grade.feedback])))


class Adviser:
    def __init__(self, tokenizer: Any, template: str, reply_room: int) -> None:
        self._tokenizer, self._limit = tokenizer, wording.advice_limit(reply_room)
        self._template = template

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        """Is made at first use, since every run has an adviser and only SDPO asks it."""
        return ControlTokens(self._tokenizer, self._template, "")

    def __call__(self, advice: Sample | str) -> NDArray[np.int32]:
        """Returns the tokens to add to the user's turn."""
        opening, text = wording.FEEDBACK, advice
        if not isinstance(text, str):
            ids = text.tokens[: len(text.tokens) - (not text.is_cut)].tolist()
            opening, text = wording.SOLUTION, without_thought(self._tokenizer.decode(ids))
        body = self.encoded(text.strip())
        if len(body) > self._limit:  # a reply's answer and an error's cause come last
            gap = self.encoded(" ... ")
            half = (self._limit - len(gap)) // 2
            body = [*body[:half], *gap, *body[-half:]]
        return np.array([*self.encoded(opening), *body, *self.encoded(wording.CLOSING)], np.int32)

    def encoded(self, text: str) -> list[int]:
        """Encodes any control token in the text as the characters that spell it."""
        pieces = self._control_tokens.cut(text)
        found = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids in found for token in ids]
