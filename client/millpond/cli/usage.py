"""The command that shows what was spent."""

import os
from collections.abc import Iterator
from typing import Annotated

from millpond.cli.flags import option, switch
from millpond.cli.local import operator
from millpond.cli.remote import connect
from millpond.cli.terminal import Terminal
from millpond.installation import is_light_client
from millpond_platform.common.errors import InputError
from millpond_platform.common.units import duration, usd
from millpond_platform.results.usage import Period, TeamSpend, UncoveredKind, UncoveredSpend, Usage

_UNCOVERED: dict[UncoveredKind, str] = {
    "boot": "Boots that no job paid for",
    "idle": "Idle nodes",
    "warm": "Warm workers without a job",
    "waived": "Jobs that were not charged",
}


def usage(
    terminal: Terminal,
    since: Annotated[
        str | None, option("DATE", "The start, such as 2027-01-01. It is UTC unless it has a zone.")
    ] = None,
    until: Annotated[str | None, option("DATE", "The end, which is not included.")] = None,
    as_csv: Annotated[bool, switch("--csv", "Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show what each team, user and job has spent.

    Without MILLPOND_API_KEY, it reads the database of the service on this machine. The operator
    also sees the idle and boot time that no cap covers.
    """
    if as_csv and terminal.as_json:
        raise InputError("Give only one of --csv and --json.")
    period = Period.of(since, until)
    is_remote = os.environ.get("MILLPOND_API_KEY") or is_light_client()
    found = connect(terminal).usage(since, until) if is_remote else operator.read_usage(period)
    if terminal.as_json:
        terminal.print_json(found.model_dump())
    elif as_csv:
        terminal.stdout.write(found.to_csv())
    else:
        _show(terminal, found)


def _show(terminal: Terminal, found: Usage) -> None:
    bounds = {"from": found.since, "before": found.until}
    if words := [f"{word} {at[:19].replace('T', ' ')} UTC" for word, at in bounds.items() if at]:
        terminal.print(f"Spend {' and '.join(words)}\n")
    rows = (row for team in found.teams for row in _spend_rows(team))
    terminal.print_table(["Team", "User", "Job", "Spend", ""], rows)
    if found.uncovered:
        total = usd(round(sum(one.spend_usd for one in found.uncovered), 6))
        terminal.print()
        terminal.print_table(
            ["No cap covers", "Offering", "Time", "Cost"],
            [*map(_uncovered_row, found.uncovered), ["In all", "", "", total]],
        )


def _spend_rows(team: TeamSpend) -> Iterator[list[str]]:
    yield [team.team_id, "", "", usd(team.spend_usd), operator.balance_of(team)]
    for user in team.users:
        yield ["", user.user_id, "", usd(user.spend_usd), ""]
        for job in user.jobs:
            yield ["", "", job.job_id, usd(job.spend_usd), f"{job.state}: {job.name}"]


def _uncovered_row(one: UncoveredSpend) -> list[str]:
    return [_UNCOVERED[one.kind], one.availability_id, duration(one.seconds), usd(one.spend_usd)]
