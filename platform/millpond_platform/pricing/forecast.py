"""Forecasts a job's phases on an offering."""

import math
from collections.abc import Sequence

from millpond_platform.common.documents import Document
from millpond_platform.planning.work import Work
from millpond_platform.pricing.replies import (
    ReplyLength,
    held_out_grading,
    reply_length,
    sampled_times,
    starting_graders,
)
from millpond_platform.pricing.span import Span
from millpond_platform.pricing.timing import (
    IN_A_STEP,
    ON_THE_DEVICE,
    Part,
    TimingRecord,
    best_footing,
    correction,
    modelled_seconds,
    seconds_of,
)
from millpond_platform.results.job import Phase
from millpond_platform.results.result import Failure
from millpond_platform.runs.checkpoints import seconds_between_checkpoints
from millpond_platform.runs.evaluation import ROWS_PACKED_TOGETHER
from millpond_platform.runs.folder import Cap
from millpond_platform.spec.execution import Rates
from millpond_platform.spec.flags import omitted_at

# Ending a trainer that hangs takes this long, however quickly a sound one leaves.
MIN_RELEASE_SECONDS = 6.0
MIN_PUBLICATION_SECONDS = 1.5
# How much longer than the top of its range a part may take while other work has the cores.
BUSY_SLOWDOWN = 3
_BUSY_SLOWDOWN_OF_A_GPU = 1.25  # which only waits a little longer for its host


_BOOT_RANGE = Span(1, 0.5, 2)


class PhaseTime(Document):
    phase: Phase
    seconds: Span | None  # None where there is no rate
    is_measured: bool


class Forecast(Document):
    phases: tuple[PhaseTime, ...]
    once: dict[Part, Span]  # the parts that have a rate
    first_step: Span
    boot: Span = Span()  # the share of start-up that is a node's launch
    busy_seconds: float = 0  # what a busy machine may add to the top of the range
    # For a run that samples: the length that it goes by, and the top of a usual step's range.
    replies: ReplyLength | None = omitted_at(None)
    step: dict[Part, float] = omitted_at({})

    @property
    def total(self) -> Span | None:
        known = [phase.seconds for phase in self.phases if phase.seconds is not None]
        return Span().plus(*known) if len(known) == len(self.phases) else None

    @property
    def reference(self) -> Span | None:
        """Returns the time to score the rows for the reference, if the run has that to do."""
        return span if (span := self._of(Part.REFERENCE)).expected else None

    @property
    def least_work(self) -> str:
        """Says what `least_seconds` is the time for."""
        phases = {one.phase for one in self.phases}
        if "publication" in phases:
            start = "start-up, the reference pass" if self.reference else "start-up"
            return f"{start}, one step, a checkpoint and publication"
        if "rollouts" in phases:
            return "start-up and one round of sampling and grading"
        return "start-up and scoring the first rows"

    @property
    def least_seconds(self) -> float:
        """Returns the shortest time that yields a result: all up to step 1, and the reserve."""
        return self._starting.high + self.first_step.high + self.reserve_seconds

    def share_of_steps_in(self, seconds: float) -> float:
        """Returns the share of the steps that a cap should buy. Steps come before other work."""
        if seconds < self.least_seconds:
            return 0
        left = seconds - self._starting.expected - self.reserve_seconds
        training = sum(self._of(part).expected for part in IN_A_STEP)
        return min(left / training, 1) if training else 1

    @property
    def recommended_seconds(self) -> float | None:
        total = self.total
        return total.high + self.busy_seconds + self.reserve_seconds if total else None

    @property
    def reserve_seconds(self) -> float:
        """Returns the time kept back for the last checkpoint, publication and release."""
        return self._of(Part.CHECKPOINT).high + self._publication + self._release

    @property
    def idle_reserve_seconds(self) -> float:
        """Returns the part of the reserve that a run is not expected to use."""
        ending = (Part.CHECKPOINT, Part.PUBLICATION, Part.CLEANUP)
        return self.reserve_seconds - Span().plus(*map(self._of, ending)).expected

    def cap(self, deadline: float, failure: Failure) -> Cap:
        return Cap(
            deadline=deadline,
            failure=failure,
            release_seconds=self._release,
            publication_seconds=self._publication,
            checkpoint_seconds=self._of(Part.CHECKPOINT).high,
            evaluation_seconds=self._of(Part.EVALUATION).expected,
            step_seconds=sum(self.step.values()) or self.first_step.high,
            update_seconds=self.step.get(Part.TRAINING, 0),
        )

    @property
    def _starting(self) -> Span:
        before_steps = (Part.STARTUP, Part.DOWNLOAD, Part.LOAD, Part.REFERENCE)
        return Span().plus(*map(self._of, before_steps))

    @property
    def _publication(self) -> float:
        """Returns the time to publish. An adapter goes to the same place as a checkpoint."""
        saving = (self._of(part).high for part in (Part.PUBLICATION, Part.CHECKPOINT))
        return max(MIN_PUBLICATION_SECONDS, *saving)

    @property
    def _release(self) -> float:
        return max(MIN_RELEASE_SECONDS, self._of(Part.CLEANUP).high)

    def _of(self, part: Part) -> Span:
        return self.once.get(part, Span())


