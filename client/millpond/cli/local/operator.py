"""The operator's commands. They work on the database itself, and need no key."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from millpond.cli.flags import HourlyUsd, option, require_amount, switch
from millpond.cli.terminal import Terminal
from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import InputError, ServiceError
from millpond_platform.common.units import assumed_price, microdollars, usd
from millpond_platform.results.usage import Period, TeamSpend, Usage

if TYPE_CHECKING:
    from millpond_platform.scheduler.service import Service
    from millpond_platform.store.database import Database
    from millpond_platform.store.tables import KeyRow

_DEFAULT = "default"
_MAX_KEY_DAYS = 36_500
_EXAMPLE = "millpond submit DATA --model HuggingFaceTB/SmolLM2-135M-Instruct --max-usd 1 --wait"


def _open_database() -> "Database":
    from millpond_platform.store.database import Database
    from millpond_platform.system.settings import ServiceSettings

    database = Database(ServiceSettings.read().database)
    database.upgrade()
    return database


def serve(
    terminal: Terminal,
    host: Annotated[
        str, option("HOST", "The address to listen on. On a network, use a TLS proxy.")
    ] = "127.0.0.1",
    port: Annotated[int, option("PORT", "The port to listen on.", min=1, max=65_535)] = 8000,
    hourly_usd: HourlyUsd = None,
    local_model: Annotated[
        list[str] | None, option("NAME=FOLDER", "Let jobs use this model. May be repeated.")
    ] = None,
    ray_address: Annotated[
        str | None,
        option(
            "ADDRESS",
            "Join this Ray cluster instead of starting one. [default: $RAY_ADDRESS]",
            envvar="RAY_ADDRESS",
        ),
    ] = None,
    cluster: Annotated[
        Path | None, option("FILE", "The hardware to offer: an autoscaler file, or a RayCluster.")
    ] = None,
) -> None:
    """Run the service, until SIGINT or SIGTERM."""
    from millpond_platform.scheduler.service import Service
    from millpond_platform.store.keys import list_keys
    from millpond_platform.system.settings import ServiceSettings
    from millpond_serve.launch.service import Listening, first_key, serve_until_signalled

    given = {"hourly_usd": hourly_usd, "local_models": local_model, "cluster": cluster}
    service = Service(ServiceSettings.read(**given))

    def announce(listening: Listening) -> None:
        key = first_key(service.database, terminal.out.file, as_json=terminal.as_json)
        lines = [
            f"Millpond is ready at {listening.url}, with its routes at {listening.url}/docs",
            f"Its console is {listening.url}/console",
        ]
        lines += _about_prices(service)
        if listening.dashboard:
            token = f"its token is in {listening.token_file}"
            lines += [f"Ray's dashboard is {listening.dashboard}; {token}"]
        if key:
            lines += [
                "\nHere is a first key, which is not shown again. In another terminal:\n",
                f"  export MILLPOND_URL={shlex.quote(listening.url)} MILLPOND_API_KEY={key}",
                f"  {_EXAMPLE}\n",
            ]
        elif not list_keys(service.database):
            lines += [f"For a first key, run: millpond keys create --team {_DEFAULT} --operator"]
        if terminal.as_json:
            terminal.print_json(
                {"url": listening.url, "key": key, "dashboard": listening.dashboard}
            )
        else:
            terminal.print("\n".join(lines))

    serve_until_signalled(service, host, port, ray_address, terminal, announce)


def _about_prices(service: "Service") -> list[str]:
    from millpond_platform.scheduler.service import read_inventory

    try:
        with service.database.reading() as session:
            unpriced = [one for one in read_inventory(session).offerings if one.is_at_going_rate]
    except ServiceError:  # the hardware is not known yet, and each estimate says so too
        return []
    lines = [assumed_price(one.id, one.hourly_rate) for one in unpriced]
    how = "the label millpond.io/hourly-usd" if any(o.pool for o in unpriced) else "--hourly-usd"
    return [*lines, f"Set your own with {how}; 0 is free."] if lines else []


def read_usage(period: Period) -> Usage:
    """Returns every team's spend, from the database."""
    from millpond_platform.scheduler.usage import usage

    with _open_database().reading() as session:
        return usage(session, None, period)


