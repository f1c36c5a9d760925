"""Models how long each part of a job takes, and corrects that by what finished jobs took.

A job's record holds its work and its times, and never a ratio. So it carries over to other data,
lengths, ranks and models, and a new probe of the rates cannot put it out of step.
"""

import math
import statistics
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from millpond_platform.common.documents import Document
from millpond_platform.packing.fast_paths import GPU_PATHS
from millpond_platform.planning.load import Load
from millpond_platform.planning.work import Work
from millpond_platform.pricing.grading_time import seconds_to_grade, seconds_to_start_graders
from millpond_platform.spec.execution import Rates
from millpond_platform.spec.flags import omitted_at

# Starting and ending are imports and process launches, so they are in `interpreter_seconds`.
# The rest is Ray's polling and handshakes, which a faster processor does not shorten.
_STARTUP_WAIT_SECONDS, _CLEANUP_WAIT_SECONDS = 5, 1
_STARTUP_UNITS, _LOAD_UNITS, _SAVE_UNITS, _CLEANUP_UNITS = 1.15e8, 2.0e7, 1.0e6, 1.0e7
_BUILD_UNITS = 2.0e8  # of one GPU path's kernels, on a cold cache; a guess until a job has run
_SECOND_WORKER_STARTUP = 1.2
_STORAGE_BYTES_PER_SECOND = 400e6
_HUB_BYTES_PER_PARAMETER = 2
# What a rehearsal does not see. Ray's processes take about 6% of the cores' time, the products'
# kernels for each new shape 4%, and the first step must get its memory from the system.
_SLOWER_THAN_REHEARSED, _FRESH_BYTES_PER_SECOND = 1.1, 2e9

CALIBRATION_VERSION = "1"
_UNMEASURED_SPREAD, _UNMEASURED_SPREAD_OF_GRADERS = 2.0, 4.0
_MIN_SHARE_AFTER_STARTING = 0.1  # of a qualification's time for grading
_MIN_DEVIATION = 0.15  # in logarithms; what one more run is assumed to differ by
_DEVIATION_BY_DISTANCE = 0.08
_MAX_EXCESS = math.log(4)
_Z_90 = 1.645


class Part(StrEnum):
    STARTUP = "startup"
    DOWNLOAD = "download"
    LOAD = "load"
    REFERENCE = "reference"
    EVALUATION = "evaluation"
    SAMPLING = "sampling"
    ROLLOUT = "rollout"  # the sampling in the steps
    GRADING = "grading"  # of those replies
    TRAINING = "training"
    CHECKPOINT = "checkpoint"
    PUBLICATION = "publication"
    CLEANUP = "cleanup"


ON_THE_DEVICE = (Part.REFERENCE, Part.EVALUATION, Part.SAMPLING, Part.ROLLOUT, Part.TRAINING)
IN_A_STEP = (Part.ROLLOUT, Part.GRADING, Part.TRAINING)


