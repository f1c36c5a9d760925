"""Says how long a run's replies are expected to be, and what that makes of its steps' time."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from millpond_platform.common.documents import Document
from millpond_platform.common.messages import say
from millpond_platform.common.text import counted
from millpond_platform.planning.work import Work
from millpond_platform.pricing.grading_time import seconds_to_grade, seconds_to_start_graders
from millpond_platform.pricing.span import Span
from millpond_platform.pricing.timing import (
    IN_A_STEP,
    Part,
    TimingRecord,
    correction,
    modelled_seconds,
)
from millpond_platform.spec.execution import Rates

_DRIFT = 1.5  # of a known mean length, as the policy learns
_LEAST_SHARE_OF_THE_LIMIT = 1 / 16
# Of the groups, for the methods that train only those with a signal.
_LEAST_SIGNAL_SHARE = {"grpo": 1 / 4, "sdpo": 1 / 4}


class ReplyLength(Document):
    """The mean length of a run's replies."""

    tokens: float
    limit: int
    source: Literal["given", "past", "limit"]

    @property
    def span(self) -> Span:
        if self.source == "limit":
            return Span(self.tokens, max(1, self.limit * _LEAST_SHARE_OF_THE_LIMIT), self.limit)
        return Span(
            self.tokens, max(1, self.tokens / _DRIFT), min(self.tokens * _DRIFT, self.limit)
        )

    @property
    def assumption(self) -> str:
        reason = {
            "given": say("as {--reply-tokens} says."),
            "past": "going by your team's last job on this model and data.",
            "limit": say(
                "which is half of {--max-new-tokens}. To narrow the range, give "
                "{--reply-tokens}, which `millpond qualify` measures for a run with rewards."
            ),
        }[self.source]
        return say(
            "Replies are taken to average {tokens} ({low:,.0f} to {high:,.0f}), {reason}",
            tokens=counted(round(self.tokens), "token"),
            low=self.span.low,
            high=self.span.high,
            reason=reason,
        )


def reply_length(work: Work, past: Iterable[TimingRecord] = ()) -> ReplyLength | None:
    """Returns None for a run that does not sample. `past` is the team's own, the latest first."""
    if not (own := work.rollouts):
        return None
    if own.given_tokens:
        return ReplyLength(tokens=min(own.given_tokens, own.limit), limit=own.limit, source="given")
    for record in past:
        if (earlier := record.work.rollouts) and earlier.subject == own.subject:
            # The replies that a lower limit cut off may use any of the further room.
            further = record.cut_share * max(own.limit - earlier.limit, 0) / 2
            tokens = min(record.work.reply_tokens + further, own.limit)
            return ReplyLength(tokens=tokens, limit=own.limit, source="past")
    return ReplyLength(tokens=max(1, own.limit / 2), limit=own.limit, source="limit")


class SampledTimes(NamedTuple):
    once: dict[Part, Span]  # the parts whose time follows from the replies
    first_step: Span
    step: dict[Part, float]  # the top of the range, for one of the usual length


def sampled_times(
    work: Work, length: ReplyLength, records: Sequence[TimingRecord], rates: Rates
) -> SampledTimes:
    """Times the steps. The first one may always reach the limit, whatever length is expected."""
    expected, low, high = length.span
    works = [
        work.with_replies_of(expected),
        work.with_replies_of(low, _LEAST_SIGNAL_SHARE.get(work.method, 1)),
        work.with_replies_of(high),
    ]

    def span(part: Part, works: Sequence[Work]) -> Span:
        factor, spread, _ = correction(part, work, records, rates)
        middle, least, most = (modelled_seconds(part, one, rates, 0) or 0 for one in works)
        return Span(middle, least / spread, most * spread).times(factor)

    once = {part: span(part, works) for part in (Part.EVALUATION, Part.SAMPLING)}
    first_step, step = Span(), {}
    for part in IN_A_STEP:
        whole = span(part, works)
        usual = whole.times(1 / max(work.rounds, 1))
        longest = max(usual.high, span(part, [work.longest_first_step()] * 3).high)
        once[part] = whole._replace(high=whole.high + longest - usual.high)
        first_step, step[part] = first_step.plus(usual._replace(high=longest)), usual.high
    starting = starting_graders(work, rates).times(work.rounds > 0 and work.grades_rollouts)
    once[Part.GRADING] = once[Part.GRADING].plus(starting)
    return SampledTimes(once, first_step.plus(starting), step)


def starting_graders(work: Work, rates: Rates) -> Span:
    return Span(1, 1 / 2, 2).times(seconds_to_start_graders(work, rates))


def held_out_grading(work: Work, records: Sequence[TimingRecord], rates: Rates) -> Span:
    """Returns the time to grade one round of held-out replies."""
    factor, spread, _ = correction(Part.GRADING, work, records, rates)
    seconds = seconds_to_grade(work.grading.held_out_replies if work.grading else 0, work, rates)
    return Span(1, 1 / spread, spread).times(seconds * factor)
