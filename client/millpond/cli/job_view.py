"""Shows the service's jobs."""

from contextlib import suppress
from datetime import datetime
from functools import partial

from millpond.cli.qualification_view import show_qualification
from millpond.cli.score_view import show_samples, show_scores
from millpond.cli.scoreboard_view import show_scoreboard
from millpond.cli.terminal import FAILED, Terminal, literal
from millpond.client import Client
from millpond_platform.common.errors import InputError, ServiceError
from millpond_platform.common.units import duration, phase_name, price, usd
from millpond_platform.results.job import State
from millpond_platform.results.result import Result
from millpond_platform.results.scoreboard import Entry, scoreboard
from millpond_platform.results.sources import source_lines
from millpond_platform.spec.methods import METHODS
from millpond_platform.wire.native import NamedJob
from millpond_platform.wire.openpond.job import Job, JobPage


def follow(terminal: Terminal, client: Client, job_id: str) -> Job:
    try:
        for job, lines in client.watch(job_id):
            for line in lines:
                terminal.note(line.message)
            steps = job.rollout_progress
            if terminal.is_interactive:
                detail = f"{_steps(job)}  {usd(job.accrued_spend_usd)}"
                with suppress(ServiceError):  # `watch` decides how long an outage may last
                    if (left := client.describe(job_id).seconds_left) is not None:
                        detail += f"  {duration(left)} left"
                terminal.bar(_phase(job), steps.groups_completed, steps.groups_target, detail)
    except KeyboardInterrupt:
        terminal.note(f"The job is still running. `millpond cancel {job_id}` ends it.")
        raise
    return job


def result_of(client: Client, job_id: str) -> Result | None:
    with suppress(InputError):  # it has no result, or may not export it
        return client.result(job_id)
    return None


def show_job(terminal: Terminal, client: Client, job: Job, *, with_samples: bool = False) -> None:
    detail = client.describe(job.id)
    if terminal.as_json:
        terminal.print_json(job.model_dump() | detail.model_dump(include={"sources"}))
        return
    facts = {
        "Job": f"{job.id}  {detail.name}",
        "Model": detail.model,
        "Sweep": detail.sweep_id,
        "Method": detail.title,
        "Data": ("\n" + " " * 10).join(source_lines(detail.sources, detail.method)),
        "Teacher": detail.recipe.get("millpond", {}).get("teacher"),
        "State": _state(job),
        "Rows" if detail.is_evaluation else "Steps": _steps(job),
        "Spend": f"{usd(job.accrued_spend_usd)}, under a cap of {usd(detail.cap_usd)}",
        "Time": duration(detail.billed_seconds) + ("" if detail.waived_usd else " billed"),
        "Left": None if detail.seconds_left is None else f"about {duration(detail.seconds_left)}",
        "Estimate": f"{duration(detail.estimated_seconds)}, {price(detail.estimated_usd)}",
        "Reason": job.terminal_reason,
        "Note": " ".join(detail.remarks),
        "Next": None if job.state.is_terminal else f"millpond logs {job.id} --follow",
    }
    result = result_of(client, job.id)
    if detail.recipe.get("millpond", {}).get("qualifyGroups"):
        facts |= {"Method": f"{facts['Method']}, a qualification", "Steps": None}
        facts["State"] = job.state if job.state.is_terminal else facts["State"]
    if result and result.scoring and result.scoring.rows:
        facts["Next"] = f"millpond download {job.id} --out DIR"
    if with_samples and result and result.samples:
        show_samples(terminal, result)
        terminal.print()
    for output in client.outputs(job.id).outputs if job.state.is_terminal else ():
        before, after = output.metadata.get("baselineLoss"), output.metadata.get("finalLoss")
        if not result and before is not None and after is not None:
            facts["Loss"] = f"{before:.4f} before and {after:.4f} after, on held-out rows"
        if output.kind in ("adapter", "scorer"):
            facts["Next"] = f"millpond download {job.id} --out DIR"
        if output.kind == "checkpoint" and job.state != State.SUCCEEDED:
            facts["Recover"] = f"millpond recover {job.id} --max-usd X"
    if detail.is_model_deleted:
        facts |= {"Weights": "deleted", "Next": None, "Recover": None}
    for label in sorted(facts, key=lambda label: label == "Next"):
        if text := facts[label]:
            terminal.print(literal(f"{label:<10}", "bold") + literal(text, "not bold"))
    if any(one.actual for one in detail.phases):
        terminal.print()
        name_of = partial(phase_name, has_reference=METHODS[detail.method].has_reference)
        rows = (
            [name_of(one.phase), duration(one.estimated), duration(one.actual)]
            for one in detail.phases
        )
        terminal.print_table(["Phase", "Estimated", "Actual"], rows)
    if result and result.qualification:
        show_qualification(terminal, result.qualification)
    elif result and (found := result.scoring):
        show_scoreboard(terminal, scoreboard([Entry(found.subject, found)]))
    elif result:
        show_scores(terminal, result, is_full=detail.is_full)


def show_jobs(
    terminal: Terminal, found: list[NamedJob], limit: int, *, with_teams: bool = False
) -> None:
    listed, has_more = found[:limit], len(found) > limit
    if terminal.as_json:
        cursor = listed[-1].job.id if has_more else None
        page = JobPage(jobs=[named.job for named in listed], next_cursor=cursor)
        terminal.print_json(page.model_dump())
    elif listed:
        rows = [({"Team": one.job.team_id} if with_teams else {}) | _row(one) for one in listed]
        terminal.print_table(list(rows[0]), (list(row.values()) for row in rows))
        if has_more:
            terminal.note("There are more jobs. Raise --limit to see them.")
    else:
        terminal.note("Your team has no jobs yet. Start one with `millpond submit`.")


def _row(named: NamedJob) -> dict[str, str]:
    job = named.job
    place = f" #{job.queue.position}" if job.queue and job.queue.position else ""
    return {
        "Job": job.id,
        "Name": named.name,
        "Method": named.title,
        "Model": named.model or "",
        "User": named.user_id,
        "State": job.state + place,
        "Steps": _steps(job) + " rows" * named.is_evaluation,
        "Loss": "" if named.loss is None else f"{named.loss:.4f}",
        "Spend": usd(job.accrued_spend_usd),
        "Submitted": f"{datetime.fromisoformat(job.created_at).astimezone():%Y-%m-%d %H:%M}",
    }


def _state(job: Job) -> str:
    if not job.state.is_terminal:
        return f"{job.state}: {_phase(job)}"
    steps, has_trained = job.rollout_progress, not (job.recovery and job.recovery.mode)
    is_short = has_trained and steps.groups_completed < steps.groups_target
    return f"{job.state}: stopped early" if job.state is State.SUCCEEDED and is_short else job.state


def _phase(job: Job) -> str:
    if job.state is State.QUEUED and job.queue and job.queue.position:
        return f"Number {job.queue.position:,} in the queue"
    return job.phase


def _steps(job: Job) -> str:
    return f"{job.rollout_progress.groups_completed:,}/{job.rollout_progress.groups_target:,}"


def show_submitted(terminal: Terminal, client: Client, job: Job, *, wait: bool) -> int:
    """Shows a new job, to its end if `wait`, and returns the command's exit status."""
    terminal.note(f"Submitted {job.id}.")
    if wait:
        job = follow(terminal, client, job.id)
    show_job(terminal, client, job, with_samples=wait)
    return exit_status([job])


def exit_status(jobs: list[Job]) -> int:
    return FAILED if {job.state for job in jobs} & {State.FAILED, State.CANCELLED} else 0