def modelled_seconds(part: Part, work: Work, rates: Rates, download_rate: int) -> float | None:
    """Returns the part's time before calibration, or None where there is no rate to go by."""
    weight_bytes = work.parameters * _HUB_BYTES_PER_PARAMETER
    both_bytes = weight_bytes + work.teacher_parameters * _HUB_BYTES_PER_PARAMETER
    unit = rates.interpreter_seconds

    # A checkpoint is read whole to verify it, before any of it is used.
    verifying = work.checkpoint_bytes / _STORAGE_BYTES_PER_SECOND

    def saving(size: int) -> float:
        return _SAVE_UNITS * unit + 3 * size / _STORAGE_BYTES_PER_SECOND  # gather, hash and write

    match part:
        case Part.STARTUP:
            alone = _STARTUP_WAIT_SECONDS + _STARTUP_UNITS * unit
            return alone * _SECOND_WORKER_STARTUP ** (work.execution.workers - 1)
        case Part.DOWNLOAD:
            missing = both_bytes - work.parameters_at_hand * _HUB_BYTES_PER_PARAMETER
            return missing / download_rate if download_rate else None
        case Part.LOAD:
            building = _BUILD_UNITS * unit * len(GPU_PATHS & {*work.execution.fast_paths})
            # On a GPU the largest micro-batches are tried, which takes about as long as a step.
            trial = seconds_of(work.first_step, work, rates) * (work.execution.device == "cuda")
            reading = 4 * both_bytes / _STORAGE_BYTES_PER_SECOND
            restoring = 2 * verifying * work.is_resumed
            return _LOAD_UNITS * unit + building + reading + trial + restoring
        case Part.REFERENCE:
            return seconds_of(work.reference, work, rates)
        case Part.EVALUATION:
            return seconds_of(work.evaluation, work, rates)
        case Part.SAMPLING:
            return seconds_of(work.sampling, work, rates)
        case Part.ROLLOUT:
            sampling = work.rollouts.at(work.reply_tokens).sampling if work.rollouts else Load()
            return seconds_of(sampling, work, rates) * work.rounds
        case Part.GRADING:
            replies = work.rollouts.replies if work.rollouts and work.grades_rollouts else 0
            return seconds_to_grade(replies * work.rounds, work, rates)
        case Part.TRAINING:
            fresh = work.execution.predicted_peak_bytes if work.pace and work.steps else 0
            stepping = seconds_of(work.training, work, rates, is_training=True)
            return stepping + fresh / _FRESH_BYTES_PER_SECOND
        case Part.CHECKPOINT:
            return saving(work.checkpoint_bytes)
        case Part.PUBLICATION if work.is_full:
            # The base model is loaded again, and takes the checkpoint's fp32 weights.
            reading = (weight_bytes + 4 * work.parameters) / _STORAGE_BYTES_PER_SECOND
            return verifying + reading + saving(work.parameters * work.execution.value_bytes)
        case Part.PUBLICATION:
            return saving(4 * work.adapter_parameters)
        case Part.CLEANUP:
            return _CLEANUP_WAIT_SECONDS + _CLEANUP_UNITS * unit


def seconds_of(load: Load, work: Work, rates: Rates, *, is_training: bool = False) -> float:
    if work.pace:
        alone = work.pace.seconds(load, work.execution, rates, is_training=is_training)
        return alone * _SLOWER_THAN_REHEARSED
    return load.seconds(work.execution, rates)


class Spent(Document):
    seconds: float
    times: float  # that the part was done; for training, the share of the plan


class TimingRecord(Document):
    work: Work
    parts: dict[Part, Spent]
    is_complete: bool
    cut_share: float = omitted_at(0.0)  # of the rollouts' replies

    def of_warm_start(self) -> "TimingRecord":
        """Leaves out what warm workers were spared. An estimate cannot count on any."""
        spared = (Part.STARTUP, Part.DOWNLOAD, Part.LOAD)
        parts = {part: spent for part, spent in self.parts.items() if part not in spared}
        return self.model_copy(update={"parts": parts})


class Correction(NamedTuple):
    factor: float
    spread: float  # the range runs from the expected over this, to the expected times this
    is_measured: bool


def correction(part: Part, work: Work, records: Sequence[TimingRecord], rates: Rates) -> Correction:
    """Returns the factor by which past runs of this kind differed from the model, and its spread.

    Until there is one, other kinds tell how fast the device is, but do not narrow the range.
    """
    if part is Part.EVALUATION and work.samples_to_validate:
        part = Part.ROLLOUT
    if part is Part.SAMPLING and work.rollouts:
        part = Part.ROLLOUT
    if part in ON_THE_DEVICE:
        records = _on_the_footing_of(work, records)
    kind = _kind(part, work)
    own = _fitted(part, work, [one for one in records if _kind(part, one.work) == kind], rates)
    if part is Part.GRADING and not own.is_measured:
        return own._replace(spread=_UNMEASURED_SPREAD_OF_GRADERS)
    if own.is_measured or part not in ON_THE_DEVICE:
        return own
    hint = _fitted(
        Part.TRAINING if part in (Part.REFERENCE, Part.ROLLOUT) else part, work, records, rates
    )
    return Correction(hint.factor, max(hint.spread, _UNMEASURED_SPREAD), is_measured=False)