def balance_of(team: TeamSpend) -> str:
    if team.balance_usd is None:
        return "no limit"
    return f"a balance of {usd(team.balance_usd)}, of which {usd(team.held_usd)} is reserved"


def balance(
    terminal: Terminal,
    team: Annotated[str, option("TEAM", "The team whose balance it is.")],
    amount: Annotated[float | None, option("USD", "Set the balance.", "--set", min=0)] = None,
    more: Annotated[float | None, option("USD", "Add to the balance.", "--add", min=0)] = None,
    unlimited: Annotated[bool, switch("--unlimited", "Remove the limit.")] = False,
) -> None:
    """Show or change what a team may still spend."""
    from millpond_platform.scheduler import ledger
    from millpond_platform.scheduler.usage import usage
    from millpond_platform.store.keys import require_name

    given = [one for one in (amount, more) if one is not None]
    if len(given) + unlimited > 1:
        raise InputError("Give only one of --set, --add and --unlimited.")
    require_name("--team", team)
    require_amount("--set" if more is None else "--add", next(iter(given), None))
    with _open_database().writing() as session:
        ledger.require_known_team(session, team)
        if given or unlimited:
            micro = None if unlimited else microdollars(given[0])
            ledger.change_balance(session, team, micro, adding=more is not None)
        [spend] = usage(session, team).teams
    if terminal.as_json:
        terminal.print_json(spend.model_dump(exclude={"users"}))
    else:
        terminal.print(f"{team}: {balance_of(spend)}")


def create(
    terminal: Terminal,
    team: Annotated[str, option("TEAM", "The team, whose members share jobs, files and projects.")],
    user: Annotated[str, option("USER", "The user who holds the key.")] = _DEFAULT,
    operator: Annotated[
        bool, switch("--operator", "Let the key see and manage every team's jobs and spend.")
    ] = False,
    expires_in_days: Annotated[
        float | None, option("DAYS", "When the key stops working. [default: never]")
    ] = None,
) -> None:
    """Create a key, and print it once."""
    from millpond_platform.store.keys import Caller, create_key

    if expires_in_days is not None and not 0 < expires_in_days <= _MAX_KEY_DAYS:
        raise InputError(
            f"--expires-in-days is {expires_in_days:g}. Give more than 0 and up to "
            f"{_MAX_KEY_DAYS:,}, or leave it out for a key that does not expire."
        )
    expires_at = expires_in_days and time.time() + expires_in_days * 86_400
    secret, row = create_key(_open_database(), Caller(team, user, operator), expires_at)
    if terminal.as_json:
        terminal.print_json({"key": secret} | _described(row))
    else:
        until = f", until {timestamp(expires_at)[:19]}Z" if expires_at else ""
        terminal.note(f"{row.id}, for {user} of the team {team}{until}. It is not shown again:")
        terminal.print(secret)


def list_all(terminal: Terminal) -> None:
    """List the keys, without their secrets."""
    from millpond_platform.store.keys import list_keys

    described = list(map(_described, list_keys(_open_database())))
    if terminal.as_json:
        terminal.print_json({"keys": described})
    else:
        header = ["Key", "Team", "User", "Operator", "Created", "Expires", "Revoked"]
        shown = {True: "yes", False: "", None: ""}
        terminal.print_table(header, ([shown.get(v, v) for v in one.values()] for one in described))


def revoke(
    terminal: Terminal,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key, or its id.")],
) -> None:
    """Revoke a key. The jobs that it submitted keep running."""
    from millpond_platform.store.keys import revoke_key

    row = revoke_key(_open_database(), key.strip())
    if terminal.as_json:
        terminal.print_json(_described(row))
    else:
        terminal.note(f"Revoked {row.id}, of {row.user} in the team {row.team}.")


def _described(row: "KeyRow") -> dict[str, Any]:
    return {
        "id": row.id,
        "teamId": row.team,
        "userId": row.user,
        "operator": row.is_operator,
        "createdAt": timestamp(row.created_at),
        "expiresAt": row.expires_at and timestamp(row.expires_at),
        "revokedAt": row.revoked_at and timestamp(row.revoked_at),
    }
