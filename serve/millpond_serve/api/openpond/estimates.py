"""Answers a request for an estimate. It launches nothing, reserves nothing and needs no cap."""

import math
import time
from collections.abc import Iterator
from typing import Any

from millpond_platform.admission.admit import ValidatedJob, require_team
from millpond_platform.admission.estimator import Estimator, caps_of
from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import ConflictError, InputError
from millpond_platform.common.text import counted
from millpond_platform.common.units import assumed_price, cap_for, cost, dollars, duration
from millpond_platform.pricing import timing
from millpond_platform.pricing.forecast import PhaseTime
from millpond_platform.pricing.offerings import SIMULATED, Offering, runtime_hash
from millpond_platform.pricing.options import Option
from millpond_platform.pricing.span import Span
from millpond_platform.pricing.timing import Part
from millpond_platform.scheduler import quota, retention
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import JobRow
from millpond_platform.wire.native import Quote, QuotedOffering
from millpond_platform.wire.openpond.estimate import (
    ConfigurationSource,
    Estimate,
    EstimateRequest,
    PreparationSource,
)
from millpond_platform.wire.openpond.submission import Submission
from millpond_serve.api.fields import fields_named, in_submission
from millpond_serve.api.openpond import preparations, reviews, sealing, submissions


@fields_named(in_submission)
def quote(service: Service, caller: Caller, request: EstimateRequest) -> Quote:
    require_team(caller.team, request.team_id, "teamId")
    return quote_job(service, caller, request, _validated(service, caller.team, request))


def quote_job(
    service: Service, caller: Caller, request: EstimateRequest, validated: ValidatedJob
) -> Quote:
    estimator = validated.estimator(service, caller)
    pick = estimator.ranked(validated.offerings, validated.spec)[0]
    with service.database.reading() as session:
        offerings = read_inventory(session).offerings
    no_room = quota.warnings(service, caller.team, validated.planned)
    return Quote(
        estimate=_estimate(service, request, validated, estimator, pick),
        tokens=pick.work.tokens,
        trained_tokens=pick.work.trained_tokens,
        computed_tokens=round(pick.work.training.tokens),
        reference_tokens=round(pick.work.reference.tokens),
        sources=validated.planned.plan.sources,
        offerings=[_quoted(offering, validated, estimator, pick) for offering in offerings],
        notes=[*validated.notes, *_cap_warnings(validated, pick), *no_room],
    )


def _validated(service: Service, team: str, request: EstimateRequest) -> ValidatedJob:
    source, selection = request.source, request.gpu_selection
    if isinstance(source, ConfigurationSource):
        job = preparations.project_job(service, team, source, source.batch, selection)
        return sealing.validate_and_seal(service, team, *job)[0]
    if isinstance(source, PreparationSource):
        with service.database.reading() as session:
            row = preparations.find_preparation(session, team, source.id, source, "submitted")
            started = owned.first(session, JobRow, team, JobRow.id == row.job_id)
        if started and retention.has_expired(started, time.time()):  # and its graders
            message = f"Retention has deleted the data of its job, {started.id}. Prepare a new one."
            raise ConflictError("data_deleted", message, "source.id")
        submission = Submission.model_validate(row.submission)
    else:
        submission = source.submission
    if selection:
        submission = submission.model_copy(update={"gpu_selection": selection})
    return submissions.validate_submission(service, team, submission)