def forecast(
    work: Work,
    rates: Rates | None,
    records: Sequence[TimingRecord],
    download_rate: int | None,
    boot_seconds: float = 0,
    replies: ReplyLength | None = None,
) -> Forecast:
    """Forecasts the work. `download_rate` is None if the weights are at hand, and 0 if unknown."""
    once: dict[Part, Span] = {}
    step: dict[Part, float] = {}
    measured, first_step, boot = set(), Span(), Span()
    work = best_footing(work, records)
    if replies := replies or reply_length(work):
        work = work.with_replies_of(replies.tokens)
    if rates:
        for part in Part:
            if not _is_in(part, work):
                continue
            factor, spread, is_measured = correction(part, work, records, rates)
            if (seconds := modelled_seconds(part, work, rates, download_rate or 0)) is not None:
                once[part] = Span(1, 1 / spread, spread).times(seconds * factor)
            if is_measured:
                measured.add(part)
        boot = _BOOT_RANGE.times(boot_seconds)
        once[Part.STARTUP] = once[Part.STARTUP].plus(boot)
        graded = held_out_grading(work, records, rates)
        if replies:
            by_length, first_step, step = sampled_times(work, replies, records, rates)
            once |= by_length
            if work.grades_rollouts:
                once[Part.EVALUATION] = once[Part.EVALUATION].plus(graded)
            else:  # any graders score only the two rounds of replies that are shown
                starting = starting_graders(work, rates).times(1 / 2)
                once[Part.SAMPLING] = once[Part.SAMPLING].plus(graded, starting)
        else:
            scored, longest = once[Part.SAMPLING], _longest_sampling(work, records, rates)
            rounds = 1 if work.scored_rows else 2
            starting = starting_graders(work, rates).times(1 / rounds)
            once[Part.SAMPLING] = scored._replace(high=max(scored.high, longest)).plus(
                graded, starting
            )
            if training := work.training.seconds(work.execution, rates):  # none may be left
                share = work.first_step.seconds(work.execution, rates) / training
                first_step = once[Part.TRAINING].times(share)
            if rows := work.scored_rows:  # whose first group is the least that gives a result
                share = min(ROWS_PACKED_TOGETHER / rows, 1)
                first_step = once[Part.EVALUATION].plus(scored, graded).times(share).plus(starting)

    def phase_time(phase: Phase, counts: dict[Part, int]) -> PhaseTime:
        spans = [once[part].times(count) for part, count in counts.items() if part in once]
        seconds = Span().plus(*spans) if len(spans) == len(counts) else None
        return PhaseTime(phase=phase, seconds=seconds, is_measured=measured >= counts.keys())

    *stepping, saving = (once.get(one, Span()).expected for one in (*IN_A_STEP, Part.CHECKPOINT))
    intervals = sum(stepping) / seconds_between_checkpoints(saving)
    phases = _phases(work, intervals, must_download=download_rate is not None)
    return Forecast(
        phases=tuple(phase_time(phase, counts) for phase, counts in phases.items()),
        once=once,
        first_step=first_step,
        boot=boot,
        replies=replies,
        step=step,
        busy_seconds=sum(
            (_busy_slowdown(part, work) - 1) * once[part].high * count
            for counts in phases.values()
            for part, count in counts.items()
            if part in once
        )
        - (BUSY_SLOWDOWN - 1) * boot.high,
    )


