"""Shows a sweep: what its jobs will cost, and how they are doing."""

from collections.abc import Callable

from millpond.cli import job_view
from millpond.cli.cost_view import model_and_rows
from millpond.cli.score_view import show_comparison
from millpond.cli.terminal import Terminal, literal
from millpond.client import Client
from millpond.sweeps import Sweep
from millpond_platform.common.errors import InputError
from millpond_platform.common.text import counted
from millpond_platform.common.units import duration, price, usd
from millpond_platform.spec.methods import MethodName
from millpond_platform.spec.sweep import label_of
from millpond_platform.wire.sweeps import QuotedPoint, SweepJob, SweepQuote


def show_quote(terminal: Terminal, quote: SweepQuote, method: MethodName) -> None:
    if terminal.as_json:
        terminal.print_json(quote.model_dump(mode="json"))
        return
    for line in dict.fromkeys(model_and_rows(one.quote, method) for one in quote.jobs):
        terminal.print(line)
    terminal.print()
    header = ["Settings", "Steps", "Offering", "Time", "Cost", "Minimum cap", "Recommended cap"]
    terminal.print_table(header, map(_quoted_row, quote.jobs))
    terminal.print(f"\n{_total(quote)}", "bold")
    if quote.recommended_maximum_usd:
        least, enough = usd(quote.known_minimum_usd), usd(quote.recommended_maximum_usd)
        terminal.print(f"Recommended cap for all of them: {enough}. The minimum cap is {least}.")
    assumptions = (line for one in quote.jobs for line in one.quote.estimate.assumptions)
    terminal.print("\n".join(dict.fromkeys(assumptions)), "dim")


def note_quote(terminal: Terminal, quote: SweepQuote) -> None:
    for one in quote.jobs:
        estimate = one.quote.estimate
        time, cost = duration(estimate.execution_seconds.expected), estimate.cost.expected_usd
        share = f"starting with {usd(one.cap_usd or 0)} of the cap"
        terminal.note(f"{label_of(one.point)}: {time}, {price(cost)}, {share}")
    terminal.note(_total(quote))


def _quoted_row(one: QuotedPoint) -> list[str]:
    estimate, cost = one.quote.estimate, one.quote.estimate.cost
    return [
        label_of(one.point),
        f"{estimate.configuration.groups or 0:,}",
        next(offering.availability_id for offering in one.quote.offerings if offering.is_pick),
        duration(estimate.execution_seconds.expected),
        *map(price, (cost.expected_usd, cost.known_minimum_usd, cost.recommended_maximum_usd)),
    ]


def _total(quote: SweepQuote) -> str:
    jobs = counted(len(quote.jobs), "job")
    if quote.expected_usd is None:
        unknowns = (text for one in quote.jobs for text in one.quote.estimate.unknowns)
        return f"The total of the {jobs} cannot be estimated. {' '.join(dict.fromkeys(unknowns))}"
    time = duration(quote.expected_seconds)
    return f"Estimate for {jobs}: {usd(quote.expected_usd)}, and {time} one after another."


def show_sweep(terminal: Terminal, sweep: Sweep) -> None:
    detail = sweep.detail
    if terminal.as_json:
        own = {"name", "point", "cap_usd"}
        jobs = [one.job.model_dump() | one.model_dump(include=own) for one in detail.jobs]
        terminal.print_json(detail.model_dump() | {"jobs": jobs})
        return
    facts = {
        "Sweep": f"{sweep.id}  {detail.name}",
        "Spend": f"{usd(detail.spend_usd)}, under a cap of {usd(detail.maximum_spend_usd)}",
        "Next": f"millpond {'compare' if detail.has_ended else 'status'} {sweep.id}",
    }
    for label, text in facts.items():
        terminal.print(literal(f"{label:<10}", "bold") + literal(text, "not bold"))
    terminal.print()
    header = ["Job", "Settings", "State", "Steps", "Spend", "Cap", ""]
    terminal.print_table(header, map(_job_row, detail.jobs))


def _job_row(one: SweepJob) -> list[str]:
    job, steps = one.job, one.job.rollout_progress
    return [
        job.id,
        label_of(one.point) or one.name,
        job.state,
        f"{steps.groups_completed:,}/{steps.groups_target:,}",
        usd(job.accrued_spend_usd),
        "" if job.state.is_terminal else usd(one.cap_usd),
        (job.terminal_reason or "").partition(":")[0] if job.state == "failed" else "",
    ]


def show_submitted(
    terminal: Terminal,
    client: Client,
    sweep: Sweep,
    follow: Callable[[str], object] | None,
) -> int:
    """Shows a new sweep, or ranks it after following each job. Returns the exit status."""
    terminal.note(f"Submitted {sweep.id}. Rank its jobs with: millpond compare {sweep.id}")
    if follow:
        try:
            for number, one in enumerate(sweep.detail.jobs, 1):
                terminal.note(f"\nJob {number} of {len(sweep)}: {one.job.id}  {one.name}")
                follow(one.job.id)
        except KeyboardInterrupt:
            terminal.note(f"`millpond cancel {sweep.id}` ends the whole sweep.")
            raise
        sweep = client.describe_sweep(sweep)
        if not terminal.as_json:
            try:
                show_comparison(terminal, client.compare(sweep))
                return job_view.exit_status(sweep)
            except InputError as error:
                terminal.note(str(error))
    show_sweep(terminal, sweep)
    return job_view.exit_status(sweep)
