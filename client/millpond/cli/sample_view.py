"""Shows held-out replies, from before and after training."""

from collections.abc import Iterable

from rich.text import Text

from millpond.cli.terminal import Terminal, literal
from millpond_platform.runs.result import Sample

_PROMPT_TAIL = 300


def show_samples(terminal: Terminal, samples: Iterable[Sample]) -> None:
    for sample in samples:
        terminal.out.print()
        cut = "..." * (len(sample.prompt) > _PROMPT_TAIL)
        for label, text, style in [
            ("Prompt", cut + sample.prompt[-_PROMPT_TAIL:], "dim"),
            ("Wanted", sample.expected, ""),
            ("Before", sample.before, "yellow"),
            ("After", sample.after, "green"),
        ]:
            line = literal(" ".join(text.split("\n")).strip(), style)
            terminal.out.print(Text.assemble((f"{label:<7}", "bold"), line))
