"""Shows whether training helped: replies before and after, scores, and runs beside each other."""

from rich.text import Text

from millpond.cli.terminal import Terminal, literal
from millpond_platform.common.text import counted
from millpond_platform.results.result import TABLE_HEADER, Result
from millpond_platform.results.standings import FIGURE_NAMES, Comparison, table_of
from millpond_platform.spec.methods import METHODS

PROMPT_TAIL = 300
_MAX_SAMPLES_SHOWN = 5


def show_text(terminal: Terminal, label: str, text: str, style: str = "") -> None:
    """Shows a prompt or a reply on one line, so that it cannot pass for a line of the report."""
    line = literal(" ".join(text.split("\n")).strip(), style)
    terminal.print(Text.assemble((f"{label:<9}", "bold"), line))


def show_samples(terminal: Terminal, result: Result) -> None:
    for sample in result.samples[:_MAX_SAMPLES_SHOWN]:
        terminal.print()
        cut = "..." * (len(sample.prompt) > PROMPT_TAIL)
        show_text(terminal, "Prompt", cut + sample.prompt[-PROMPT_TAIL:], "dim")
        if sample.expected or not (sample.reward or METHODS[result.method].samples):
            show_text(terminal, "Expected", sample.expected)
        for side, style in (("before", "yellow"), ("after", "green")):
            text = getattr(sample, side)
            if sample.reward:
                given = getattr(sample.reward, side)
                text = f"[{'no reward' if given is None else format(given, '.3g')}] {text}"
            show_text(terminal, side.capitalize(), text, style)
    if len(result.samples) > _MAX_SAMPLES_SHOWN:
        terminal.print(f"\nresult.json has all {len(result.samples):,} replies.", "dim")


def show_scores(terminal: Terminal, result: Result, *, is_full: bool) -> None:
    if rows := result.table():
        terminal.print()
        terminal.print_table(TABLE_HEADER, rows)
        if result.final_loss is not None and (meaning := METHODS[result.method].held_out_loss):
            terminal.print(f"The loss is {meaning}.", "dim")
    if result.published_step and result.published_step < result.steps:
        published = "model" if is_full else "adapter"
        terminal.print(f"The {published} is from step {result.published_step:,}.")
    elif result.best_checkpoint and result.best_step != result.published_step:
        if result.best_reward is None:
            which = "a lower" if result.published_step else "the lowest held-out"
            best = f"Step {result.best_step:,} had {which} loss, {result.best_loss:.4f}"
        elif result.best_reward == result.reward_at(result.published_step):
            return  # rewards often tie, and the earlier step then counts as the best
        else:
            which = "a higher" if result.published_step else "the highest held-out"
            best = f"Step {result.best_step:,} had {which} reward, {result.best_reward:.3f}"
        terminal.print(f"{best}. Its checkpoint is kept, and can be published.")


def show_comparison(terminal: Terminal, ranking: Comparison) -> None:
    runs = ranking.runs
    header, *lines = table_of(ranking)
    terminal.print_table(header, lines)
    rows = counted(ranking.held_out_rows, f"held-out {METHODS[runs[0].method].row}")
    summary = f"\nRanked by {FIGURE_NAMES[ranking.by].lower()}, on the same {rows}."
    others = [run for run in runs if run.place and run.place > 1]
    close = [
        run.name for run in others if not (run.behind_first and run.behind_first.excludes_zero)
    ]
    if close:
        summary += f" The first is not significantly better than {', '.join(close)}."
    terminal.print(summary)
    if ranking.note:
        terminal.print(ranking.note)
