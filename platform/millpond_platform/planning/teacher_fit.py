"""Checks that a teacher and its student fit each other."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from millpond_platform.common.errors import ModelError
from millpond_platform.common.messages import say
from millpond_platform.planning.teacher import FoundTeacher
from millpond_platform.runs.adapter_files import Adapter, read_folder
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.teacher import TEACHER_FIELD

_SAME_FAMILY = say(
    "OPD compares the two token by token, so name a teacher of the student's own family. To learn "
    "from this one, train on its replies with {--method} sft."
)


def require_same_tokens(teacher: FoundTeacher, student: Any) -> None:
    """Refuses tokenizers that differ. The sizes of the heads may, since makers pad them."""
    own, other = student.get_vocab(), teacher.tokenizer.get_vocab()
    if own == other and _merges(student) == _merges(teacher.tokenizer):
        return
    difference, fix = "their merges differ", _SAME_FAMILY
    if differing := own.items() ^ other.items():
        number = min(number for _, number in differing)
        ours, theirs = (_token(vocabulary, number) for vocabulary in (own, other))
        difference = f"token {number:,} is {ours} for the student and {theirs} for the teacher"
        if own.items() < other.items():
            added = ",".join(sorted(other.keys() - own.keys(), key=other.__getitem__))
            message = "Give the student what it lacks, with {--add-tokens} {added!r:.300}."
            fix = say(message, added=added)
    message = (
        f"The teacher {teacher.pin.name} has another tokenizer than the student: {difference}. "
    )
    raise ModelError(message + fix).at(TEACHER_FIELD)


def _token(vocabulary: dict[str, int], number: int) -> str:
    return next((f"{text!r:.60}" for text, one in vocabulary.items() if one == number), "missing")


def _merges(tokenizer: Any) -> Any:
    return json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges")


def teacher_notes(
    teacher: FoundTeacher, plan: Plan, tokenizer: Any, parent: Adapter | None
) -> Iterator[str]:
    """Refuses a teacher that cannot read the run's examples, and yields what may spoil the run."""
    name, context = teacher.pin.name, teacher.shape.longest_sequence
    longest = max(plan.train.longest_example, plan.held_out.longest_example) + plan.reply_room
    if context and longest > context:
        message = (
            "The teacher {name} reads at most {context:,} tokens, and the longest prompt with its "
            "reply may have {longest:,}. Lower {--max-length} or {--max-new-tokens}."
        )
        raise ModelError(say(message, name=name, context=context, longest=longest)).at(
            TEACHER_FIELD
        )
    theirs, ours = teacher.stop_ids[:1], plan.stop_token_ids
    if theirs and theirs[0] != ours[0]:
        end, own = tokenizer.convert_ids_to_tokens([theirs[0], ours[0]])
        outcome = "to end with the teacher's" if theirs[0] in ours else "never to stop"
        message = (
            "The teacher ends a reply with {end}, and the student with {own}, so the student may "
            "learn {outcome}. Give both the same chat template, with {--chat-template}, and watch "
            "the share of replies that are cut off."
        )
        yield say(message, end=end, own=own, outcome=outcome)
    if _is_the_student(teacher, plan, parent):
        yield (
            f"The teacher {name} is the model that the student starts as, so there is nothing to "
            "learn. Name a larger or a tuned one."
        )


def _is_the_student(teacher: FoundTeacher, plan: Plan, parent: Adapter | None) -> bool:
    pin = teacher.pin
    if (pin.base_model.revision, pin.quantised) != (plan.base_model.revision, plan.quantised):
        return False
    own = parent.weights if parent else {}
    other = read_folder(teacher.adapter.folder).weights if teacher.adapter and own else None
    if other is None:
        return not (own or teacher.adapter)
    return own.keys() == other.keys() and all(np.array_equal(own[one], other[one]) for one in own)
