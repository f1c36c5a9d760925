"""When held-out rows are scored, how they are grouped, and whether a score is possible at all."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from millpond_platform.common.errors import RecipeError, blaming
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.matching import SECONDS_TO_MATCH, answers
from millpond_platform.packing.forest import CHOSEN, Example
from millpond_platform.packing.samples import SampleRequest
from millpond_platform.runs.certainty import ENOUGH_FOR_A_RATE, too_few_rows
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions

ROWS_PACKED_TOGETHER = 256
MIN_ROOM = 1_024  # tokens: an untuned model often answers at many times the expected length
_USUAL_UNTUNED_REPLY = 128
_LOOP_TOKENS = 128
_MAX_PARTS_OF_AN_EPOCH, _MAX_PARTS_TO_STOP_EARLY, _MIN_STEPS_PER_PART = 4, 20, 5
_ROWS_TRAINED_PER_ROW_SCORED = 4  # which keeps validation to about a tenth of the time


class Question(NamedTuple):
    prompt: list[int]
    expected: list[int]


def validation_steps(plan: Plan, settings: RunOptions) -> set[int]:
    """Returns the steps, other than the last, after which the held-out loss is measured."""
    schedule = plan.schedule
    if plan.dataset.validation_split != "validation" or not (scored := rows_scored(plan, settings)):
        return set()
    if every := settings.eval_every:
        return set(range(every, schedule.steps, every))
    trained = schedule.rows_seen * (plan.method_options.group_size if plan.samples else 1)
    parts = min(
        _MAX_PARTS_TO_STOP_EARLY if settings.early_stopping else _MAX_PARTS_OF_AN_EPOCH,
        schedule.steps // _MIN_STEPS_PER_PART,
        trained // (_ROWS_TRAINED_PER_ROW_SCORED * scored),
    )
    spread = {schedule.steps * part // parts for part in range(1, parts)}
    if settings.early_stopping:
        return max(schedule.epoch_ends(), spread, key=len)
    return schedule.epoch_ends() or spread


def rows_scored(plan: Plan, settings: RunOptions) -> int:
    """Counts the held-out rows of a validation. A method that samples must reply to each."""
    return min(plan.held_out.rows, settings.samples) if plan.samples else plan.held_out.rows


def request_for(
    question: Question, plan: Plan, context: int | None, limit: int | None = None
) -> SampleRequest:
    """Asks for a greedy reply, with the same room before and after training."""
    room = limit or max(MIN_ROOM, 2 * len(question.expected))
    room = plan.method_options.max_new_tokens if plan.samples else room
    room = min(room, context - len(question.prompt)) if context else room
    return SampleRequest(np.array(question.prompt, np.int32), room, plan.stop_token_ids)


def row_groups(tokens: Tokens, first: int | None = None) -> Iterator[range]:
    """Yields the held-out rows that are packed together, of the first so many."""
    rows = range(tokens.rows)[:first]
    for start in rows[::ROWS_PACKED_TOGETHER]:
        yield rows[start : start + ROWS_PACKED_TOGETHER]


def is_looping(reply: list[int], question: Question) -> bool:
    """Returns whether an overlong reply only repeats a passage, as greedy decoding can."""
    if len(reply) <= 2 * len(question.expected):
        return False
    spans = ((period, max(_LOOP_TOKENS, 2 * period)) for period in range(1, _LOOP_TOKENS + 1))
    return any(reply[-span:] == reply[-span - period : -period] for period, span in spans)


def likely_reply_tokens(question: Question) -> int:
    """Estimates the length of a scored reply, averaged over before and after training."""
    tuned = len(question.expected) * 3 // 2
    return (tuned + max(tuned, _USUAL_UNTUNED_REPLY)) // 2


def questions_of(tokens: Tokens, count: int) -> list[Question]:
    return [*questions_by_row(tokens, count).values()]


def questions_by_row(tokens: Tokens, count: int) -> dict[int, Question]:
    """Returns the first rows' questions. Of preference data, only a chosen reply is expected."""
    good = (
        (row, [one for one in tokens.examples_of([row]) if one.label in (None, CHOSEN)])
        for row in range(tokens.rows)
    )
    asked = ((row, _last_question(examples[-1])) for row, examples in good if examples)
    return dict(islice(asked, count))