def _quoted(
    offering: Offering, validated: ValidatedJob, estimator: Estimator, pick: Option
) -> QuotedOffering:
    reason = validated.planned.misfits.get(offering.id)
    option = None if reason else estimator.option(offering)
    if option and offering.id not in [allowed.id for allowed in validated.offerings]:
        is_other_count = offering.gpu_count != pick.offering.gpu_count
        reason = (
            f"It needs {counted(offering.gpu_count, 'worker')}."
            if is_other_count
            else "It was ruled out."
        )
    elif option and not option.is_in_stock:
        reason = "It is out of stock."
    total = option.forecast.total if option else None
    return QuotedOffering(
        availability_id=offering.id,
        gpu_type=offering.gpu_type,
        gpu_count=offering.gpu_count,
        hourly_usd=dollars(offering.hourly_rate),
        fits=option is not None,
        is_pick=offering.id == pick.offering.id,
        peak_memory_bytes=option.work.execution.predicted_peak_bytes if option else None,
        seconds=total.expected if total else None,
        wait_seconds=option.wait.expected if option and option.wait else None,
        usd=dollars(cost(offering.hourly_rate, total.expected)) if total else None,
        reason=reason,
    )


def _cap_warnings(validated: ValidatedJob, pick: Option) -> list[str]:
    allowed = caps_of(validated.spec, validated.planned, pick)
    try:
        warning = allowed._replace(spend_cap=allowed.spend_cap or None).validate(pick.forecast)
    except InputError as error:
        warning = str(error)
    return [warning] if warning else []


def _estimate(
    service: Service,
    request: EstimateRequest,
    validated: ValidatedJob,
    estimator: Estimator,
    option: Option,
) -> Estimate:
    offering, forecast, wait = option.offering, option.forecast, option.wait
    total, records, now = forecast.total, estimator.records[offering.id], time.time()
    review = reviews.new_review(service, request, validated, option, now)
    without_total = "partial" if Part.TRAINING in forecast.once else "insufficient_evidence"
    complete = sum(record.is_complete for record in records)
    return Estimate.model_validate(
        {
            "schemaVersion": "openpond.trainingEstimate.v1",
            "id": review["estimateId"],
            **{key: review[key] for key in ("requestHash", "inputHash", "expiresAt")},
            "teamId": request.team_id,
            "source": request.source_identity(),
            "status": "available" if total else without_total,
            "currency": "USD",
            "createdAt": timestamp(now),
            "estimatorVersion": f"millpond-{timing.CALIBRATION_VERSION}",
            "runtimeVersion": runtime_hash(),
            "pricing": {"version": review["pricingVersion"], "quoteExpiresAt": None},
            "gpu": {
                "requested": validated.spec.hardware.requested,
                "resolved": offering.model_dump(include={"gpu_type", "gpu_count"})
                | {"availabilityId": offering.id},
                "customerHourlyUsd": dollars(offering.hourly_rate),
                "availability": _availability(option),
            },
            "configuration": _configuration(validated, option),
            "cost": _cost(option),
            "executionSeconds": _duration(total),
            "queueWaitSeconds": _duration(wait) if wait else None,
            "calibration": {
                "version": timing.CALIBRATION_VERSION,
                "cohortHash": offering.cohort,
                "completedSamples": complete,
                "partialSamples": len(records) - complete,
                "scope": "authorized_aggregate"
                if service.settings.shared_calibration
                else "workspace",
            },
            "assumptions": list(_assumptions(service, estimator, option)),
            "unknowns": [
                f"{one.phase}: {_why_unknown(one)}" for one in forecast.phases if not one.seconds
            ],
            "review": review,
        }
    )


def _availability(option: Option) -> str:
    if not option.is_in_stock:
        return "unavailable"
    return "unknown" if not option.wait else "limited" if option.wait.high else "available"


def _configuration(validated: ValidatedJob, option: Option) -> dict[str, Any]:
    plan, spec = validated.planned.plan, validated.spec
    return {
        "modelId": validated.planned.recipe.base_model.id[:191],
        "modelRevision": plan.base_model.revision,
        "method": plan.method,
        "loraRank": plan.lora and plan.lora.rank,
        "adapterMode": plan.parent.mode if plan.parent else None,
        "groups": option.work.steps,
        "rolloutConcurrency": option.work.rollouts and option.work.rollouts.concurrency,
        "maxOutputTokens": option.work.sample_tokens,
        "trainingRows": plan.train.rows,
        "evaluationRows": plan.held_out.rows,
        "retentionDays": spec.retention_days or None,  # the reply has no room for 0
        "approvedMaximumUsd": spec.caps.max_usd or None,
    }


