"""Shows prices, estimates and spend."""

from millpond.cli.terminal import Terminal
from millpond_platform.common.text import counted
from millpond_platform.common.units import duration, phase_name, price, usd
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.wire.native import Quote, QuotedOffering
from millpond_platform.wire.openpond.catalog import Catalog
from millpond_platform.wire.openpond.estimate import Component, Estimate, Range

_EVIDENCE = {"measured": "earlier runs", "configured_rate": "rates", "unavailable": "nothing"}


def summary(estimate: Estimate) -> str:
    time, cost, wait = estimate.execution_seconds, estimate.cost, estimate.queue_wait_seconds
    if not time.planning_range:
        return f"The total time and cost cannot be estimated. {' '.join(estimate.unknowns)}"
    span = f"{duration(time.planning_range.low)} to {duration(time.planning_range.high)}"
    text = f"Estimate: {duration(time.expected)} ({span})"
    if estimate.gpu.customer_hourly_usd:
        text += f", {price(cost.expected_usd)} ({_between(cost.planning_range_usd)})"
    if wait and wait.expected:
        text += f", after {duration(wait.expected)} in the queue"
    return f"{text}."


def model_and_rows(quote: Quote, method: MethodName) -> str:
    plan = quote.estimate.configuration
    rows = counted(plan.training_rows or 0, METHODS[method].row)
    return f"{plan.model_id}: {rows}, {plan.evaluation_rows:,} held out"


def show_quote(terminal: Terminal, quote: Quote, method: MethodName) -> None:
    estimate, plan, cost = quote.estimate, quote.estimate.configuration, quote.estimate.cost
    terminal.print(f"{model_and_rows(quote, method)}, {counted(plan.groups or 0, 'step')}")
    used = "scored" if method == "reward_model" else "trained"
    terminal.print(
        f"{quote.tokens:,} tokens, of which {quote.computed_tokens:,} are computed and "
        f"{quote.trained_tokens:,} {used}"
    )
    if method == "kto":  # which doubles what `check` counts
        terminal.print("They include each prompt with another row's reply, for the KL estimate")
    if quote.reference_tokens:
        terminal.print(f"{quote.reference_tokens:,} more are computed once, for the reference")
    terminal.print()
    header = ["Offering", "Hardware", "Per hour", "Memory", "Wait", "Time", "Cost", ""]
    terminal.print_table(header, map(_offering_row, quote.offerings))
    terminal.print()
    header = ["Phase", "Time", "Cost", "Range", "Based on"]
    terminal.print_table(header, (_phase_row(one, method) for one in cost.components))
    terminal.print(f"\n{summary(estimate)}", "bold")
    if estimate.gpu.customer_hourly_usd and cost.recommended_maximum_usd is not None:
        least, enough = usd(cost.known_minimum_usd), usd(cost.recommended_maximum_usd)
        terminal.print(f"Recommended cap: {enough}. The minimum cap is {least}.")
    terminal.print("\n".join(estimate.assumptions), "dim")


def _offering_row(one: QuotedOffering) -> list[str]:
    known = [one.availability_id, f"{one.gpu_count} x {one.gpu_type}", usd(one.hourly_usd)]
    if one.peak_memory_bytes is None:
        return [*known, "does not fit", "", "", "", one.reason or ""]
    figures = [duration(one.wait_seconds), duration(one.seconds), price(one.usd)]
    remark = "<- the pick" if one.is_pick else one.reason or ""
    return [*known, f"fits, in {one.peak_memory_bytes / 2**30:.1f} GiB", *figures, remark]


def _phase_row(one: Component, method: MethodName) -> list[str]:
    cost = [price(one.expected_usd), _between(one.planning_range_usd)]
    name = phase_name(one.phase, has_reference=METHODS[method].has_reference)
    return [name, duration(one.expected_seconds), *cost, _EVIDENCE[one.evidence]]


def _between(amounts: Range | None) -> str:
    return f"{usd(amounts.low)} to {usd(amounts.high)}" if amounts else ""


def show_catalog(terminal: Terminal, catalog: Catalog) -> None:
    terminal.print_table(
        ["Offering", "Hardware", "Provider", "Region", "Memory", "Per hour", "Stock"],
        (
            [
                one.availability_id,
                f"{one.gpu_count} x {one.gpu_type}",
                one.provider,
                one.region,
                f"{one.gpu_memory_gb:g} GB",
                usd(one.total_hourly_usd),
                one.stock_status,
            ]
            for one in catalog.offerings
        ),
    )
