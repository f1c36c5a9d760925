"""Generates greedy replies to the first held-out rows, and scores them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from millpond_platform.chat.reply_formats import open_thought
from millpond_platform.common.errors import GraderError
from millpond_platform.common.messages import say
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.grades import Completion, Grade
from millpond_platform.grading.matching import SECONDS_TO_MATCH, answers, calls_a_tool, judge
from millpond_platform.results.events import Reply
from millpond_platform.runs import evaluation
from millpond_platform.runs.folder import Run
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.grading import Check, Grading

_TOKENS_BETWEEN_LOOP_CHECKS = 16


class HeldOutReplies:
    def __init__(
        self, engine: DeepSpeedEngine, run: Run, held_out: Tokens, tokenizer: Any, grading: Grading
    ) -> None:
        self._engine, self._plan, self._settings = engine, run.plan, run.settings
        self._held_out, self._tokenizer, self._grading = held_out, tokenizer, grading

    @cached_property
    def questions(self) -> dict[int, evaluation.Question]:
        """Returns the questions to reply to, by their rows."""
        asked = self._settings.evaluate or self._settings
        return evaluation.questions_by_row(self._held_out, asked.samples or 0)

    @cached_property
    def _has_tools(self) -> bool:
        return any(calls_a_tool(self._text(one.expected)) for one in self.questions.values())

    def generate(
        self, check: Check, note: Callable[[str], None], step: int, rows: Sequence[int] = ()
    ) -> tuple[Reply, ...]:
        """Replies to the questions of `rows`, or else to all.

        It is a collective, as `check` is, which is called between tokens and may raise.
        """
        plan, tokens = self._plan, self._held_out
        by_row = {row: self.questions[row] for row in rows or self.questions}
        questions, text = [*by_row.values()], self._engine.model.base.config.get_text_config()
        context = getattr(text, "max_position_embeddings", None)
        limit = self._settings.reply_limit
        requests = [evaluation.request_for(one, plan, context, limit) for one in questions]

        def is_looping(index: int, reply: list[int]) -> bool:
            is_due = len(reply) % _TOKENS_BETWEEN_LOOP_CHECKS == 0
            return is_due and evaluation.is_looping(reply, questions[index])

        with self._engine.checking_tokens(check):
            # Where the reply is the measure, it gets all the room that it has in training.
            samples = self._engine.sample(requests, None if plan.samples else is_looping)
        replies, completions = [], []
        has_tools = self._has_tools
        for (row, question), sample in zip(by_row.items(), samples, strict=True):
            task = tokens.task_of(row) if tokens.tasks else None
            expected = self._text(question.expected) or (task and task.expected) or ""
            generated = self._text(ids := sample.tokens.tolist())
            is_judged = not plan.samples or bool(expected and not plan.is_graded)
            reply = Reply(
                prompt=self._tokenizer.decode(question.prompt),
                expected=expected,
                generated=generated,
                passed=judge(expected, generated, has_tools=has_tools) if is_judged else {},
                is_cut=sample.is_cut,
            )
            replies.append(reply)
            if task:
                is_thinking = bool(open_thought(reply.prompt))
                completions.append(Completion(task, generated, ids, sample.is_cut, is_thinking))
        if self._settings.answer_regex and not plan.is_graded:  # where it is one of the graders
            pattern = self._settings.answer_regex
            replies = _with_answers_judged(replies, pattern, note, step, may_be_bare=plan.samples)
        if self._grading.specs and completions:
            replies = [*map(_with_grade, replies, self._grades(completions, check, note, step))]
        return tuple(replies)

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(evaluation.until_stop(ids, self._plan.stop_token_ids)))

    def _grades(
        self, completions: list[Completion], check: Check, note: Callable[[str], None], step: int
    ) -> list[Grade]:
        try:
            grades = self._grading.grade(completions, step, check)
        except GraderError as error:
            if self._plan.is_graded:
                raise
            # It only measures this run, which is no reason to lose the training.
            grades = [Grade(None, error=str(error))] * len(completions)
        replies = f"of the {len(grades):,} held-out replies at step {step:,}"
        if errors := [grade.error for grade in grades if grade.error]:
            note(f"A grader failed on {len(errors):,} {replies}: {errors[0]:.300}")
        elif all(grade.reward is None for grade in grades):
            note(f"The graders apply to none {replies}.")
        return grades


def _with_grade(reply: Reply, grade: Grade) -> Reply:
    graded = {"reward": grade.reward, "reward_parts": {**grade.parts}, "grader_error": grade.error}
    return reply.model_copy(update=graded)


def _with_answers_judged(
    replies: list[Reply], pattern: str, note: Callable[[str], None], step: int, *, may_be_bare: bool
) -> list[Reply]:
    """Grades each reply by the answer that the pattern finds in it.

    A prompt's column may hold just the answer, which then counts whole, as it does for a reward.
    """
    with suppress(TimeoutError):
        found = answers(
            pattern, [text for one in replies for text in (one.expected, one.generated)]
        )
        bare = (one.expected.strip() if may_be_bare else None for one in replies)
        expected = [one or whole for one, whole in zip(found[::2], bare, strict=True)]
        return [
            one.model_copy(update={"passed": one.passed | {"answer": given == wanted}})
            if wanted
            else one
            for one, wanted, given in zip(replies, expected, found[1::2], strict=True)
        ]
    late = (
        "{--answer-regex} took over {seconds:g} s on the replies of step {step:,}, so no answer is "
        "scored. Simplify it."
    )
    note(say(late, seconds=SECONDS_TO_MATCH, step=step))
    return replies
