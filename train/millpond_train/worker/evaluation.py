"""Measures the held-out loss and scores sample replies, in the time that the steps leave."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from millpond_platform.common.errors import RunInterruptedError
from millpond_platform.methods.engine import Method, RowScore
from millpond_platform.results.events import Evaluated, Reply, Sampled
from millpond_platform.results.scores import Accuracy
from millpond_platform.runs import evaluation
from millpond_platform.runs.checkpoints import Checkpoint
from millpond_platform.runs.folder import Run
from millpond_platform.runs.tensor_files import Streamed, Weights, in_memory, streamed
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.recorder import Recorder, require_finite
from millpond_train.worker.replies import HeldOutReplies
from millpond_train.worker.rows import Rows
from millpond_train.worker.stopping import NoTimeError, StopPolicy


class Evaluator:
    """Every method is a collective. `before_steps` says that time must be kept for more steps."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        method: Method,
        run: Run,
        rows: Rows,
        replies: HeldOutReplies,
        stop_policy: StopPolicy,
        recorder: Recorder,
    ) -> None:
        self._engine, self._run, self._replies = engine, run, replies
        self._kept_replies: dict[int, tuple[Reply, ...]] = {}  # by step
        self._has_rows = bool(evaluation.rows_scored(run.plan, run.settings))
        self._rows, self._held_out = rows, rows.held_out
        self._stop_policy, self._recorder, self._history = stop_policy, recorder, recorder.history
        self._method, self._guard = method, stop_policy.guard
        self._base_weights: Weights = {}  # while its measurement is put off
        self.validation_steps = evaluation.validation_steps(run.plan, run.settings)
        if baseline := self._history.evaluations.get(0):
            stop_policy.evaluation_seconds = baseline.seconds

    def start(self, *, may_measure: bool) -> None:
        """Measures the base model, or keeps an adapter's first weights to measure it later."""
        if may_measure:
            self._measure_base(before_steps=True)
        if not self.is_base_measured() and not self._run.plan.is_full:
            self._base_weights = self._engine.weights()
            self._recorder.note("The base model is measured later, if the steps leave time for it.")

    def is_base_measured(self, *, with_replies: bool = True) -> bool:
        wants_replies = with_replies and self._run.settings.samples
        has_loss = 0 in self._history.evaluations or not self._has_rows
        has_loss |= self._run.plan.is_graded and 0 in self._history.samples  # none had a reward
        return has_loss and (0 in self._history.samples or not wants_replies)

    def catch_up_on_base(self, step: int, *, before_steps: bool, with_replies: bool = True) -> None:
        """Measures the base model if that was put off, and restores the trained state bit-exact."""
        if not self._base_weights or self.is_base_measured(with_replies=with_replies):
            return
        expected = self._stop_policy.checkpoint_seconds + self._stop_policy.evaluation_seconds
        try:
            self._guard(before_steps=before_steps, expected=expected)
        except NoTimeError:
            return
        trained = in_memory(self._engine.state())
        self._engine.set_weights(self._base_weights)
        with suppress(RunInterruptedError):  # until the trained state is back, to be saved
            self._measure_base(before_steps=before_steps, with_replies=with_replies)
        self._engine.restore(partial(_under, trained), self._history.updates_until(step))
        if with_replies and not self.is_base_measured():
            self._stop_policy.require_uninterrupted()

    def evaluate(self, step: int, *, before_steps: bool, is_needed: bool = False) -> bool:
        """Records the held-out loss or reward, and returns whether there was time to."""
        if not self._has_rows:
            return True
        began = time.perf_counter()
        # A loss is only of use if there is also time for a later one to compare it with.
        expected = 2 * self._stop_policy.evaluation_seconds if before_steps else 0
        try:
            check = self._guard(before_steps=before_steps, expected=expected, is_needed=is_needed)
            scores = self._scores(step, check)
        except NoTimeError:
            return False
        if not scores:  # the graders gave no reward, which has been noted
            return True
        loss = sum(score.loss for score in scores) / sum(score.terms for score in scores)
        require_finite(step, "held-out loss", loss)
        accuracy = Accuracy.of([score.credit for score in scores if score.credit is not None])
        best = self._history.best(self.validation_steps)
        if before_steps and step and best and best.loss <= loss:
            scores = []  # only a step that may be published needs its rows
        seconds = self._stop_policy.evaluation_seconds = time.perf_counter() - began
        self._recorder.emit(
            Evaluated(
                step=step,
                loss=loss,
                seconds=seconds,
                rows=tuple((score.loss, score.terms) for score in scores),
                accuracy=accuracy,
                rewards=tuple(score.rewards for score in scores if score.rewards),
                credits=tuple(score.credit for score in scores if score.credit is not None),
                reward=0 - loss if self._run.plan.is_graded else None,
            )
        )
        return True

    def sample(
        self, step: int, checkpoint: Checkpoint | None = None, *, before_steps: bool
    ) -> None:
        """Records the sample replies. Given a checkpoint, it first loads that into the engine."""
        if not self._run.settings.samples:
            return
        if (replies := self._kept_replies.get(step)) is None:
            with suppress(NoTimeError), self._recorder.timing("sampling"):
                if checkpoint:
                    self._guard(before_steps=False, expected=self._stop_policy.checkpoint_seconds)
                    self._engine.restore(checkpoint.tensors, self._history.updates_until(step))
                replies = self._generated(step, self._guard(before_steps=before_steps))
        if replies is not None:
            self._recorder.emit(Sampled(step=step, replies=replies))
        elif not before_steps:
            note = f"There was no time to generate the sample replies at step {step:,}."
            self._recorder.note(note)

    def _generated(self, step: int, check: Callable[[], None]) -> tuple[Reply, ...]:
        """Returns a step's replies, which for a graded method its validation has made."""
        if step not in (kept := self._kept_replies):
            check_all = partial(self._between_tokens, check)
            replies = self._replies.generate(check_all, self._recorder.note, step)
            best = self._history.best(self.validation_steps)
            # Only the latest step or the best can be published.
            wanted = {max([step, *kept]), best.step if best else None}
            self._kept_replies = {at: kept[at] for at in kept if at in wanted} | {step: replies}
        return self._kept_replies[step]

    def _between_tokens(self, check: Callable[[], None]) -> None:
        self._stop_policy.require_uninterrupted()  # replies may take many minutes
        check()

    def _scores(self, step: int, check: Callable[[], None]) -> list[RowScore]:
        if self._run.plan.is_graded:
            rewards = (reply.reward for reply in self._generated(step, check))
            return [RowScore(-reward, 1) for reward in rewards if reward is not None]
        scored = evaluation.rows_scored(self._run.plan, self._run.settings)
        check_all = partial(self._between_tokens, check)
        with self._engine.checking(check), self._engine.checking_tokens(check_all):
            groups = map(self._rows.validation, evaluation.row_groups(self._held_out, scored))
            return [one for rows in groups for one in self._method.evaluate(self._engine, rows)]

    def _measure_base(self, *, before_steps: bool, with_replies: bool = True) -> None:
        has_loss = 0 in self._history.evaluations or self.evaluate(0, before_steps=before_steps)
        if has_loss and with_replies and 0 not in self._history.samples:
            self.sample(0, before_steps=before_steps)


def _under(state: Weights, prefix: str) -> list[Streamed]:
    return streamed({name[len(prefix) :]: state[name] for name in state if name.startswith(prefix)})
