"""Says beforehand how wide a run's intervals will be, where it has too few rows to tell much."""

from millpond_platform.common.messages import say
from millpond_platform.common.text import counted
from millpond_platform.results.scores import loss_reach, share, share_change
from millpond_platform.spec.plan import Plan

ENOUGH_FOR_A_RATE = 100  # which is then known within 10 points
_ENOUGH_FOR_A_LOSS = 10
_MORE_ROWS = "Give more held-out rows with {--eval}."


def too_few_rows(plan: Plan, replies: int, replies_wanted: int) -> str | None:
    """Returns a note on the widest of the run's intervals, or None if all can tell something."""
    rows = plan.held_out.rows
    if plan.samples and not (plan.is_graded or replies_wanted):
        return say("With {--samples} 0, this method has no held-out loss.")
    if 0 < replies < ENOUGH_FOR_A_RATE:
        is_limited = replies == replies_wanted and rows >= ENOUGH_FOR_A_RATE
        fix = "Raise {--samples}." if is_limited else "Give more with {--eval} and {--samples}."
        noun = "true held-out row" if plan.method == "kto" else "held-out row"
        width = _width(replies, "a pass rate")
        return f"Replies are scored on only {counted(replies, noun)}, so {width} " + say(fix)
    if plan.samples or not rows:
        return None
    few = f"Only {counted(rows, 'row')} {'is' if rows == 1 else 'are'} held out, so "
    if plan.method != "sft" and rows < ENOUGH_FOR_A_RATE:
        return f"{few}{_width(rows, 'the accuracy')} " + say(_MORE_ROWS)
    if rows == 1:
        return f"{few}the change in loss will have no interval. " + say(_MORE_ROWS)
    if rows < _ENOUGH_FOR_A_LOSS:
        return (
            f"{few}the change in loss will be uncertain by {loss_reach(rows):.2g} times its "
            "standard deviation over the rows, either way. "
        ) + say(_MORE_ROWS)
    return None


def _width(rows: int, figure: str) -> str:
    half = [0.5] * rows
    reach, change = share(half).high - 0.5, share_change(half, half).high
    return (
        f"{figure} will be uncertain by up to {100 * reach:.0f} points either way, and a change "
        f"of under {100 * change:.0f} points may be chance."
    )