def until_stop(ids: list[int], stop_ids: tuple[int, ...]) -> list[int]:
    return ids[: next((at for at, token in enumerate(ids) if token in stop_ids), len(ids))]


def _last_question(example: Example) -> Question:
    start = int(np.flatnonzero(~example.trained)[-1]) + 1
    # Where every token is trained, the first half stands for the prompt.
    if start == 1 < len(example.tokens):
        start = len(example.tokens) // 2
    return Question(example.tokens[:start].tolist(), example.tokens[start:].tolist())


def check_evaluation(
    plan: Plan, settings: RunOptions, held_out: Tokens, tokenizer: Any, observer: Observer
) -> None:
    """Refuses evaluation settings that the held-out rows cannot serve."""
    if settings.needs_validations:
        require_validations(plan, settings)
    questions = questions_of(held_out, settings.samples)
    if settings.trains:
        _note_what_is_measured(plan, settings, len(questions), observer)
    if settings.answer_regex and not plan.samples:  # whose expected replies are in their tasks
        expected = [
            tokenizer.decode(until_stop(question.expected, plan.stop_token_ids))
            for question in questions
        ]
        with blaming("recipe.millpond.answerRegex", RecipeError):
            _check_pattern(settings.answer_regex, expected, observer)


def _note_what_is_measured(
    plan: Plan, settings: RunOptions, replies: int, observer: Observer
) -> None:
    if patience := settings.early_stopping:
        first = sorted(validation_steps(plan, settings))[patience]
        observer.note(
            f"Early stopping may end the run from step {first:,} on. The estimate is for all "
            f"{plan.schedule.steps:,} steps."
        )
    if ENOUGH_FOR_A_RATE <= replies < settings.samples:
        observer.note(f"Replies are scored on only {counted(replies, 'held-out row')}.")
    if note := too_few_rows(plan, replies, settings.samples):
        observer.note(note)


def require_validations(plan: Plan, settings: RunOptions) -> None:
    patience, planned = settings.early_stopping or 0, len(validation_steps(plan, settings))
    if planned > patience:
        return
    cause: str = say(
        "this run has none. Set {--eval-every} below its number of steps, {steps:,}",
        steps=plan.schedule.steps,
    )
    if patience:
        cause = say(
            "this run's {steps:,} steps have {planned:,}. Lower it, or lower {--eval-every}",
            steps=plan.schedule.steps,
            planned=planned,
        )
    if plan.samples and not settings.samples:
        cause = say(
            "this method validates on replies, of which {--samples} 0 leaves none. Raise it"
        )
    if plan.dataset.validation_split != "validation" or not plan.held_out.rows:
        cause = "there are no validation rows (frozen_eval rows do not count). Add some"
    if patience:
        message = say(
            "{--early-stopping} {patience:,} needs {needed:,} validations before the last step, "
            "and {cause}.",
            patience=patience,
            needed=patience + 1,
            cause=cause,
        )
        raise RecipeError(message).at("recipe.millpond.earlyStopping")
    message = say(
        "{--publish} best needs validation losses from during the run, and {cause}.", cause=cause
    )
    raise RecipeError(message).at("recipe.millpond.publish")


def _check_pattern(pattern: str, expected: list[str], observer: Observer) -> None:
    flag = say("{--answer-regex}")
    if not expected:
        fix = say("Ask for some with {--samples}.")
        raise RecipeError(flag + " is for generated replies to held-out rows. " + fix)
    try:
        missing = answers(pattern, expected).count(None)
    except TimeoutError:
        fault = f" takes over {SECONDS_TO_MATCH:g} s on the expected replies. Simplify it."
        raise RecipeError(flag + fault) from None
    if missing == len(expected):
        fault = f" finds nothing in the expected replies. One ends {expected[0][-100:]!r}."
        raise RecipeError(flag + fault)
    if missing:
        observer.note(flag + f" finds nothing in {missing:,} of the expected replies.")
