"""Caps, balances, retention and export."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from millpond import InputError, NotFoundError
from millpond_platform.common.errors import CapError, NonFiniteError
from millpond_platform.common.units import usd
from millpond_platform.scheduler import ledger
from millpond_platform.scheduler.usage import usage
from support.openpond import bundle, control, preparation, project_save, submission
from support.runs import CPU
from support.service import refusal

JOB = {"model": "tiny", "epochs": 1, "batch_size": 2}
DAY = 24 * 3600


def finished(pond, job_id):
    pond.tick()
    pond.ray.attempts[f"{job_id}-1"].succeed()
    pond.tick()
    return job_id


def stored(pond):
    return [path for path in pond.service.settings.home.glob("**/teams/**/*") if path.is_file()]


def test_a_refused_cap_names_the_least_that_is_accepted(pond, sums):
    client = pond.ann.client
    cost = client.estimate(sums, **JOB).cost
    least, seconds = cost.known_minimum_usd, math.ceil(cost.known_minimum_usd * 1000)
    short = {"resourceLimits": {"wallTimeMs": int(least * 900_000)}}
    for cap, field, named in [
        ({"max_usd": least - 1e-4}, "maximumSpendUsd", f"{usd(least)}. "),
        ({"max_usd": 1, "max_seconds": seconds - 2}, "maximumWallSeconds", f"{seconds} s"),
        ({"max_usd": 0.001, "max_seconds": 5}, "maximumSpendUsd", f"{usd(least)} and "),
    ]:
        with pytest.raises(InputError, match="recommended cap") as raised:
            client.submit(sums, **JOB, **cap)
        assert (raised.value.code, raised.value.field) == ("cap_below_minimum", field)
        assert f"The least that is accepted is {named}" in str(raised.value)
    with pytest.raises(InputError, match=r"accepted is [\d,]+ ms") as raised:
        client.submit(sums, **JOB, max_usd=1, max_seconds=500, recipe=short)
    assert raised.value.field == "recipe.resourceLimits.wallTimeMs"
    assert client.submit(sums, **JOB, max_usd=least, max_seconds=seconds).state == "queued"


def test_a_cap_that_only_the_expected_start_up_would_fit_is_refused(pond, sums):
    cost = pond.ann.client.estimate(sums, **JOB).cost
    with pytest.raises(InputError, match="may not pay for start-up"):
        pond.ann.client.submit(sums, **JOB, max_usd=cost.expected_usd)


def test_a_tight_cap_is_warned_about(pond, sums):
    pond.ray.hardware = replace(CPU, rates=replace(CPU.rates, operation_seconds=1e-4))
    pond.tick()
    client, job = pond.ann.client, JOB | {"epochs": 100, "batch_size": 1}
    cost = client.estimate(sums, **job).cost
    warned = [
        any(
            "may stop early" in line.message
            for line in client.logs(client.submit(sums, max_usd=cap, **job).id)
        )
        for cap in (cost.known_minimum_usd, cost.recommended_maximum_usd)
    ]
    assert warned == [True, False]


def test_with_no_price_set_a_cap_in_dollars_still_binds(start_pond, sums):
    pond = start_pond(hourly_usd=None)
    estimate = pond.ann.client.estimate(sums, **JOB)
    assert estimate.gpu.customer_hourly_usd == 0.08  # for two cores
    assert any("going rate of $0.08 an hour" in one for one in estimate.assumptions)
    job = pond.ann.client.submit(sums, max_usd=0.04, **JOB)
    pond.tick()
    assert pond.attempt(job).run.cap.deadline == pytest.approx(pond.now + 1800, abs=1, rel=0)

    pond.ray.hourly_usd = 0
    pond.tick()
    free = pond.ann.client.estimate(sums, **JOB)
    assert (free.cost.expected_usd, "going rate" in " ".join(free.assumptions)) == (0, False)


def test_a_sweep_is_told_the_least_cap_for_all_its_jobs(pond, sums):
    client, rates = pond.ann.client, [1e-4, 2e-4, 3e-4]
    least = round(3 * client.estimate(sums, **JOB).cost.known_minimum_usd, 6)
    with pytest.raises(InputError) as raised:
        client.sweep(sums, rates, max_usd=least - 0.001, **JOB)
    assert f"The least that is accepted is {usd(least)}." in str(raised.value)
    assert list(client.jobs()) == []
    assert len(client.sweep(sums, rates, max_usd=least, **JOB)) == 3


def test_a_mistyped_team_gets_no_balance(pond, millpond, monkeypatch):
    monkeypatch.setenv("MILLPOND_HOME", str(pond.service.settings.home))
    status, _, said = millpond("balance", "--team", "redd", "--add", 500)
    assert (status, "Did you mean red?" in said) == (2, True)
    assert millpond("balance", "--team", "red", "--add", 5)[0] == 0
    with pond.service.database.reading() as session:
        teams = usage(session, None).teams
    assert [(team.team_id, team.balance_usd) for team in teams] == [("red", 5)]


def test_each_attempt_gets_what_is_left_of_the_cap(pond, sums):
    job = pond.ann.client.submit(sums, max_usd=0.2, **JOB)
    pond.tick(50)  # waiting is free
    assert pond.attempt(job).run.cap.deadline == pytest.approx(pond.now + 200)
    pond.tick(30)
    pond.attempt(job).die()
    pond.tick(5)
    second = pond.attempt(job, 2)
    assert second.run.cap.deadline == pytest.approx(pond.now + 170)
    second.train(1, 3)
    second.publish(3, out_of_time=True)
    pond.tick(160)
    second.end(CapError(**second.run.cap.failure.model_dump()))
    pond.tick()
    ended = pond.ann.client.job(job.id)
    assert ended.terminal_reason == "spend_cap_reached: The run reached its cap of $0.20."
    assert ended.accrued_spend_usd == pytest.approx(0.19, abs=2e-6)
    assert [one.kind for one in pond.ann.client.outputs(job.id).outputs[:2]] == [
        "checkpoint",
        "adapter",
    ]


def test_a_queued_job_keeps_the_price_that_it_was_submitted_at(pond, sums):
    job = pond.ann.client.submit(sums, max_usd=0.2, **JOB)
    pond.ray.hourly_usd = 36
    pond.tick()
    assert pond.attempt(job).run.cap.deadline == pytest.approx(pond.now + 200)


def test_no_retry_is_started_that_could_yield_nothing(pond, sums):
    job = pond.ann.client.submit(sums, max_usd=0.2, **JOB)
    pond.tick()
    pond.tick(199)
    pond.attempt(job).die()
    pond.tick()
    assert pond.ann.client.job(job.id).terminal_reason.startswith("spend_cap_reached")
    assert len(pond.ray.attempts) == 1


@pytest.mark.parametrize(
    ("steps", "is_saved", "end", "charged"),
    [
        (0, False, "cap", 0),
        (2, False, "cap", 0),
        (2, False, "diverge", 0),
        (2, True, "cap", 0.1),
        (0, False, "cancel", 0),
        (2, False, "cancel", 0.1),
    ],
)
def test_a_job_that_leaves_nothing_is_free_unless_cancelled_after_a_loss(
    steps, is_saved, end, charged, pond, sums
):
    client = pond.ann.client
    with pond.service.database.writing() as session:
        ledger.change_balance(session, "red", 1_000_000, adding=False)
    job = client.submit(sums, max_usd=0.2, **JOB)
    pond.tick()
    attempt = pond.attempt(job)
    attempt.train(1, steps)
    if is_saved:
        attempt.save(steps)
    pond.tick(100)
    if end == "cancel":
        client.cancel(job.id)
        attempt.die()
    else:
        reached = CapError(**attempt.run.cap.failure.model_dump())
        attempt.end(reached if end == "cap" else NonFiniteError("Not finite."))
    pond.tick()
    detail, [team] = client.describe(job.id), client.usage().teams
    receipt = pond.ann.ponder.training.outputs(job.id)["receipt"]
    paid = [detail.job.accrued_spend_usd, receipt["spendUsd"], team.spend_usd, 1 - team.balance_usd]
    assert paid == pytest.approx([charged] * 4, abs=2e-6)
    assert detail.waived_usd == pytest.approx(0.1 - charged, abs=2e-6)
    assert any("is not charged" in remark for remark in detail.remarks) == (not charged)


def test_concurrent_submissions_cannot_overdraw_a_balance(start_pond, database_url, sums):
    pond = start_pond(database_url=database_url)
    client, upload = pond.ann.client, pond.ann.client.upload(sums)
    with pond.service.database.writing() as session:
        ledger.change_balance(session, "red", 3_500_000, adding=False)

    def submit(_=None, max_usd=1):
        try:
            return client.submit(upload, max_usd=max_usd, **JOB).state
        except InputError as error:
            return error.code

    with ThreadPoolExecutor(12) as pool:
        assert sorted(pool.map(submit, range(12))) == ["insufficient_funds"] * 9 + ["queued"] * 3
    pond.tick()
    pond.tick(250)
    next(iter(pond.ray.attempts.values())).succeed()
    pond.tick()
    [team] = client.usage().teams
    assert (team.spend_usd, team.balance_usd, team.held_usd) == (0.25, 3.25, 2)
    assert [job.spend_usd for job in team.users[0].jobs] == [0.25, 0, 0]
    assert (submit(max_usd=1.250001), submit(max_usd=1.25)) == ("insufficient_funds", "queued")


def test_data_goes_when_the_last_job_that_needs_it_is_due(start_pond, database_url, sums, tmp_path):
    pond = start_pond(database_url=database_url)
    client = pond.ann.client
    first, second = (
        finished(pond, client.submit(sums, max_usd=1, retention_days=days, **JOB).id)
        for days in (1, 3)
    )
    client.estimate(sums, max_examples=5, **JOB)
    pond.tick(DAY - 1)
    client.download(first, tmp_path / "in time")
    pond.tick(1)
    with pytest.raises(NotFoundError, match="no longer stored"):
        client.download(first, tmp_path / "late")
    assert client.outputs(first).receipt
    assert len(pond.ann.http.get("/v1/files").json()["data"]) == 1
    client.download(second, tmp_path / "other")
    pond.tick(2 * DAY)
    assert (pond.ann.http.get("/v1/files").json()["data"], stored(pond)) == ([], [])
    finished(pond, client.submit(sums, max_usd=1, **JOB).id)
    pond.tick(1000 * DAY)
    assert stored(pond)


def test_a_waiting_preparation_keeps_its_upload_until_it_is_cancelled(pond, tiny, sums):
    ann, upload = pond.ann, pond.ann.client.upload(sums)
    project = ann.ponder.models.save_configuration(project_save(tiny))
    prepared = ann.ponder.training.prepare_run(preparation(project, upload))
    finished(pond, ann.client.submit(sums, max_usd=1, retention_days=0, **JOB).id)
    pond.tick(DAY)
    assert [path.name for path in stored(pond)] == [upload.id]
    ann.ponder.training.cancel_preparation(prepared["plan"]["id"], control(prepared))
    pond.tick(3600)
    assert stored(pond) == []


def test_a_bundle_goes_too(pond, tiny):
    staged, training = bundle(tiny), pond.ann.ponder.training
    training.stage_artifact(staged)
    finished(
        pond, training.create_job(submission(tiny, staged, {"approval.retentionDays": 0}))["id"]
    )
    pond.tick(DAY)
    again = pond.ann.http.post("/v1/training/jobs", json=submission(tiny, staged, key="again"))
    assert (refusal(again)[1], stored(pond)) == ("dataset_not_found", [])


def test_without_approval_only_the_receipt_can_be_fetched(pond, sums):
    job = finished(pond, pond.ann.client.submit(sums, max_usd=1, export_approved=False, **JOB).id)
    *outputs, receipt = (one.artifact_ref for one in pond.ann.client.outputs(job).outputs)
    for route in [*outputs, f"/v1/files/{pond.ann.client.upload(sums).id}/content"]:
        assert refusal(pond.ann.http.get(route))[:2] == (403, "export_not_approved")
    assert pond.ann.http.get(receipt).json()["jobId"] == job
