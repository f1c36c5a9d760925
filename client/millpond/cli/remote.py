"""The commands that talk to a service."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from millpond.cli import cost_view, job_view, sweep_view
from millpond.cli.flags import (
    DataFlags,
    Gpu,
    MaxSeconds,
    Mlflow,
    Wandb,
    option,
    require_amount,
    switch,
    with_data_flags,
)
from millpond.cli.help import COSTS, HARDWARE
from millpond.cli.terminal import Terminal
from millpond.cli.trackers import trackers_of
from millpond.client import Client
from millpond.drafting import parent_settings
from millpond.graders import with_graders_read
from millpond.sweeps import sweep_named
from millpond.tracking.job_feed import JobFeed
from millpond.uploads import upload_paths
from millpond_platform.common.errors import InputError
from millpond_platform.spec.recovery import MAX_SECONDS
from millpond_platform.wire.openai.files import File
from millpond_platform.wire.openpond.estimate import Estimate

JobId = Annotated[
    str, typer.Argument(metavar="JOB", help="The job's name, its id, or the start of its id.")
]
JobOrSweep = Annotated[
    str,
    typer.Argument(metavar="JOB", help="A job's name, or a job's or a sweep's id or its start."),
]
Wait = Annotated[bool, switch("--wait", "Show the job's progress until it ends.")]
Reuse = Annotated[
    str | None, option("JOB", "Run only on the machine that ran that job.", under=HARDWARE)
]
Objective = Annotated[
    str | None,
    option(
        "fast|balanced|economical",
        "How the service chooses the GPU type. [default: balanced]",
        under=HARDWARE,
    ),
]


class _CommandClient(Client):
    def _reword(self, message: str) -> str:
        return message  # which names the flags


def connect(terminal: Terminal) -> Client:
    return terminal.enter_context(_CommandClient(on_note=terminal.note))


def upload_inputs(client: Client, terminal: Terminal, flags: DataFlags) -> dict[str, Any]:
    """Uploads the data, and returns it and the recipe as arguments for the client."""
    parent = None if flags.parent is None else parent_settings(client, flags.parent)
    arguments: dict[str, Any] = {
        "recipe": flags.submitted_recipe(terminal, parent),
        "resume_from": flags.parent,
    }
    with_graders_read(arguments)  # which refuses a reward model's folder before any upload

    def upload(file: Path) -> File:
        terminal.status(f"Uploading {file.name}")
        return client.upload(file)

    uploaded = upload_paths(upload, terminal.note, flags.fetch(terminal))
    arguments |= zip(("data", "held_out", "kept_out"), uploaded, strict=True)
    terminal.status("Checking the data")
    return arguments


@with_data_flags(sweeps=True)
def estimate(
    terminal: Terminal,
    flags: DataFlags,
    gpu: Gpu = None,
    objective: Objective = None,
    reuse: Reuse = None,
) -> None:
    """Estimate the time and cost of a job or a sweep, without starting it."""
    client = connect(terminal)
    arguments = upload_inputs(client, terminal, flags)
    arguments |= {"gpu": gpu, "objective": objective, "reuse": reuse}
    if flags.grid:
        quoted = client.quote_sweep(grid=flags.grid, **arguments)
        sweep_view.show_quote(terminal, quoted, arguments["recipe"]["method"])
        return
    quote = client.quote(**arguments)
    if terminal.as_json:
        terminal.print_json(quote.estimate.wire() | quote.model_dump(include={"sources"}))
    else:
        cost_view.show_quote(terminal, quote, arguments["recipe"]["method"])


@with_data_flags(sweeps=True)
def submit(
    terminal: Terminal,
    flags: DataFlags,
    max_usd: Annotated[
        float, option("USD", "The spending cap, shared by a sweep's jobs.", under=COSTS, min=0)
    ],
    max_seconds: MaxSeconds = None,
    retention_days: Annotated[
        int | None,
        option(
            "DAYS",
            "Delete the job's data and outputs this long after it ends. They last at least a day.",
            under=COSTS,
            min=0,
        ),
    ] = None,
    name: Annotated[str | None, option("NAME", "The job's name. [default: the file name]")] = None,
    gpu: Gpu = None,
    objective: Objective = None,
    reuse: Reuse = None,
    wait: Wait = False,
    mlflow: Mlflow = False,
    wandb: Wandb = False,
) -> int:
    """Upload the data, and queue a job or a sweep.

    Several values of numeric settings, as in --lr 1e-4,2e-4 --rank 8,16, make a sweep with a job
    for each combination.
    """
    require_amount("--max-usd", max_usd)
    if (mlflow or wandb) and not wait:
        raise InputError(
            "It is this command that sends the metrics to a tracker. Add --wait, or run "
            "`millpond track` once the job is queued."
        )
    client = connect(terminal)
    trackers = trackers_of(terminal, mlflow=mlflow, wandb=wandb)

    def show_estimate(estimate: Estimate) -> None:
        terminal.note(cost_view.summary(estimate))

    arguments = upload_inputs(client, terminal, flags)
    arguments |= {"max_seconds": max_seconds, "name": name, "gpu": gpu, "objective": objective}
    arguments |= {"max_usd": max_usd, "retention_days": retention_days, "reuse": reuse}
    if flags.grid:
        on_quote = partial(sweep_view.note_quote, terminal)
        sweep = client.sweep(grid=flags.grid, on_quote=on_quote, **arguments)
        for job in sweep:
            trackers.follow(JobFeed(client, job.id))
        follow = partial(job_view.follow, terminal, client) if wait else None
        return sweep_view.show_submitted(terminal, client, sweep, follow)
    job = client.submit(on_estimate=show_estimate, **arguments)
    trackers.follow(JobFeed(client, job.id))
    return job_view.show_submitted(terminal, client, job, wait=wait)


def recover(
    terminal: Terminal,
    job_id: JobId,
    max_usd: Annotated[
        float, option("USD", "The most that the new job may cost.", under=COSTS, min=0)
    ],
    max_seconds: Annotated[
        int, option("SECONDS", "The longest that it may take.", under=COSTS, min=1, max=MAX_SECONDS)
    ] = MAX_SECONDS,
    checkpoint: Annotated[
        str | None, option("ID|best", "The checkpoint to start from. [default: the last]")
    ] = None,
    evaluation_only: Annotated[
        bool, switch("--evaluation-only", "Evaluate and publish the checkpoint without training.")
    ] = False,
    evaluation_gpu: Annotated[
        str | None, option("GPU_TYPE", "Another GPU type to use, with --evaluation-only.")
    ] = None,
    wait: Wait = False,
) -> int:
    """Start a new job that resumes from a job's checkpoint."""
    require_amount("--max-usd", max_usd)
    client = connect(terminal)
    job = client.recover(
        job_id,
        max_usd=max_usd,
        max_seconds=max_seconds,
        checkpoint=checkpoint,
        evaluation_only=evaluation_only,
        evaluation_gpu=evaluation_gpu,
    )
    return job_view.show_submitted(terminal, client, job, wait=wait)


