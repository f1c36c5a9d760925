"""Reads from an attempt's events what each phase took, and the record that calibrates others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from millpond_platform.planning.work import Work
from millpond_platform.pricing.timing import Part, Spent, TimingRecord
from millpond_platform.results import events
from millpond_platform.spec.execution import Execution

OTHER = "other"  # what no event accounts for, such as the work that a crash cut short
_PHASE_OF_PART = {
    "download": "backbone_materialization",
    "load": "backbone_materialization",
    "reference": "baseline_evaluation",  # the protocol has no phase for it
    "checkpoint": "checkpointing",
    "publication": "publication",
}


class _Rollout(NamedTuple):
    sampling_seconds: float
    grading_seconds: float
    update_seconds: float
    reply_tokens: float
    signal_share: float
    cut_share: float

    @classmethod
    def of(cls, event: events.Event) -> "_Rollout | None":
        match event:
            case events.Stepped(metrics={"samplingSeconds": sampling} as own):
                grading, signal = own["gradingSeconds"], 1 - own.get("noSignalShare", 0)
                update = event.seconds - sampling - grading
                return cls(
                    sampling, grading, update, own["replyTokens"], signal, own["cutOffShare"]
                )
            case events.Qualified(qualification=found):
                seconds = found.sampling_seconds, found.grading_seconds, 0
                return cls(*seconds, found.mean_reply_tokens, 0, found.cut_replies / found.replies)
        return None


def phases_of(
    reported: Iterable[events.Event], started_at: float, ended_at: float
) -> dict[str, float]:
    """Returns the seconds of each phase. They never add up to more than the attempt took."""
    seconds: dict[str, float] = defaultdict(float)
    sampling = 0.0
    for event in reported:
        match event:
            case _ if rollout := _Rollout.of(event):
                seconds["rollouts"] += rollout.sampling_seconds + rollout.grading_seconds
                if rollout.update_seconds:
                    seconds["optimization"] += rollout.update_seconds
            case events.Stepped():
                seconds["optimization"] += event.seconds
            case events.Scored():
                seconds["final_evaluation"] += event.seconds
            case events.Evaluated():
                seconds[_evaluation_at(event.step)] += event.seconds
            case events.Timed(part="sampling"):
                sampling = event.seconds  # of the replies that come next
            case events.Sampled():
                seconds[_evaluation_at(event.step)] += sampling
            case events.Timed():
                seconds[_PHASE_OF_PART[event.part]] += event.seconds
                if event.part == "download":
                    seconds["startup"] = max(event.ended_at - event.seconds - started_at, 0)
                if event.part == "publication":
                    seconds["cleanup"] = max(ended_at - event.ended_at, 0)
    billed, counted = ended_at - started_at, sum(seconds.values())
    if not counted:
        return {"startup": billed}
    return {phase: spent * min(billed / counted, 1) for phase, spent in seconds.items()}


def _evaluation_at(step: int) -> str:
    return "final_evaluation" if step else "baseline_evaluation"


def timing_record_of(
    work: Work,
    reported: Iterable[events.Event],
    started_at: float,
    ended_at: float,
    *,
    is_on_hub: bool,
) -> TimingRecord | None:
    """Records one attempt's times, unless it took no step or did other work than `work`."""
    seconds: dict[Part, float] = defaultdict(float)
    times: dict[Part, float] = defaultdict(float)

    def add(part: Part, spent: float, share: float = 1) -> None:
        seconds[part] += spent
        times[part] += share

    steps, rollouts = 0, []
    for event in reported:
        match event:
            case events.Started() if _passes(event.execution) != _passes(work.execution):
                return None  # it stepped down to fit in memory
            case _ if rollout := _Rollout.of(event):
                steps += 1
                rollouts.append(rollout)
            case events.Evaluated() if work.samples_to_validate:
                pass  # its replies' lengths are unknown, and the rollouts give the sampler's pace
            case events.Timed(part="sampling") if work.grading or work.rollouts:
                pass  # which holds the graders' time too, or replies of unknown lengths
            case events.Stepped():
                steps += 1
                add(Part.TRAINING, event.seconds, event.tokens / work.tokens)
            case events.Evaluated():
                add(Part.EVALUATION, event.seconds)
            case events.Timed(part="download"):
                add(Part.STARTUP, event.ended_at - event.seconds - started_at)
                if is_on_hub:
                    add(Part.DOWNLOAD, event.seconds)
                else:  # the time went on verifying a folder's weights
                    add(Part.LOAD, event.seconds, 0)
            case events.Timed():
                add(Part(event.part), event.seconds, event.share)
                if event.part == "publication":
                    add(Part.CLEANUP, ended_at - event.ended_at)
    parts = {
        part: Spent(seconds=max(spent, 0), times=times[part]) for part, spent in seconds.items()
    }
    is_complete = work.is_qualification or (steps == work.steps and Part.CLEANUP in parts)
    record = TimingRecord(work=work, parts=parts, is_complete=is_complete)
    return _with_rollouts(record, rollouts) if rollouts else record if steps else None


def _with_rollouts(record: TimingRecord, rollouts: Sequence[_Rollout]) -> TimingRecord:
    """Adds their times, and counts the work again for the replies and signals that they had."""
    lengths = [one.reply_tokens for one in rollouts]
    signal_share = fmean((one.signal_share for one in rollouts), lengths)
    work = record.work.with_replies_of(fmean(lengths), signal_share)
    # The first step's graders had to start. A qualification has no other to go by.
    graded = rollouts if work.is_qualification else rollouts[1:]
    seconds = {
        Part.ROLLOUT: [one.sampling_seconds for one in rollouts],
        Part.GRADING: [one.grading_seconds for one in graded],
        Part.TRAINING: [one.update_seconds for one in rollouts],
    }
    parts = record.parts | {
        part: Spent(seconds=max(sum(each), 0), times=len(each) / work.rounds)
        for part, each in seconds.items()
    }
    cut_share = fmean(one.cut_share for one in rollouts)
    return record.model_copy(update={"work": work, "parts": parts, "cut_share": cut_share})


def _passes(execution: Execution) -> tuple[int, int, bool]:
    return execution.token_budget, execution.cache_tokens, execution.activation_checkpointing