def _cost(option: Option) -> dict[str, Any]:
    """Returns the cost by phase. The totals sum whole microdollars, so they add up exactly."""
    forecast, rate = option.forecast, option.offering.hourly_rate
    resource = "gpu" if option.offering.hardware.device == "cuda" else "cpu"
    amounts = [
        Span(*(cost(rate, bound) for bound in one.seconds)) if one.seconds else None
        for one in forecast.phases
    ]
    total = Span().plus(*filter(None, amounts)) if forecast.total else None
    reserve = math.ceil(rate * forecast.reserve_seconds / 3600) if forecast.once else None
    enough = forecast.recommended_seconds
    return {
        **_priced(total),
        "knownMinimumUsd": dollars(cap_for(rate, forecast.least_seconds)),
        "recommendedMaximumUsd": None if enough is None else dollars(cap_for(rate, enough)),
        "minimumCleanupReserveUsd": None if reserve is None else dollars(reserve),
        "components": [
            {
                "phase": one.phase,
                "resource": resource,
                "expectedSeconds": one.seconds.expected if one.seconds else None,
                **_priced(amount),
                "evidence": _evidence(one),
                "reason": None if one.seconds else _why_unknown(one),
            }
            for one, amount in zip(forecast.phases, amounts, strict=True)
        ],
    }


def _priced(amount: Span | None) -> dict[str, Any]:
    shown = _duration(Span(*(dollars(int(bound)) for bound in amount)) if amount else None)
    return {"expectedUsd": shown["expected"], "planningRangeUsd": shown["planningRange"]}


def _duration(span: Span | None) -> dict[str, Any]:
    if span is None:
        return {"expected": None, "planningRange": None}
    return {"expected": span.expected, "planningRange": {"low": span.low, "high": span.high}}


def _evidence(one: PhaseTime) -> str:
    return (
        "unavailable" if not one.seconds else "measured" if one.is_measured else "configured_rate"
    )


def _why_unknown(one: PhaseTime) -> str:
    if one.phase == "backbone_materialization":
        return "There is no rate for fetching and loading the model."
    return "The hardware's rates could not be measured."


def _assumptions(service: Service, estimator: Estimator, option: Option) -> Iterator[str]:
    yield from option.work.adaptation
    yield "The job needs one attempt, and no other work slows its machine."
    offering = option.offering
    if offering.is_at_going_rate:
        yield assumed_price(offering.id, offering.hourly_rate)
    if offering.provider == SIMULATED:
        yield f"{offering.id} is simulated: it trains on a CPU, and its price is made up."
    if estimator.needs_launch[offering.id]:
        yield f"A node must first be launched, which takes {offering.boot_seconds:g} seconds."
    if option.forecast.once and not estimator.records[offering.id]:
        source = "a physical model"
        if option.work.pace:
            source = "timing a few of the model's blocks on it"
        yield f"No job has yet finished on this hardware, so the times come from {source}."
    if estimator.must_download and (rate := service.settings.download_bytes_a_second):
        yield f"The model's weights must first be fetched, at {rate / 1e6:,.0f} MB a second."
    if (packed := option.work.steps_packed) < option.work.steps:
        yield f"What the steps share was counted on {packed:,} of them, evenly spread."
    if scoring := option.forecast.reference:
        yield (
            "The baseline evaluation includes the reference pass, which scores each row once "
            f"before step 1 and takes {duration(scoring.expected)}."
        )
    if replies := option.forecast.replies:
        yield replies.assumption
    if option.work.grading and option.forecast.once:
        yield "The workers wait for the graders, and that time is billed."
    if option.work.execution.offload:
        yield "The optimizer is kept in the host's memory, which makes the steps slower."
    if option.work.validations:
        yield f"The final evaluation includes {option.work.validations} between epochs."
