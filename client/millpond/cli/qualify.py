"""`millpond qualify`, which tries a run's model and graders here or on the service."""

from dataclasses import replace
from typing import Annotated, Any

from millpond.cli import cost_view, job_view, qualification_view
from millpond.cli.flags import (
    DataFlags,
    Gpu,
    HourlyUsd,
    MaxSeconds,
    MaxUsd,
    option,
    refuse_any,
    require_amount,
    switch,
    with_data_flags,
)
from millpond.cli.local.train import qualify_here
from millpond.cli.qualification_view import FullRun, Span
from millpond.cli.remote import Objective, Reuse, connect, upload_inputs
from millpond.cli.terminal import FAILED, Terminal
from millpond.client import Client
from millpond.installation import require_whole_product
from millpond_platform.common.errors import InputError
from millpond_platform.spec.run_options import MAX_QUALIFY_GROUPS, QUALIFY_GROUPS
from millpond_platform.wire.openpond.estimate import Range


@with_data_flags()
def qualify(
    terminal: Terminal,
    flags: DataFlags,
    groups: Annotated[
        int, option("N", "The prompts to sample replies to.", min=1, max=MAX_QUALIFY_GROUPS)
    ] = QUALIFY_GROUPS,
    submit: Annotated[
        bool, switch("--submit", "Run it on the service, under --max-usd, and wait for it.")
    ] = False,
    out: Annotated[
        str | None, option("DIR", "A new folder in which to keep every reply and its grade.")
    ] = None,
    gpu: Gpu = None,
    objective: Objective = None,
    reuse: Reuse = None,
    max_usd: MaxUsd = None,
    max_seconds: MaxSeconds = None,
    hourly_usd: HourlyUsd = None,
) -> int:
    """Sample and grade a few groups, and say whether a run can learn from them.

    It takes the flags of `millpond train`, with --method grpo (the default), ppo or sdpo, and
    trains nothing. It exits with 0 if the run can learn, and with 3 if it cannot.
    """
    flags = replace(flags, qualify_groups=groups)
    if not submit:
        refuse_any(
            "qualification", "Add --submit, or leave it out.", objective=objective, reuse=reuse
        )
        require_whole_product("`millpond qualify` on this machine", "Or add --submit.")
        return qualify_here(terminal, flags, out, gpu, max_usd, max_seconds, hourly_usd)
    refuse_any("qualification", "Leave out either it or --submit.", out=out, hourly_usd=hourly_usd)
    if max_usd is None:
        raise InputError("--submit makes a job, which needs a spending cap. Give --max-usd.")
    require_amount("--max-usd", max_usd)
    client = connect(terminal)
    arguments = upload_inputs(client, terminal, flags)
    arguments |= {"gpu": gpu, "objective": objective, "reuse": reuse, "max_seconds": max_seconds}
    job = client.qualify(
        groups=groups,
        max_usd=max_usd,
        on_estimate=lambda estimate: terminal.note(cost_view.summary(estimate)),
        **arguments,
    )
    terminal.note(f"Submitted {job.id}.")
    job = job_view.follow(terminal, client, job.id)
    result = job_view.result_of(client, job.id)
    if not (result and (found := result.qualification)):
        job_view.show_job(terminal, client, job)
        return FAILED
    if not terminal.as_json:
        qualification_view.show_qualification(terminal, found)
    full_run = _full_run(terminal, client, arguments, found.reply_tokens)
    if terminal.as_json:
        more = {"jobId": job.id, "fullRun": full_run and full_run.model_dump()}
        terminal.print_json(result.model_dump(mode="json") | more)
    elif full_run:
        qualification_view.show_full_run(terminal, full_run, result.method)
    return qualification_view.exit_status(found)


def _full_run(
    terminal: Terminal, client: Client, arguments: dict[str, Any], reply_tokens: int
) -> FullRun | None:
    """Prices the run itself. A refusal is only a note, since the qualification is paid for."""
    recipe = arguments["recipe"]
    own = {key: value for key, value in recipe["millpond"].items() if key != "qualifyGroups"}
    changes = {"recipe": recipe | {"millpond": own}, "reply_tokens": reply_tokens}
    # The time limit was the qualification's.
    full: dict[str, Any] = arguments | changes | {"max_seconds": None}
    try:
        estimate = client.estimate(**full)
    except InputError as error:
        terminal.note(f"The full run cannot be priced. {error}")
        return None
    time, cost = estimate.execution_seconds, estimate.cost
    return FullRun(
        reply_tokens=reply_tokens,
        steps=estimate.configuration.groups or 0,
        seconds=_span(time.expected, time.planning_range),
        usd=_span(cost.expected_usd, cost.planning_range_usd),
    )


def _span(expected: float | None, ends: Range | None) -> Span | None:
    if expected is None or not ends:
        return None
    return Span(expected=expected, low=ends.low, high=ends.high)
