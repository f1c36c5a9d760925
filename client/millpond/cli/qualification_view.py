"""Shows what a qualification found, and what the full run would then cost."""

from millpond.cli.score_view import PROMPT_TAIL, show_text
from millpond.cli.terminal import Terminal
from millpond_platform.common.documents import Document
from millpond_platform.common.text import counted
from millpond_platform.common.units import duration, usd
from millpond_platform.results.highlights import contrasts, grader_errors
from millpond_platform.results.rollouts import GradedReply, Qualification
from millpond_platform.spec.methods import MethodName

CANNOT_LEARN = 3  # the exit status

_GROUPS_SHOWN, _ERRORS_SHOWN = 2, 5
_MAX_CHARACTERS = 600


class Span(Document):
    expected: float
    low: float
    high: float


class FullRun(Document):
    """The estimate of the run that was qualified, at the length of the replies that were seen."""

    reply_tokens: int
    steps: int
    seconds: Span | None  # None if it cannot be estimated
    usd: Span | None


def exit_status(found: Qualification) -> int:
    return 0 if found.can_learn else CANNOT_LEARN


def show_qualification(terminal: Terminal, found: Qualification) -> None:
    for group, best, worst in contrasts(found.rollout)[:_GROUPS_SHOWN]:
        terminal.print()
        cut = "..." * (len(group.prompt) > PROMPT_TAIL)
        show_text(terminal, "Prompt", cut + group.prompt[-PROMPT_TAIL:], "dim")
        _show_reply(terminal, "Best" if worst else "Reply", best, "green" if worst else "")
        if worst:
            _show_reply(terminal, "Worst", worst, "yellow")
    terminal.print()
    header = [f"{found.replies:,} replies to {counted(found.groups, 'prompt')}", ""]
    terminal.print_table(header, _figures(found))
    errors = grader_errors(found.rollout)
    for message, count in errors[:_ERRORS_SHOWN]:
        terminal.print(f"  {count:,} x {_shortened(' '.join(message.split()))}", "red")
    if others := errors[_ERRORS_SHOWN:]:
        terminal.print(f"  and {counted(len(others), 'other message')}", "red")
    terminal.print(f"\n{found.verdict}", "bold green" if found.can_learn else "bold red")


def show_full_run(terminal: Terminal, run: FullRun, method: MethodName) -> None:
    what = f"{counted(run.steps, 'step')}, with replies of {counted(run.reply_tokens, 'token')}"
    if time := run.seconds:
        estimate = f"{duration(time.expected)} ({duration(time.low)} to {duration(time.high)})"
        if (cost := run.usd) and cost.high:
            estimate += f", {usd(cost.expected)} ({usd(cost.low)} to {usd(cost.high)})"
        terminal.print(f"\nThe full run, of {what}: {estimate}.")
    else:
        terminal.print(f"\nThe time of the full run, of {what}, cannot be estimated.")
    flags = f"--method {method} --reply-tokens {run.reply_tokens}"
    terminal.print(f"To price it at that length, give `train` or `submit`: {flags}")


def _figures(found: Qualification) -> list[list[str]]:
    def part(count: int, whole: int) -> str:
        return f"{count:,} of {whole:,} ({count / whole:.0%})"

    mean = "none was given" if found.mean_reward is None else f"{found.mean_reward:.3f}"
    sampling, grading = duration(found.sampling_seconds), duration(found.grading_seconds)
    return [
        *([] if found.pass_rate is None else [["Pass rate", f"{found.pass_rate:.0%}"]]),
        ["Mean reward", mean],
        ["Groups with no signal", part(found.groups_without_signal, found.groups)],
        ["Mean reply length", counted(found.reply_tokens, "token")],
        ["Replies cut off", part(found.cut_replies, found.replies)],
        ["Time", f"{sampling} to sample, {grading} to grade"],
        ["Grader errors", part(found.grader_errors, found.replies)],
    ]


def _show_reply(terminal: Terminal, label: str, reply: GradedReply, style: str) -> None:
    mark = "no reward" if reply.reward is None else f"{reply.reward:.3g}"
    mark += ", cut off" * reply.is_cut
    show_text(terminal, label, f"[{mark}] {_shortened(reply.text)}", style)


def _shortened(text: str) -> str:
    """Keeps both ends, since a reply's answer and an error's cause come last."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
