"""Gives a method one step's rows, and for a method that samples, its graders and its deadline."""

import time
from functools import partial

from millpond_platform.methods.engine import Method, Metrics, StepContext
from millpond_platform.methods.qualification import qualification_of
from millpond_platform.methods.rollouts import roll_out
from millpond_platform.planning.order import qualifying_rows, rows_of
from millpond_platform.results.rollouts import Qualification
from millpond_platform.spec.plan import Plan
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.rollouts import RolloutGrader
from millpond_train.worker.rows import Rows
from millpond_train.worker.stopping import StopPolicy


class Stepper:
    """Every method is a collective. One that samples may raise NoTimeError, before any update."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        method: Method,
        plan: Plan,
        rows: Rows,
        stop_policy: StopPolicy,
        grader: RolloutGrader,
    ) -> None:
        self._engine, self._method, self._plan, self._rows = engine, method, plan, rows
        self._stop_policy, self._grader = stop_policy, grader

    def step(self, step: int) -> Metrics:
        began, schedule = time.perf_counter(), self._plan.schedule
        numbers = rows_of(schedule, step)
        rows, context = self._rows.training(numbers), StepContext(step, schedule.at(step))
        self._engine.begin_step(step)
        if not self._plan.samples:
            return self._method.step(self._engine, rows, context)
        check, grader = self._stop_policy.guard_of_rollout(), self._grader
        with self._engine.checking_tokens(check):
            grade = partial(grader.grade, step, numbers, check)
            metrics = self._method.step(
                self._engine, rows, context._replace(grade=grade, advise=grader.advise)
            )
        trained_share = 1 - metrics.own.get("noSignalShare", 0)
        self._stop_policy.note_update(time.perf_counter() - grader.ended_at, trained_share)
        sampling, grading = grader.began_at - began, grader.ended_at - grader.began_at
        seconds = {"samplingSeconds": sampling, "gradingSeconds": grading}
        return metrics._replace(own=metrics.own | seconds)

    def qualify(self, groups: int) -> Qualification:
        """Samples and grades the first prompts that the run would, and trains nothing."""
        began, schedule, grader = time.perf_counter(), self._plan.schedule, self._grader
        numbers, check = qualifying_rows(schedule, groups), self._stop_policy.guard_of_rollout()
        context = StepContext(1, schedule.at(1), partial(grader.grade, 0, numbers, check))
        with self._engine.checking_tokens(check):
            roll_out(self._engine, self._plan, self._rows.training(numbers), context)
        seconds = grader.began_at - began, grader.ended_at - grader.began_at
        return qualification_of(grader.latest, self._plan, *seconds)
