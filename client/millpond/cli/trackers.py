"""Gives a command the trackers that --mlflow and --wandb ask for."""

from collections.abc import Callable
from contextlib import suppress

from millpond.cli.terminal import Terminal
from millpond.tracking.trackers import SECONDS_TO_CLOSE, Trackers


def trackers_of(
    terminal: Terminal,
    *,
    mlflow: bool,
    wandb: bool,
    seconds_to_spare: Callable[[], float] = lambda: SECONDS_TO_CLOSE,
) -> Trackers:
    """Starts the trackers that were asked for. They close once the command has shown its result."""
    trackers = Trackers(terminal.note, mlflow=mlflow, wandb=wandb)

    @terminal.callback
    def close() -> None:
        with suppress(KeyboardInterrupt):  # which only cuts the wait short
            trackers.close_quietly(min(seconds_to_spare(), SECONDS_TO_CLOSE))

    return trackers
