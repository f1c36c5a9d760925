"""Choosing an offering and getting a node of it, with a script in the autoscaler's place."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from millpond import InputError
from millpond_platform.admission import estimator
from millpond_platform.common.documents import timestamp
from support.openpond import changed, sealed
from support.runs import CPU
from support.service import refusal

ROOT = Path(__file__).parents[3]
L4, A100, H100, PAIR = "sim-l4-1", "sim-a100-1", "sim-h100-1", "sim-h100-2"


@pytest.fixture
def pond(start_pond, monkeypatch):
    pond = start_pond(cluster=ROOT / "examples/simulated-cluster.yaml")
    # Or on a slow machine, an estimate would find the reconciler's lease to have run out.
    monkeypatch.setattr(estimator, "time", SimpleNamespace(time=lambda: pond.now))
    return pond


@pytest.fixture
def cloud(pond):
    return pond.ray.cloud


@pytest.fixture
def submit(pond, sums):
    def call(member=pond.ann, **options):
        job = member.client.submit(sums, **{"model": "tiny", "max_usd": 5, "epochs": 1} | options)
        pond.tick()
        return job

    return call


@pytest.fixture
def finished(pond, cloud, submit):
    cloud.launch(H100)
    job = submit(gpu=H100)
    pond.attempt(job).succeed()
    pond.tick()
    return job


@pytest.fixture
def reusing(pond, finished, sums):
    """Posts the submission of `--reuse`, with changes."""
    draft = {"trainingFile": pond.ann.client.upload(sums).id, "model": "tiny", "reuse": finished.id}

    def post(changes, member=pond.ann, **more):
        body = draft | {"maximumSpendUsd": 5} | more
        built = pond.ann.http.post("/v1/millpond/submissions", json=body).json()
        return member.http.post("/v1/training/jobs", json=sealed(changed(built, changes)))

    return post


def stock(pond):
    offerings = pond.ann.ponder.training.gpu_catalog()["offerings"]
    return {one["availabilityId"]: one["stockStatus"] for one in offerings}


def told(pond, job, kind):
    return [one["data"] for one in pond.ann.ponder.training.events(job.id) if one["type"] == kind]


def asked_for(pond):
    return [labels["millpond.io/offering"] for labels in pond.ray.claims.open.values()]


def test_stock_follows_max_workers_busy_nodes_and_failed_launches(pond, cloud, submit, sums):
    assert stock(pond) == {L4: "High", H100: "High", PAIR: "Medium", A100: "High"}
    cloud.failing.add(A100)
    submit(gpu=L4), submit(gpu=PAIR)
    assert stock(pond) == {L4: "Medium", H100: "High", PAIR: "Low"}

    by_hand = pond.ann.client.estimate(sums, model="tiny", gpu=A100)
    assert (by_hand.gpu.availability, by_hand.queue_wait_seconds) == ("unavailable", None)
    best = pond.ann.client.estimate(sums, model="tiny", objective="economical")
    assert (best.gpu.resolved.availability_id, best.gpu.availability) == (L4, "available")

    submit(gpu=H100), submit(gpu=H100)  # which makes four, the whole cluster's max_workers
    assert set(stock(pond).values()) == {"Low"}
    assert pond.ann.client.job(submit(gpu=L4).id).state == "queued"


def test_a_full_offering_holds_up_no_other(pond, submit):
    jobs = [submit(gpu=gpu) for gpu in (PAIR, PAIR, L4)]
    states = [pond.ann.client.job(job.id).state for job in jobs]
    assert (states, asked_for(pond)) == (["provisioning", "queued", "provisioning"], [PAIR, L4])


def test_a_stock_out_moves_an_automatic_job_which_pays_from_its_nodes_launch(pond, cloud, submit):
    job = submit(objective="economical", max_seconds=500)
    assert asked_for(pond) == [A100]
    cloud.failing.add(A100)
    pond.tick(100)
    assert asked_for(pond) == [L4]
    assert told(pond, job, "gpu_fallback") == [{"from": A100, "to": L4, "hourlyCostUsd": 0.85}]

    pond.now += 50
    node = cloud.launch(L4, seconds_ago=36)
    pond.tick()
    run = pond.attempt(job).run
    assert (run.placement.labels["ray.io/node-id"], asked_for(pond)) == (node.id, [])
    assert run.model_name == "tiny"  # so that the adapter does not name the server's folder
    assert run.cap.deadline == pytest.approx(pond.now + 500 - 36)
    assert pond.ann.client.job(job.id).accrued_spend_usd == pytest.approx(0.0085, abs=2e-6)
    [allocation] = told(pond, job, "gpu_allocation_state")
    wanted = {"availabilityId": L4, "gpuType": "NVIDIA L4", "gpuCount": 1}
    assert (wanted | {"physicalWorkerId": node.id}).items() <= allocation.items()


def test_no_move_is_made_to_an_offering_that_the_cap_cannot_pay_for(pond, cloud, submit, sums):
    cap = pond.ann.client.estimate(sums, model="tiny", gpu=L4).cost.recommended_maximum_usd * 0.6
    job = submit(objective="economical", max_usd=round(cap, 6))
    cloud.failing |= {A100, L4}
    pond.tick(1)
    assert (asked_for(pond), told(pond, job, "gpu_fallback")) == ([A100], [])


def test_a_cap_that_just_reaches_a_dearer_offering_stays_where_it_buys_more_steps(
    pond, cloud, submit, sums, monkeypatch
):
    slow = replace(CPU.rates, operation_seconds=1000 * CPU.rates.operation_seconds)
    monkeypatch.setattr("support.scripted.CPU", replace(CPU, rates=slow))
    cloud.failing.add(A100)
    cloud.launch(H100)  # which makes it the fastest
    pond.tick()
    plan = {"model": "tiny", "epochs": 100}
    dear, cheap = (pond.ann.client.estimate(sums, gpu=gpu, **plan).cost for gpu in (H100, L4))
    assert dear.known_minimum_usd < cheap.expected_usd
    fastest = pond.ann.client.estimate(sums, objective="fast", **plan)
    assert fastest.gpu.resolved.availability_id == H100
    submit(max_usd=dear.known_minimum_usd, objective="fast", **plan)
    assert asked_for(pond) == [L4]


@pytest.mark.parametrize(("options", "limit"), [({"max_seconds": 200}, 200), ({}, 900)])
def test_a_manual_job_waits_visibly_and_is_never_swapped(options, limit, pond, cloud, submit):
    cloud.failing.add(A100)
    cloud.launch(L4)
    pond.tick()
    job = submit(gpu=A100, **options)
    pond.tick(limit - 1)
    assert pond.ann.client.job(job.id).phase == "Waiting for sim-a100-1, which is out of stock"

    pond.tick(2)
    ended = pond.ann.client.job(job.id)
    assert ended.terminal_reason.startswith(f"workers_unavailable: No node of {A100} came within")
    assert (ended.accrued_spend_usd, pond.ray.attempts, asked_for(pond)) == (0, {}, [])


def test_an_offering_that_may_have_no_node_is_not_waited_for_without_end(
    start_pond, sums, tmp_path
):
    text = (ROOT / "examples/simulated-cluster.yaml").read_text()
    (tmp_path / "off.yaml").write_text(text.replace("max_workers: 1", "max_workers: 0"))
    pond = start_pond(cluster=tmp_path / "off.yaml")
    job = pond.ann.client.submit(sums, model="tiny", max_usd=5, gpu=PAIR)
    pond.tick(), pond.tick(901)
    assert pond.ann.client.job(job.id).terminal_reason.startswith("workers_unavailable")


def test_two_jobs_that_fall_back_on_one_place_take_turns(start_pond, sums, tmp_path):
    text = (ROOT / "examples/simulated-cluster.yaml").read_text()
    (tmp_path / "one.yaml").write_text(text.replace("max_workers: 2", "max_workers: 1", 1))
    pond = start_pond(cluster=tmp_path / "one.yaml")
    options = {"model": "tiny", "max_usd": 5, "objective": "economical"}
    first, second = (pond.ann.client.submit(sums, **options) for _ in "12")
    pond.tick()
    pond.ray.cloud.failing.add(A100)
    pond.tick(), pond.tick()
    assert list(pond.ray.claims.open) == [first.id]
    pond.ray.cloud.launch(L4)
    pond.tick(), pond.tick(5_000)
    pond.attempt(first).succeed()
    pond.tick(), pond.tick()
    assert pond.attempt(second).run.placement.offering == L4


def test_jobs_that_wait_on_a_stock_out_use_none_of_the_clusters_max_workers(pond, cloud, submit):
    cloud.failing |= {L4, A100}
    for gpu in (L4, L4, A100, A100, H100):
        submit(gpu=gpu)
    assert asked_for(pond) == [L4, L4, A100, A100, H100]


def test_a_boot_that_overlaps_another_is_billed_from_the_jobs_own_request(pond, cloud, submit):
    job = submit(gpu=H100)
    pond.now += 40
    cloud.launch(H100, seconds_ago=100)
    pond.tick()
    assert pond.ann.client.job(job.id).accrued_spend_usd == pytest.approx(0.04, abs=2e-6)


def test_reuse_does_not_time_out_behind_a_job_that_took_its_node_first(pond, finished, sums):
    client, options = pond.ann.client, {"model": "tiny", "max_usd": 5}
    holder = client.submit(sums, gpu=H100, **options)
    pond.tick()
    booting = client.submit(sums, gpu=H100, **options)
    pinned = client.submit(sums, reuse=finished.id, **options)
    pond.tick()
    for job in (holder, booting):
        pond.attempt(job).succeed()
        pond.tick(), pond.tick(), pond.tick(1_000)
    assert pond.attempt(pinned).run.placement.offering == H100


def test_a_cancel_or_a_lost_lease_leaves_no_demand(pond, submit):
    cancelled, _ = submit(gpu=L4), submit(gpu=H100)
    pond.ann.client.cancel(cancelled.id)
    pond.tick()
    assert (pond.ann.client.job(cancelled.id).state, asked_for(pond)) == ("cancelled", [H100])

    pond.now += 60
    assert pond.new_reconciler().lease.take(pond.now)
    pond.tick()
    assert asked_for(pond) == []


def test_waiting_for_a_gpu_that_something_else_holds_is_free(start_pond, sums):
    pond = start_pond(gpus=1)
    pond.ray.taken_by_others.add("here")
    job = pond.ann.client.submit(sums, model="tiny", max_usd=5)
    pond.tick(), pond.tick(100)
    pond.ray.taken_by_others.clear()
    pond.tick(100), pond.tick(10)
    assert pond.ann.client.job(job.id).accrued_spend_usd == 0.01


def test_each_attempt_pays_its_own_offerings_rate_under_the_one_cap(pond, cloud, submit):
    cloud.launch(A100)
    pond.tick(1)
    job = submit(objective="economical", max_usd=1)
    pond.tick(3600)
    cloud.nodes.clear()
    cloud.failing.add(A100)
    pond.tick(30)
    assert pond.attempt(job).was_told_to_end
    pond.attempt(job).die()
    cloud.launch(L4, seconds_ago=100)
    pond.tick(1)

    assert told(pond, job, "attempt_ended") == [{"attempt": 1, "code": "node_lost"}]
    assert pond.attempt(job, 2).run.cap.deadline == pytest.approx(pond.now + 0.9 / 0.85 * 3600)
    pond.tick(360)
    assert pond.ann.client.job(job.id).accrued_spend_usd == pytest.approx(0.185, abs=2e-6)


def test_the_region_and_the_count_narrow_the_choice(start_pond, sums):
    pond = start_pond(cluster=ROOT / "cluster.yaml")
    client = pond.ann.client
    pair = client.estimate(sums, model="tiny", workers=2, objective="economical")
    assert (pair.gpu.resolved.availability_id, pair.gpu.resolved.gpu_count) == ("l4-2", 2)
    assert pair.cost.components[0].expected_seconds > 300  # a node must boot

    draft = {"trainingFile": client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 5}
    built = pond.ann.http.post("/v1/millpond/submissions", json=draft).json()
    far, near = (
        pond.ann.http.post(
            "/v1/training/jobs", json=sealed(changed(built, {"approval.region": at}))
        )
        for at in ("europe-west4", "us-central1")
    )
    assert (refusal(far), near.status_code) == (
        (422, "no_matching_offering", "approval.region"),
        200,
    )


def test_reuse_waits_behind_another_job_and_never_asks_for_a_node(pond, cloud, submit, finished):
    other = submit(gpu=H100)
    job = submit(reuse=finished.id)
    pond.tick(5_000)
    assert (pond.ann.client.job(job.id).state, pond.ray.claims.open) == ("queued", {})

    pond.attempt(other).succeed()
    pond.tick(), pond.tick()
    assert pond.attempt(job).run.placement.labels["ray.io/node-id"] == cloud.nodes[0].id


def test_reuse_fails_when_its_worker_goes(pond, cloud, submit, finished):
    running, waiting = submit(reuse=finished.id), submit(reuse=finished.id)
    cloud.nodes.clear()
    cloud.launch(H100)
    pond.attempt(running).die()
    pond.tick()
    for job in (running, waiting):
        assert pond.ann.client.job(job.id).terminal_reason.startswith("placement_worker_gone")
    with pytest.raises(InputError) as refused:
        submit(reuse=finished.id)
    assert (refused.value.code, len(pond.ray.attempts)) == ("placement_worker_gone", 2)


def test_every_field_of_a_placement_is_verified(pond, cloud, submit, finished, reusing):
    for key, value, status, code in [
        ("physicalWorkerId", cloud.launch(H100).id, 422, "placement_worker_mismatch"),
        ("providerPodId", "i-other", 422, "placement_pod_mismatch"),
        ("workerImageDigest", f"sha256:{'0' * 64}", 422, "placement_image_mismatch"),
        ("baseProfileSha256", "0" * 64, 422, "placement_profile_mismatch"),
        ("gpuType", "NVIDIA L4", 422, "placement_gpu_mismatch"),
        ("sourceInputManifestSha256", "0" * 64, 422, "placement_manifest_mismatch"),
        ("ownerTeamId", "blue", 403, "placement_owner_mismatch"),
        ("deadlineAt", "2020-01-01T00:00:00Z", 422, "placement_deadline_passed"),
        ("sourceJobId", "job-0", 404, "job_not_found"),
    ]:
        field = f"physicalPlacement.{key}"
        assert refusal(reusing({field: value})) == (status, code, field)
    unstarted = {"physicalPlacement.sourceJobId": submit(gpu=L4).id}
    assert refusal(reusing(unstarted))[1] == "placement_source_never_ran"
    manual = {"mode": "manual", "availabilityId": L4, "gpuType": "NVIDIA L4"}
    assert refusal(reusing({"gpuSelection": manual}))[1] == "placement_selection_mismatch"
    assert reusing({"gpuSelection": {"mode": "automatic", "objective": "fast"}}).is_success

    cloud.nodes[0] = cloud.nodes[0].model_copy(update={"image_digest": f"sha256:{'1' * 64}"})
    pond.tick()
    with pytest.raises(InputError, match="differs from that of the live node"):
        submit(reuse=finished.id)


def test_another_teams_worker_is_refused(pond, finished, sums):
    blue = pond.member("blue", "cy")
    draft = {"trainingFile": blue.client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 5}
    built = blue.http.post("/v1/millpond/submissions", json=draft).json()
    [published] = told(pond, finished, "gpu_allocation_state")
    ours = {"provider", "gpuCount", "availabilityId", "hourlyCostUsd"}
    placement = {key: value for key, value in published.items() if key not in ours}
    placement |= {"mode": "reuse_only", "deadlineAt": "2099-01-01T00:00:00Z"}
    for team, code in [("red", "placement_owner_mismatch"), ("blue", "job_not_found")]:
        asked = sealed(built | {"physicalPlacement": placement | {"ownerTeamId": team}})
        assert refusal(blue.http.post("/v1/training/jobs", json=asked))[1] == code


def test_a_placements_deadline_bounds_the_run_and_the_wait(pond, reusing):
    deadline = pond.now + 300
    running, waiting = (
        reusing({"physicalPlacement.deadlineAt": timestamp(deadline)}).json()["id"] for _ in "12"
    )
    pond.tick()
    cap = pond.ray.attempts[f"{running}-1"].run.cap
    assert cap.deadline == pytest.approx(deadline, abs=0.01)
    pond.tick(299)
    assert pond.ray.attempts[f"{running}-1"].was_told_to_end
    pond.ray.attempts[f"{running}-1"].die()
    pond.tick()
    for name in (running, waiting):
        assert pond.ann.client.job(name).terminal_reason.startswith("placement_deadline_passed")


def test_reusing_a_pair_takes_both_of_its_gpus(pond, cloud, submit):
    cloud.launch(PAIR)
    first = submit(gpu=PAIR)
    pond.attempt(first).succeed()
    pond.tick()
    assert pond.attempt(submit(reuse=first.id)).run.execution.workers == 2
