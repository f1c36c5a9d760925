"""The commands that download a job's outputs and compare runs."""

from pathlib import Path
from typing import Annotated

import typer

from millpond.cli.flags import Mlflow, Wandb, option, switch
from millpond.cli.remote import JobId, connect
from millpond.cli.score_view import show_comparison
from millpond.cli.scoreboard_view import show_scoreboard
from millpond.cli.terminal import Terminal
from millpond.cli.track import runs_named
from millpond.cli.trackers import trackers_of
from millpond.client import Client, compared_job
from millpond.installation import require_whole_product
from millpond.parents import is_job
from millpond.tracking.job_feed import JobFeed
from millpond_platform.results import comparison
from millpond_platform.results.scoreboard import entries_of, scoreboard
from millpond_platform.results.standings import RankedBy


def download(
    terminal: Terminal,
    job_id: JobId,
    out: Annotated[Path, option("DIR", "The folder to download to.")],
    tensorboard: Annotated[
        bool, switch("--tensorboard", "Also write the metrics to DIR/tensorboard.")
    ] = False,
    mlflow: Mlflow = False,
    wandb: Wandb = False,
) -> None:
    """Download and verify a job's adapter or model, metrics and result."""
    if tensorboard:
        require_whole_product("--tensorboard", "Or read the same figures in metrics.jsonl.")
    client = connect(terminal)
    job_id = client.resolve(job_id)
    trackers = trackers_of(terminal, mlflow=mlflow, wandb=wandb)
    terminal.status("Downloading")
    paths = client.download(job_id, out)
    if tensorboard:
        from millpond.cli.local.folders import write_tensorboard

        paths.append(write_tensorboard(client, job_id, out.expanduser()))
    trackers.follow(JobFeed(client, job_id))
    if client.describe(job_id).is_evaluation:
        terminal.note("The job is an evaluation. result.json has each row's scores and replies.")
    elif {"adapter", "model"}.isdisjoint(path.name for path in paths):
        terminal.note("The job published no adapter or model. `millpond status` says why.")
    if terminal.as_json:
        terminal.print_json({"jobId": job_id, "paths": list(map(str, paths))})
    else:
        terminal.print("\n".join(map(str, paths)))


def compare(
    terminal: Terminal,
    names: Annotated[
        list[str],
        typer.Argument(metavar="JOB_OR_DIR...", help="Jobs' names or ids, sweeps, or run folders."),
    ],
    by: Annotated[
        RankedBy | None,
        option(
            "METRIC",
            f"What to rank by: {', '.join(comparison.RANKED_BY)}. "
            "[default: reward for GRPO, else loss, or accuracy if the losses cannot be compared]",
        ),
    ] = None,
) -> None:
    """Rank runs that were scored on the same held-out rows.

    It shows each run's difference from the best, with a 95% confidence interval. Evaluations are
    paired with the first instead.
    """
    unique = dict.fromkeys(one for name in names for one in runs_named(name))
    runs = [_compared(name) for name in unique]
    if entries := entries_of(runs, by):
        return show_scoreboard(terminal, scoreboard(entries))
    ranking = comparison.compare(runs, by)
    if terminal.as_json:
        terminal.print_json(ranking.model_dump(mode="json"))
    else:
        show_comparison(terminal, ranking)


def _compared(name: str) -> comparison.ComparedRun:
    if is_job(name):
        with Client() as client:
            return compared_job(client, name)
    require_whole_product(f"Comparing the folder {name}", "Or give its job's id.")
    from millpond.cli.local.folders import compared_folder

    return compared_folder(name)