def _on_the_footing_of(work: Work, records: Sequence[TimingRecord]) -> list[TimingRecord]:
    """Returns the records that can be modelled as this work is: from timed passes, or without."""
    if work.pace:
        return [one for one in records if one.work.pace]
    return [one.model_copy(update={"work": untimed(one.work)}) for one in records]


def untimed(work: Work) -> Work:
    return work.model_copy(update={"pace": None})


def best_footing(work: Work, records: Sequence[TimingRecord]) -> Work:
    """Sets the timed passes aside where only runs that had none have measured this kind."""
    alike = [one.work for one in records if is_same_kind(work, one.work)]
    return untimed(work) if alike and not any(one.pace for one in alike) else work


def is_same_kind(work: Work, other: Work) -> bool:
    return _kind(Part.TRAINING, work) == _kind(Part.TRAINING, other)


def _kind(part: Part, work: Work) -> object:
    """Returns what two runs must have in common, for one's time to measure the other's."""
    match part:
        case Part.TRAINING:
            return work.method, work.is_full, work.execution.offload
        case Part.REFERENCE | Part.EVALUATION:
            return work.method, work.is_full
        case Part.GRADING:
            return work.grading and work.grading.sha256
        case Part.LOAD | Part.SAMPLING | Part.ROLLOUT | Part.CHECKPOINT | Part.PUBLICATION:
            return work.is_full
        case _:
            return None


def _fitted(part: Part, work: Work, records: Sequence[TimingRecord], rates: Rates) -> Correction:
    """Takes a weighted mean of log ratios. A run weighs more the nearer its model is in size."""
    seen = []
    for record in records:
        # A download's time says nothing unless it is known that there was one.
        spent, modelled = record.parts.get(part), modelled_seconds(part, record.work, rates, 0)
        if spent and spent.seconds and spent.times and modelled:
            seconds, distance = spent.seconds, _distance(part, work, record.work)
            if part is Part.GRADING and record.work.is_qualification:
                started = seconds - seconds_to_start_graders(record.work, rates)
                seconds = max(started, seconds * _MIN_SHARE_AFTER_STARTING)
            seen.append((math.log(seconds / (modelled * spent.times)), distance))
    if not seen:
        return Correction(1, _UNMEASURED_SPREAD, is_measured=False)
    # One run that waited for its workers, say, must not skew all later estimates.
    middle = statistics.median_low(ratio for ratio, _ in seen)
    seen = [(min(ratio, middle + _MAX_EXCESS), distance) for ratio, distance in seen]
    weighted = [(ratio, 1 / (1 + distance**2) ** 2) for ratio, distance in seen]
    total = sum(weight for _, weight in weighted)
    mean = sum(ratio * weight for ratio, weight in weighted) / total
    count = total**2 / sum(weight**2 for _, weight in weighted)
    scatter = sum(weight * (ratio - mean) ** 2 for ratio, weight in weighted) / total
    variance = (scatter + _MIN_DEVIATION**2 / count) * (1 + 1 / count)
    variance += (_DEVIATION_BY_DISTANCE * min(distance for _, distance in seen)) ** 2
    spread = math.exp(_Z_90 * max(math.sqrt(variance), _MIN_DEVIATION * 2 / 3))
    return Correction(math.exp(mean), spread, is_measured=True)


def _distance(part: Part, work: Work, other: Work) -> float:
    if part in (Part.STARTUP, Part.GRADING, Part.CLEANUP):
        return 0
    ours, theirs = work.execution, other.execution
    kinds = ("precision", "workers", "zero", "fast_paths")
    differences = sum(getattr(ours, kind) != getattr(theirs, kind) for kind in kinds)
    sizes = [one.parameters + one.teacher_parameters for one in (work, other)]
    return abs(math.log(sizes[0] / sizes[1])) + differences
