"""`millpond check`, which runs on this machine or, from the light client, on the service."""

from typing import Annotated

from rich.text import Text

from millpond.cli.flags import DataFlags, option, with_data_flags
from millpond.cli.local.train import check_here
from millpond.cli.remote import connect, upload_inputs
from millpond.cli.terminal import REFUSED, Terminal, literal
from millpond.installation import is_light_client
from millpond_platform.common.text import counted
from millpond_platform.results.data_report import PreferenceCounts, Report, ShownText, Summary
from millpond_platform.results.sources import source_lines
from millpond_platform.spec.methods import METHODS, MethodName

_BAR_WIDTH = 30


@with_data_flags(is_check=True)
def check(
    terminal: Terminal,
    flags: DataFlags,
    show: Annotated[int, option("N", "Show what is trained on in the first N rows.", min=0)] = 0,
) -> int:
    """Read and tokenize the data, and report every bad row.

    It trains nothing. With only millpond-client installed, it uploads the data, and the service
    checks it.
    """
    if is_light_client():
        client = connect(terminal)
        checked = client.check(show=show, **upload_inputs(client, terminal, flags))
        report, examples = checked.report, checked.examples
    else:
        report, examples = check_here(terminal, flags, show)
    if terminal.as_json:
        terminal.print_json(report.model_dump(mode="json"))
    else:
        _show(terminal, report, examples)
    return REFUSED if report.error else 0


def _show(terminal: Terminal, report: Report, examples: list[ShownText]) -> None:
    # Without colour, brackets mark the trained tokens.
    bracketed = terminal.out.color_system is None or terminal.out.no_color
    for shown in examples:
        terminal.print(_heading(shown, report.method, bracketed), "bold")
        terminal.print(_coloured(shown, bracketed) + "\n")
        if teacher := shown.teacher:
            size, legend = counted(teacher.tokens, "token"), _legend(bracketed)
            terminal.print(f"{shown.place}, teacher: {size}, with its own part {legend}", "bold")
            terminal.print(_coloured(teacher, bracketed) + "\n")
        if shown.for_graders:
            is_graded = METHODS[report.method].is_graded
            use = "the graders" if is_graded else "scoring, if the row is held out"
            terminal.print(f"{shown.place}: for {use}" + " only" * is_graded, "bold")
            terminal.print("".join(f"  {name}: {to}\n" for name, to in shown.for_graders.items()))

    _show_summary(terminal, "Data", report, report.method)
    if report.held_out:
        _show_summary(terminal, "Held-out data", report.held_out, report.method)
        shared = "also" if report.method == "sft" else "with a prompt that is also"
        terminal.print(f"  {report.overlap:,} {shared} in the training files, and not trained on")
    if lines := source_lines(report.sources, report.method):
        terminal.print("\n  ".join(["Sources:", *lines]))
    if report.template_kwargs:
        terminal.print(f"Template variables: {report.template_kwargs}")

    for fault in report.faults:
        terminal.print(f"{fault.places}: {fault.message}", "red")
    if unlisted := report.bad_rows - sum(fault.rows for fault in report.faults):
        terminal.print(f"... and {counted(unlisted, 'more bad row')}", "red")
    if report.error:
        terminal.print_error(report.error.message)
    elif report.bad_rows:
        terminal.print(f"Bad rows left out: {report.bad_rows:,}.")
    else:
        terminal.print("No bad rows.", "green")


def _legend(bracketed: bool) -> str:
    return "between ⟦ and ⟧" if bracketed else "in green"


def _heading(shown: ShownText, method: MethodName, bracketed: bool) -> str:
    name = f"{shown.place}, {shown.label}" if shown.label else shown.place
    size, legend = counted(shown.tokens, "token"), _legend(bracketed)
    if shown.label == "prompt":
        return f"{name}: {size}"
    if method == "opd":
        return f"{name}: {size}, which are all that the student and the teacher see"
    if shown.teacher:
        return f"{name}, student: {size}, which are all that it sees"
    if METHODS[method].samples:
        return f"{name}: {size}, which are all that the policy sees"
    if method == "reward_model":  # the token is named, since it is often a line break
        return f"{name}: {size}, scored at the last, {shown.stretches[-1].text!r} ({legend})"
    return f"{name}: {size}, {shown.trained_tokens:,} trained ({legend})"


def _show_summary(terminal: Terminal, title: str, summary: Summary, method: MethodName) -> None:
    noun = METHODS[method].row
    rows = f"{summary.rows:,} of {counted(summary.rows_read, noun)}"
    if method == "kto":  # where a pair gives two rows
        rows = f"{counted(summary.rows, noun)} from the {summary.rows_read:,} that were read"
    used = "scored" if method == "reward_model" else "trained"
    lines = [
        f"{title}: {'; '.join(summary.shapes)}",
        f"  {rows}, as {counted(summary.examples, 'example')}",
        f"  {counted(summary.tokens, 'token')}, {summary.trained_tokens:,} of them {used}",
        f"  {counted(summary.trimmed_rows, noun)} trimmed, "
        f"{counted(summary.duplicate_rows, 'duplicate')}",
        *(_preference_lines(summary.preferences, noun) if summary.preferences else ()),
    ]
    if summary.answered_rows is not None:  # only the sampled replies are trained
        lines[1:] = [
            f"  {rows}, {summary.answered_rows:,} of them with an expected answer",
            f"  {counted(summary.tokens, 'token')}, {counted(summary.duplicate_rows, 'duplicate')}",
        ]
    if teacher := summary.teacher:
        advice = f", and up to {teacher.advice_room:,} of advice in each" * bool(
            teacher.advice_room
        )
        lines.append(
            f"  {counted(teacher.tokens, 'token')} in the teacher's prompts, "
            f"{teacher.longest:,} in the longest{advice}"
        )
    tallest = max((band.examples for band in summary.lengths), default=1)
    for band in summary.lengths:
        bar = "█" * -(-band.examples * _BAR_WIDTH // tallest)
        lines.append(f"  up to {band.up_to:>6,} tokens {band.examples:>8,} {bar}")
    terminal.print("\n".join(lines))


def _preference_lines(counts: PreferenceCounts, noun: str) -> list[str]:
    replies = "1 reply" if counts.cut_replies == 1 else f"{counts.cut_replies:,} replies"
    lines = [
        f"  {replies} cut",
        f"  Left out: {counted(counts.equal_rows, noun)} with equal replies, "
        f"{counts.equal_once_cut_rows:,} equal once cut, {counts.tied_rows:,} tied",
    ]
    if counts.true_rows is not None:
        lines.append(f"  {counts.true_rows:,} true and {counts.false_rows:,} false")
    return lines


def _coloured(shown: ShownText, bracketed: bool) -> Text:
    text = Text()
    for words, trained in shown.stretches:
        marked = f"⟦{words}⟧" if trained and bracketed else words
        text += literal(marked, "green" if trained else "dim")
    return text