def jobs(
    terminal: Terminal,
    limit: Annotated[int, option("N", "The most jobs to list.", min=1)] = 50,
    all_teams: Annotated[
        bool, switch("--all-teams", "List every team's jobs, with an operator's key.")
    ] = False,
) -> None:
    """List your team's jobs, newest first."""
    found = connect(terminal).jobs(all_teams=all_teams)
    job_view.show_jobs(terminal, list(islice(found, limit + 1)), limit, with_teams=all_teams)


def status(terminal: Terminal, job_id: JobOrSweep) -> None:
    """Show a job's state, progress, cost and scores, or a sweep's jobs."""
    client = connect(terminal)
    if sweep := sweep_named(client, job_id):
        sweep_view.show_sweep(terminal, sweep)
    else:
        job_view.show_job(terminal, client, client.job(job_id))


def logs(
    terminal: Terminal,
    job_id: JobId,
    follow: Annotated[
        bool, switch("--follow", "Print new lines until the job ends.", "-f")
    ] = False,
) -> None:
    """Print a job's log."""
    client = connect(terminal)
    batches = (lines for _, lines in client.watch(job_id)) if follow else [client.logs(job_id)]
    lines = (line for batch in batches for line in batch)
    if terminal.as_json:
        terminal.print_json({"logs": [line.model_dump() for line in lines]})
    for line in lines:
        style = {"warning": "yellow", "error": "red"}.get(line.level, "")
        terminal.print(f"{line.created_at[:19]}Z  {line.message}", style)
        if terminal.stdout.is_unread:
            break


def cancel(
    terminal: Terminal,
    job_id: JobOrSweep,
    all_teams: Annotated[
        bool, switch("--all-teams", "Take any team's job by its id, with an operator's key.")
    ] = False,
) -> None:
    """End a job now, keeping a checkpoint but publishing nothing."""
    client = connect(terminal)
    if not all_teams and (sweep := sweep_named(client, job_id)):
        sweep_view.show_sweep(terminal, client.cancel_sweep(sweep))
        return
    job = client.cancel(job_id, all_teams=all_teams)
    if all_teams and not terminal.as_json:  # the rest of another team's job cannot be read
        terminal.print(f"{job.id}, of the team {job.team_id}, is {job.state}.")
    else:
        job_view.show_job(terminal, client, job)


def stop(terminal: Terminal, job_id: JobOrSweep) -> None:
    """End a job after its current step, and publish its adapter or model."""
    client = connect(terminal)
    if sweep := sweep_named(client, job_id):
        sweep_view.show_sweep(terminal, client.stop_sweep(sweep))
    else:
        job_view.show_job(terminal, client, client.stop(job_id))


def gpus(terminal: Terminal) -> None:
    """List the hardware that the service offers."""
    catalog = connect(terminal).gpus()
    if terminal.as_json:
        terminal.print_json(catalog.model_dump())
    else:
        cost_view.show_catalog(terminal, catalog)
