"""`millpond track`, which sends the metrics of runs that have already started."""

from pathlib import Path
from typing import Annotated

import typer

from millpond.cli.flags import Mlflow, Wandb
from millpond.cli.terminal import Terminal
from millpond.client import Client
from millpond.installation import require_whole_product
from millpond.job_names import job_or_location
from millpond.parents import is_job
from millpond.sweeps import sweep_named
from millpond.tracking.job_feed import JobFeed
from millpond.tracking.trackers import Feed, Trackers
from millpond_platform.common.errors import InputError
from millpond_platform.spec.sweep import SWEEP_ID_START


def track(
    terminal: Terminal,
    names: Annotated[
        list[str],
        typer.Argument(metavar="JOB_OR_DIR...", help="Jobs' names or ids, sweeps, or run folders."),
    ],
    mlflow: Mlflow = False,
    wandb: Wandb = False,
) -> None:
    """Send runs' metrics to MLflow or W&B, following jobs until they end.

    A tracker gets only what it lacks, so you can stop this command and run it again.
    """
    if not (mlflow or wandb):
        raise InputError("No tracker was named. Give --mlflow, --wandb or both.")
    targets = list(dict.fromkeys(one for name in names for one in runs_named(name)))
    feeds: list[Feed] = [_folder_feed(name) for name in targets if not is_job(name)]
    if job_ids := list(filter(is_job, targets)):
        client = terminal.enter_context(Client())
        feeds += [JobFeed(client, client.job(job_id).id) for job_id in job_ids]
    trackers = Trackers(terminal.note, mlflow=mlflow, wandb=wandb)
    terminal.status("Sending metrics")
    places = trackers.send_all(feeds, lambda: [client.wait(job_id) for job_id in job_ids])
    if terminal.as_json:
        terminal.print_json(places)


def runs_named(name: str) -> list[str]:
    """Returns a sweep's jobs, or else the one job or folder that is meant."""
    if SWEEP_ID_START.fullmatch(name) and not Path(name).is_dir():
        with Client() as client:
            if sweep := sweep_named(client, name):
                return [job.id for job in sweep]
    return [job_or_location(name)]


def _folder_feed(location: str) -> Feed:
    require_whole_product(f"Tracking the folder {location}", "Or give a job's name or id.")
    from millpond.cli.local.folder_feed import FolderFeed

    return FolderFeed.at(location)
