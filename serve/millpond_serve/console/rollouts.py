"""Reads the sampled replies that a job's page shows: a step's, or a qualification's."""

from typing import NamedTuple

from millpond_platform.results.highlights import Contrast, contrasts, grader_errors
from millpond_platform.results.rollouts import Rollout
from millpond_platform.scheduler.service import Service
from millpond_platform.store.tables import JobRow
from millpond_serve.console.prompts import split_prompts

_MAX_GROUPS, _MAX_ERRORS = 16, 10


class ShownRollout(NamedTuple):
    rollout: Rollout
    method: str
    contrasts: list[Contrast]
    opening: str  # that every prompt has
    prompts: list[tuple[str, str]]  # the rest of each, as a part to collapse and the end to show
    errors: list[tuple[str, int]]

    @classmethod
    def of(cls, rollout: Rollout, method: str) -> "ShownRollout":
        shown = contrasts(rollout)[:_MAX_GROUPS]
        opening, prompts = split_prompts([one.group.prompt for one in shown])
        return cls(rollout, method, shown, opening, prompts, grader_errors(rollout)[:_MAX_ERRORS])


class ChosenStep(NamedTuple):
    step: int
    is_pinned: bool  # or else it follows the job
    shown: ShownRollout | None
    fault: str | None = None  # in what was asked for


def read_step(service: Service, job: JobRow, asked: str) -> ChosenStep | None:
    """Returns the step that was asked for, or else the latest, if the job has replies to show."""
    if not (job.steps_done and job.is_exportable):
        return None
    digits = asked.strip().replace(",", "")
    number = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
    is_pinned = 1 <= number <= job.steps_done
    step = number if is_pinned else job.steps_done
    fault = None if is_pinned or not digits else f"Give a step from 1 to {job.steps_done:,}."
    rollout = service.run_folder(job).rollouts().of_step(step)
    return ChosenStep(
        step, is_pinned, ShownRollout.of(rollout, job.method) if rollout else None, fault
    )
