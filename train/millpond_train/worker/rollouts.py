"""Grades and stores a step's replies, and ends a run that they cannot teach anything."""

import hashlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from millpond_platform.chat.reply_formats import open_thought
from millpond_platform.common.errors import GraderError, NoSignalError
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.grades import Completion, Grade
from millpond_platform.methods.advice import Adviser, with_context
from millpond_platform.methods.qualification import have_rewards_differed, why_nothing_is_learnt
from millpond_platform.packing.samples import Sample
from millpond_platform.results.rollouts import GradedReply, Group, Rollout
from millpond_platform.runs.evaluation import until_stop
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.plan import Plan
from millpond_train.worker.grading import Check, Grading, on_first_worker
from millpond_train.worker.recorder import Recorder, require_finite

# A run is given up when this many first steps, and this many groups, have had no signal.
_STEPS_TO_TRY, _GROUPS_TO_TRY = 3, 32
_MAX_STEPS_WITHOUT_A_REWARD = 3


class RolloutGrader:
    """`grade` is a collective."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        plan: Plan,
        tokens: Tokens,
        tokenizer: Any,
        grading: Grading,
        recorder: Recorder,
    ) -> None:
        self._stored, self._attempt, self._plan = folder.rollouts(), attempt, plan
        self._tokens, self._decode, self._grading = tokens, tokenizer.decode, grading
        self._history = recorder.history
        self.advise = Adviser(tokenizer, tokenizer.chat_template or "", plan.reply_room)
        self._latest: Rollout | None = None
        self.began_at = self.ended_at = 0.0  # the latest grading, by the performance counter

    @property
    def latest(self) -> Rollout:
        assert self._latest is not None
        return self._latest

    def grade(
        self, step: int, rows: Sequence[int], check: Check, samples: Sequence[Sample]
    ) -> list[Grade]:
        self.began_at = time.perf_counter()
        require_finite(step, "sampler's output", sum(one.log_probs.sum() for one in samples))
        self._latest = on_first_worker(partial(self._graded, step, rows, samples), check)
        self.ended_at = time.perf_counter()
        return [Grade(*(getattr(one, key) for key in Grade._fields)) for one in self.latest.replies]

    def last_rewarded_step(self) -> int:
        """The steps after it have made no update, so the weights are still this one's."""
        steps = self._history.steps
        return next((step for step in reversed(steps) if "meanReward" in steps[step].metrics), 0)

    def require_progress(self, step: int) -> None:
        """Raises if the steps so far show that more of them would only cost money."""
        if (count := step - self.last_rewarded_step()) >= _MAX_STEPS_WITHOUT_A_REWARD:
            opening = f"The last {count} steps had no reward at all, so the run was stopped. "
            raise GraderError(opening + why_nothing_is_learnt(self.latest, self._plan))
        groups = step * self._plan.optimizer.rows_per_step
        has_tried = step >= _STEPS_TO_TRY and groups >= _GROUPS_TO_TRY
        is_last = step == self._plan.schedule.steps
        if (has_tried or is_last) and not self._has_had_a_signal(step):
            opening = f"By step {step:,} there had been nothing to learn, so the run was stopped. "
            raise NoSignalError(opening + why_nothing_is_learnt(self.latest, self._plan))

    def _has_had_a_signal(self, step: int) -> bool:
        if self._plan.method == "ppo":  # which makes its updates whatever the rewards are
            return have_rewards_differed(one.metrics for one in self._history.steps.values())
        return bool(self._history.updates_until(step))

    def _graded(
        self, step: int, rows: Sequence[int], samples: Sequence[Sample], check: Check
    ) -> Rollout:
        """Stores the rewards before the update. A judge might not give the same ones twice."""
        digest = hashlib.sha256(repr([[*rows], [len(one.tokens) for one in samples]]).encode())
        for sample in samples:
            digest.update(sample.tokens.tobytes())
        rollout = self._stored.with_tokens(step, digest.hexdigest())
        if not rollout or not any(group.rewards for group in rollout.groups):
            groups = self._groups(step, rows, samples, check)
            rollout = Rollout(step=step, sha256=digest.hexdigest(), groups=groups)
        self._stored.write(self._attempt, rollout)
        return rollout

    def _groups(
        self, step: int, rows: Sequence[int], samples: Sequence[Sample], check: Check
    ) -> tuple[Group, ...]:
        size, tasks = len(samples) // len(rows), [*map(self._tokens.task_of, rows)]
        prompts = [one.tokens.tolist() for one in self._tokens.examples_of(rows)]
        texts, completions = [*map(self._decode, prompts)], []
        for number, sample in enumerate(samples):
            ids = sample.tokens.tolist()
            text = self._decode(until_stop(ids, self._plan.stop_token_ids))
            task, is_thinking = tasks[number // size], bool(open_thought(texts[number // size]))
            completions.append(Completion(task, text, ids, sample.is_cut, is_thinking))
        grades = [Grade(None)] * len(completions)
        if self._plan.is_graded:
            grades = self._grading.grade_alone(completions, max(step - 1, 0), check)
        grades = [  # only SDPO reads feedback, so no other method stores it
            with_context(grade, one.task)
            if self._plan.teaches_itself
            else grade._replace(feedback=None)
            for one, grade in zip(completions, grades, strict=True)
        ]
        replies = [
            GradedReply(
                text=one.text, tokens=len(one.token_ids), is_cut=one.is_cut, **grade._asdict()
            )
            for one, grade in zip(completions, grades, strict=True)
        ]
        return tuple(
            Group(
                row=row,
                prompt=texts[number],
                prompt_tokens=len(prompt),
                replies=tuple(replies[number * size : (number + 1) * size]),
            )
            for number, (row, prompt) in enumerate(zip(rows, prompts, strict=True))
        )
