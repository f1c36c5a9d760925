"""The commands that train on this machine, and the local half of `millpond check`."""

import shutil
import tempfile
from typing import Annotated, Literal

import typer

from millpond.cli.flags import (
    DataFlags,
    Gpu,
    HourlyUsd,
    MaxSeconds,
    MaxUsd,
    Mlflow,
    Wandb,
    option,
    with_data_flags,
)
from millpond.cli.help import HARDWARE
from millpond.cli.terminal import Terminal
from millpond_platform.common.errors import InputError
from millpond_platform.results.data_report import Report, ShownText


def check_here(terminal: Terminal, flags: DataFlags, show: int) -> tuple[Report, list[ShownText]]:
    from millpond.cli.local.folders import recipe_and_parent

    recipe, parent = recipe_and_parent(terminal, flags)  # a bad flag is refused before slow imports

    from millpond_platform.planning.check import check_graders, check_with_parent, report
    from millpond_platform.system.settings import Settings

    checked = check_with_parent(recipe, flags.fetch(terminal), parent, Settings.read(), terminal)
    check_graders(checked, terminal, is_sandboxed=False)
    found = report(checked, show=show)
    return found, found.decoded(checked.tokenizer.tokenizer)


@with_data_flags()
def train(
    terminal: Terminal,
    flags: DataFlags,
    out: Annotated[str, option("DIR", "The run folder: a new path, or a bucket.")],
    gpu: Gpu = None,
    max_usd: MaxUsd = None,
    max_seconds: MaxSeconds = None,
    hourly_usd: HourlyUsd = None,
    mlflow: Mlflow = False,
    wandb: Wandb = False,
) -> int:
    """Train an adapter or a whole model on this machine, without a service.

    It starts its own Ray cluster. Under `ray job submit`, it uses that cluster instead.
    """
    return _run(
        terminal, flags, out, gpu, max_usd, max_seconds, hourly_usd, mlflow=mlflow, wandb=wandb
    )


def qualify_here(
    terminal: Terminal,
    flags: DataFlags,
    out: str | None,
    gpu: str | None,
    max_usd: float | None,
    max_seconds: int | None,
    hourly_usd: float | None,
) -> int:
    """Runs a qualification. A temporary folder outlives only a failure, whose log it holds."""
    from millpond_platform.runs.folder import RunFolder
    from millpond_train.cluster.connect import is_submitted

    if out is not None:
        return _run(terminal, flags, out, gpu, max_usd, max_seconds, hourly_usd)
    if is_submitted():
        raise InputError("On a cluster, give --out a folder that every node shares, or a bucket.")
    folder = RunFolder(scratch := tempfile.mkdtemp(prefix="millpond-qualify-"))
    try:
        return _run(terminal, flags, scratch, gpu, max_usd, max_seconds, hourly_usd)
    finally:
        if not ((result := folder.result()) and result.error):
            shutil.rmtree(scratch, ignore_errors=True)


def _run(
    terminal: Terminal,
    flags: DataFlags,
    out: str,
    gpu: str | None,
    max_usd: float | None,
    max_seconds: int | None,
    hourly_usd: float | None,
    *,
    mlflow: bool = False,
    wandb: bool = False,
) -> int:
    from millpond.cli.local.folders import recipe_and_parent
    from millpond.cli.local.run_view import LocalCaps, RunView
    from millpond_platform.runs.folder import RunFolder
    from millpond_platform.system.settings import Settings

    recipe, parent = recipe_and_parent(terminal, flags)
    settings = Settings.read(hourly_usd=hourly_usd)
    caps, folder = LocalCaps(terminal, settings, max_usd, max_seconds), RunFolder(out)
    folder.check_is_free()
    view = RunView(terminal, folder, caps, mlflow=mlflow, wandb=wandb)
    data = flags.fetch(terminal)
    terminal.status("Reading the model's tokenizer")

    from millpond_train.cluster import launch

    result = launch.train(recipe, data, parent, folder, gpu, settings, terminal, view)
    return view.finish(result)


def resume(
    terminal: Terminal,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The --out of `millpond train`.")],
    workers: Annotated[
        int | None,
        option(
            "1|2",
            "The number of GPUs, or of CPU processes. [default: as before]",
            under=HARDWARE,
            min=1,
            max=2,
        ),
    ] = None,
    gpu: Gpu = None,
    max_usd: MaxUsd = None,
    max_seconds: MaxSeconds = None,
    hourly_usd: HourlyUsd = None,
    publish: Annotated[
        Literal["last", "best"] | None,
        option("last|best", "The checkpoint to publish. A finished run is published again."),
    ] = None,
    mlflow: Mlflow = False,
    wandb: Wandb = False,
) -> int:
    """Resume a run from its last complete checkpoint."""
    from millpond.cli.local.run_view import LocalCaps, RunView
    from millpond_platform.runs.folder import RunFolder
    from millpond_platform.system.settings import Settings
    from millpond_train.cluster import launch

    run_folder, settings = RunFolder(folder), Settings.read(hourly_usd=hourly_usd)
    caps = LocalCaps(terminal, settings, max_usd, max_seconds)
    view = RunView(terminal, run_folder, caps, mlflow=mlflow, wandb=wandb)
    return view.finish(launch.resume(run_folder, workers, gpu, settings, terminal, view, publish))