def _is_in(part: Part, work: Work) -> bool:
    match part:
        case Part.REFERENCE:
            return bool(work.reference.tokens)
        case Part.ROLLOUT | Part.GRADING:
            return bool(work.rollouts)
        case Part.CHECKPOINT | Part.PUBLICATION:
            return work.trains
        case _:
            return True


def _longest_sampling(work: Work, records: Sequence[TimingRecord], rates: Rates) -> float:
    """Returns the longest round of replies, at the pace of past evaluations.

    Past replies cannot give the pace, since their length is unknown.
    """
    factor, spread, _ = correction(Part.EVALUATION, work, records, rates)
    return seconds_of(work.longest_sampling, work, rates) * factor * spread


def _busy_slowdown(part: Part, work: Work) -> float:
    if part is Part.DOWNLOAD:
        return 1
    is_on_a_gpu = work.execution.device == "cuda" and part in ON_THE_DEVICE
    return _BUSY_SLOWDOWN_OF_A_GPU if is_on_a_gpu else BUSY_SLOWDOWN


def seconds_by_phase(record: TimingRecord) -> dict[Phase, float]:
    """Returns what an attempt took, in the phases of its forecast."""
    phases = _phases(record.work, 0, must_download=True)
    planned = {part: sum(counts.get(part, 0) for counts in phases.values()) for part in Part}
    return {
        phase: sum(
            record.parts[part].seconds * count / planned[part]
            for part, count in counts.items()
            if part in record.parts
        )
        for phase, counts in phases.items()
    }


def _phases(work: Work, intervals: float, *, must_download: bool) -> dict[Phase, dict[Part, int]]:
    """Counts how often each phase does each part, leaving out the phases that do nothing.

    `intervals` says how many times the steps last from one timed checkpoint to the next.
    """
    scores, samples = int(work.evaluation.tokens > 0), int(work.sampling.tokens > 0)
    checkpoints, trains = int(intervals) + 1, int(work.trains)
    before = int(not work.scored_rows)  # an evaluation measures only once
    rolls_out = int(work.rounds > 0)
    if work.checkpoint_every:
        checkpoints = math.ceil(work.steps / work.checkpoint_every)
    # Each validation may be the best so far, and so be saved.
    phases: dict[Phase, dict[Part, int]] = {
        "startup": {Part.STARTUP: 1},
        "backbone_materialization": {Part.DOWNLOAD: int(must_download), Part.LOAD: 1},
        "baseline_evaluation": {
            Part.REFERENCE: int(work.reference.tokens > 0),
            Part.EVALUATION: scores * before,
            Part.SAMPLING: samples * before,
        },
        "rollouts": {Part.ROLLOUT: rolls_out, Part.GRADING: rolls_out * work.grades_rollouts},
        "optimization": {Part.TRAINING: trains},
        "checkpointing": {Part.CHECKPOINT: min(checkpoints + work.validations, work.steps)},
        "final_evaluation": {Part.EVALUATION: scores + work.validations, Part.SAMPLING: samples},
        "publication": {Part.PUBLICATION: trains},
        "cleanup": {Part.CLEANUP: 1},
    }
    return {
        phase: done
        for phase, counts in phases.items()
        if (done := {part: count for part, count in counts.items() if count})
    }
