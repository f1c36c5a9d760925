"""Jobs from submission to receipt, on both databases. ponder-sdk validates every reply."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from ponder_sdk import wire

from millpond import ConflictError
from millpond_platform.common import errors
from millpond_platform.results.events import Evaluated, Stepped, Timed
from millpond_platform.scheduler import transitions
from millpond_platform.scheduler.service import Service
from millpond_platform.store.lease import SECONDS
from support.openpond import changed, sealed
from support.service import refusal


@pytest.fixture
def pond(start_pond, database_url):
    return start_pond(database_url=database_url)


@pytest.fixture
def submit(pond, sums):
    def call(member=pond.ann, **options):
        return member.client.submit(
            sums, model="tiny", max_usd=5, **{"epochs": 1, "batch_size": 2} | options
        )

    return call


@pytest.fixture
def running(pond, submit):
    """A job of six steps, ten seconds in and after its second."""
    job = submit(max_seconds=500)
    pond.tick()
    pond.attempt(job).train(1, 2)
    pond.tick(10)
    return job


def read(pond, job):
    return pond.ann.ponder.training.get_job(job.id)


def receipt(pond, job):
    return pond.ann.ponder.training.outputs(job.id)["receipt"]


def steps_reported(pond, job):
    events = pond.ann.ponder.training.events(job.id)
    assert [event["sequence"] for event in events] == list(range(len(events)))
    return [e["data"]["step"] for e in events if e["data"].get("metricKind") == "sft_step"]


def test_a_job_from_the_queue_to_its_receipt(pond, submit):
    job = submit()
    assert (job.state, job.version, job.queue.position) == ("queued", 1, 1)
    pond.tick()
    assert (read(pond, job)["state"], read(pond, job)["version"]) == ("provisioning", 3)
    pond.attempt(job).train(1, 2)
    pond.tick(10)
    pond.attempt(job).step(3, 3)
    pond.tick(10)
    seen = read(pond, job)
    assert (seen["state"], seen["version"], seen["progress"]) == ("running", 4, 0.5)
    assert (seen["accruedSpendUsd"], receipt(pond, job)) == (0.02, None)

    pond.attempt(job).step(4, 6)
    pond.attempt(job).publish(6)
    pond.attempt(job).end()
    pond.tick(100)  # the reconciler is late, which is not the user's to pay for
    seen = read(pond, job)
    assert (seen["state"], seen["version"], seen["terminalReason"]) == ("succeeded", 5, None)
    assert steps_reported(pond, job) == [1, 2, 3, 4, 5, 6]

    listed = pond.ann.ponder.training.outputs(job.id)
    *outputs, own = listed["outputs"]
    sealed_receipt = listed["receipt"]
    kinds = ["checkpoint", "adapter", "metrics", "metrics", "evaluation"]
    assert [one["kind"] for one in outputs] == kinds
    assert sealed_receipt["outputs"] == [
        {key: one[key] for key in ("id", "contentHash")} for one in outputs
    ]
    assert own["id"] == sealed_receipt["id"] + ":output"
    assert own["contentHash"] == wire.canonical_sha256(sealed_receipt)
    assert (sealed_receipt["spendUsd"], sealed_receipt["durationSeconds"]) == (0.02, 20)
    assert sealed_receipt["cleanupComplete"]


def test_twenty_posts_at_once_make_one_job(pond, sums):
    draft = {"trainingFile": pond.ann.client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 1}
    submission = pond.ann.http.post("/v1/millpond/submissions", json=draft).json()
    with ThreadPoolExecutor(20) as pool:
        made = list(pool.map(pond.ann.ponder.training.create_job, [submission] * 20))
    assert len({job["id"] for job in made}) == len(list(pond.ann.client.jobs())) == 1
    other = pond.ann.http.post("/v1/training/jobs", json=sealed(changed(submission, {"name": "B"})))
    assert refusal(other) == (409, "idempotency_conflict", "idempotencyKey")


def test_the_queue_is_fair_and_shows_each_place(pond, submit):
    bo, cy = pond.member("red", "bo"), pond.member("blue", "cy")
    members = [pond.ann, pond.ann, pond.ann, bo, cy]
    jobs = [submit(member) for member in members]
    assert [job.queue.position for job in jobs] == [1, 2, 3, 2, 2]
    pond.tick()
    pond.tick()
    queues = [member.client.job(job.id).queue for member, job in zip(members, jobs, strict=True)]
    assert [queue and queue.position for queue in queues] == [None, 3, 4, 2, 1]
    assert pond.ann.ponder.training.gpu_catalog()["offerings"][0]["stockStatus"] == "Low"
    for _ in jobs:
        [attempt] = [one for one in pond.ray.attempts.values() if not one.ended_at]
        attempt.succeed()
        pond.tick(1)
        pond.tick()
    assert list(pond.ray.attempts) == [f"{jobs[index].id}-1" for index in (0, 4, 3, 1, 2)]


def test_jobs_share_two_gpus(start_pond, database_url, sums):
    pond = start_pond(gpus=2, database_url=database_url)
    one, two, wide, late = (
        pond.ann.client.submit(sums, model="tiny", max_usd=5, workers=workers)
        for workers in (1, 1, 2, 1)
    )
    pond.tick()
    assert set(pond.ray.attempts) == {f"{one.id}-1", f"{two.id}-1"}
    for job, started in [(one, 2), (two, 3)]:
        pond.attempt(job).succeed()
        pond.tick()
        pond.tick()
        assert len(pond.ray.attempts) == started
    pond.tick(10)
    assert pond.attempt(wide).run.execution.workers == 2
    assert (read(pond, wide)["accruedSpendUsd"], read(pond, late)["state"]) == (0.02, "queued")


def test_cancelling_in_the_queue_costs_nothing_and_has_a_receipt(pond, running, submit):
    job = submit()
    with pytest.raises(ConflictError, match="Cancel it instead"):
        pond.ann.client.stop(job.id)
    assert pond.ann.client.cancel(job.id).state == "cancelling"
    pond.tick(5)
    assert pond.ann.client.cancel(job.id).state == "cancelled"
    assert (receipt(pond, job)["spendUsd"], receipt(pond, job)["outputs"]) == (0, [])


def test_a_cancelled_job_ends_only_once_ray_has_let_go(pond, running):
    stale = pond.ann.http.post(
        f"/v1/training/jobs/{running.id}/cancel", json={"expectedVersion": 1}
    )
    assert refusal(stale) == (409, "stale_version", "expectedVersion")
    pond.ann.client.cancel(running.id)
    pond.tick()
    attempt = pond.attempt(running)
    assert attempt.was_told_to_end
    attempt.is_clean = False
    attempt.die()
    pond.tick(5)
    assert read(pond, running)["state"] == "cancelling"
    attempt.is_clean = True
    pond.tick()
    assert read(pond, running)["state"] == "cancelled"
    assert (receipt(pond, running)["spendUsd"], receipt(pond, running)["cleanupComplete"]) == (
        0.015,
        True,
    )


def test_workers_that_stay_are_owned_up_to_and_bar_a_retry(pond, running):
    pond.attempt(running).is_clean = False
    pond.attempt(running).die()
    pond.tick(61)
    assert "workers are still there" in read(pond, running)["terminalReason"]
    assert (receipt(pond, running)["cleanupComplete"], len(pond.ray.attempts)) == (False, 1)


def test_stopping_waits_for_a_first_step_and_succeeds(pond, submit):
    job = submit()
    pond.tick()
    assert pond.ann.client.stop(job.id).state == "stopping"
    pond.tick()
    attempt = pond.attempt(job)
    assert not attempt.folder.is_stop_requested()
    attempt.train(1, 1)
    pond.tick()
    assert attempt.folder.is_stop_requested()
    attempt.publish(1)
    attempt.end()
    pond.tick()
    seen = read(pond, job)
    assert (seen["state"], seen["rolloutProgress"]["optimizerUpdatesApplied"]) == ("succeeded", 1)
    with pytest.raises(ConflictError, match="already succeeded"):
        pond.ann.client.cancel(job.id)


def test_a_restart_loses_no_job_and_bills_no_downtime(pond, running, submit):
    queued = submit()
    pond.ray.restart()
    pond.reconciler = pond.new_reconciler()
    pond.tick(1)
    assert not pond.ray.attempts  # the old lease has not run out
    pond.tick(3600)
    again = pond.attempt(running, 2)
    assert again.run.cap.deadline == pytest.approx(pond.now + 490)
    assert again.folder.is_interrupted(1)
    again.succeed()
    pond.tick()
    pond.tick()
    assert (read(pond, running)["state"], read(pond, running)["accruedSpendUsd"]) == (
        "succeeded",
        0.01,
    )
    assert steps_reported(pond, running) == [1, 2, 3, 4, 5, 6]
    assert read(pond, queued)["state"] == "provisioning"


def test_a_new_reconciler_takes_over_and_the_old_one_is_shut_out(pond, running):
    old, pond.reconciler = pond.reconciler, pond.new_reconciler()
    pond.attempt(running).step(3, 4)
    pond.tick(SECONDS)
    pond.attempt(running).step(5, 5)
    old.tick()
    assert steps_reported(pond, running) == [1, 2, 3, 4]
    assert list(pond.ray.attempts) == [f"{running.id}-1"]


def test_a_lost_driver_is_tried_three_times(pond, running, tmp_path):
    for number in (1, 2, 3):
        pond.attempt(running, number).die()
        pond.tick(1)
    seen = read(pond, running)
    assert (seen["state"], len(pond.ray.attempts)) == ("failed", 3)
    assert seen["terminalReason"].startswith("worker_failed: ")
    assert seen["accruedSpendUsd"] == 0  # it saved nothing
    pond.ann.client.download(running.id, tmp_path / "out")
    assert json.loads((tmp_path / "out/result.json").read_text())["steps"] == 2


def test_a_fault_that_would_recur_is_not_retried(pond, running):
    pond.attempt(running).end(errors.NonFiniteError("The loss was not finite at step 3."))
    pond.tick()
    assert (
        read(pond, running)["terminalReason"]
        == "non_finite_loss: The loss was not finite at step 3."
    )
    assert pond.ann.ponder.training.logs(running.id)[-1]["level"] == "error"


def test_an_error_in_the_training_code_is_tried_once_and_costs_nothing(pond, running):
    pond.attempt(running).end(errors.TrainingError("Training failed: ZeroDivisionError."))
    pond.tick(1)
    pond.tick(1)
    seen = read(pond, running)
    assert seen["terminalReason"].startswith("training_failed: ")
    assert (len(pond.ray.attempts), seen["accruedSpendUsd"]) == (1, 0)


def test_the_hub_is_tried_again_after_longer_and_longer_pauses_that_are_free(pond, running):
    for number, pause in enumerate([15, 30, 60, 120, 240], 1):
        pond.attempt(running, number).end(errors.HubUnavailableError("The Hub answered 503."))
        pond.tick(pause - 1)
        assert len(pond.ray.attempts) == number
        pond.tick(1.5)
    assert read(pond, running)["accruedSpendUsd"] == pytest.approx(0.01, abs=2e-6)
    pond.attempt(running, 6).end(errors.HubUnavailableError("The Hub answered 503."))
    pond.tick()
    assert read(pond, running)["terminalReason"].startswith("hub_unavailable: ")


def test_no_message_sends_a_user_to_the_servers_disk(pond, running, tmp_path, tiny_model):
    folder = pond.attempt(running).folder
    pond.attempt(running).end(
        errors.WorkerLostError(f"it died over {tiny_model} in {folder}. See {folder}/ray.log.")
    )
    pond.tick()
    said = json.dumps(pond.ann.ponder.training.logs(running.id))
    assert "it died over tiny" in said
    assert str(tmp_path) not in said


def test_a_job_out_of_time_fails_and_keeps_its_adapter(pond, running):
    attempt = pond.attempt(running)
    attempt.publish(2, out_of_time=True)
    attempt.end(errors.WallTimeError.of(500_000))
    pond.tick()
    assert "cap of 500 seconds" in read(pond, running)["terminalReason"]
    assert "adapter" in [output.kind for output in pond.ann.client.outputs(running.id).outputs]


def test_a_driver_that_hangs_past_its_time_is_ended(pond, running):
    pond.tick(491)
    assert pond.attempt(running).was_told_to_end
    pond.attempt(running).die()
    pond.tick()
    assert read(pond, running)["terminalReason"].startswith("wall_time_exceeded")


def test_a_job_whose_hardware_is_away_waits_aside_and_only_so_long(pond, submit):
    job = submit()
    pond.ray.gpus = 1
    pond.tick()
    other = submit()
    pond.tick(900)
    assert [read(pond, one)["state"] for one in (job, other)] == ["queued", "provisioning"]
    assert pond.ann.client.logs(job.id)[-1].message == "Waiting for the offering local-cpu."
    pond.tick(1)
    assert read(pond, job)["terminalReason"].startswith("offering_withdrawn")


def test_a_trouble_that_has_passed_costs_a_job_nothing_however_long_it_lasted(pond, submit):
    job = submit()
    pond.ray.gpus = 1
    pond.tick()
    pond.ray.gpus = 0
    pond.tick(10_000)
    assert read(pond, job)["state"] == "provisioning"


def test_a_job_that_cannot_be_started_gives_its_gpu_up(pond, submit, caplog):
    job = submit()
    pond.service.storage("red").remove_folder("tokens")
    pond.tick()
    assert list(pond.ray.claims.open) == [job.id]  # asking anew would look like the trouble's end
    other = submit(batch_size=3, max_examples=8)
    pond.tick(901)
    pond.tick()
    assert read(pond, job)["terminalReason"].startswith("service_failed")
    assert (receipt(pond, job)["spendUsd"], read(pond, other)["state"]) == (0, "provisioning")
    assert [record.name for record in caplog.records].count("ray.serve") == 1
    caplog.clear()


def test_a_job_whose_folder_cannot_be_read_can_still_be_cancelled(pond, running, caplog):
    attempt = pond.attempt(running)
    number = len(attempt.folder.storage.names_in("attempts/1/events")) + 1
    attempt.folder.storage.write(f"attempts/1/events/{number:06}.jsonl", b'{"cut sho')
    pond.ann.client.cancel(running.id)
    pond.tick()
    assert attempt.was_told_to_end
    attempt.die()
    pond.tick(901)
    assert (read(pond, running)["state"], receipt(pond, running)["spendUsd"]) == ("cancelled", 0.01)
    caplog.clear()


def test_a_fault_inside_a_transaction_holds_up_no_other_job(
    pond, running, submit, caplog, monkeypatch
):
    queued = submit()
    caplog.clear()  # of the client's notes on the data
    pond.attempt(running).step(3, 3)
    with monkeypatch.context() as patch:
        patch.setattr(transitions, "record_event", lambda *_: 1 / 0)
        pond.ann.client.cancel(queued.id)
        pond.tick()
    assert (read(pond, queued)["state"], len(caplog.records)) == ("cancelled", 1)
    pond.tick()
    assert steps_reported(pond, running) == [1, 2, 3]
    caplog.clear()


def test_steps_that_nobody_watched_are_billed(pond, running):
    figures = dict.fromkeys(["loss", "gradient_norm", "learning_rate", "tokens", "seconds"], 1)
    pond.attempt(running).emit(
        Stepped(step=3, peak_memory_bytes=1, ended_at=pond.now + 90, **figures)
    )
    pond.ray.restart()
    pond.tick(3600)
    assert read(pond, running)["accruedSpendUsd"] == pytest.approx(0.1, abs=2e-6)
    assert pond.attempt(running, 2).run.cap.deadline == pytest.approx(pond.now + 400)


@pytest.mark.parametrize("wish", ["cancel", "stop"])
def test_a_wish_that_comes_too_late_changes_nothing_and_is_mentioned(wish, pond, running):
    client = pond.ann.client
    pond.attempt(running).succeed()
    getattr(client, wish)(running.id)
    pond.tick()
    assert read(pond, running)["state"] == client.result(running.id).status == "succeeded"
    [remark] = client.describe(running.id).remarks
    assert remark.startswith(f"The {wish} came too late")
    assert client.logs(running.id)[-2].message == remark


def test_steps_that_a_crash_lost_and_no_retry_made_again_do_not_count(pond, running):
    client, first = pond.ann.client, pond.attempt(running)
    first.save(2)
    first.step(3, 5)
    first.emit(Evaluated(step=5, loss=0.5, seconds=1))
    first.die()
    pond.tick(1)
    second = pond.attempt(running, 2)
    second.train(3, 3)
    pond.tick(1)
    assert client.stop(running.id).rollout_progress.groups_completed == 3
    second.emit(Evaluated(step=3, loss=0.7, seconds=1))
    second.publish(3)
    second.end()
    pond.tick(1)
    assert steps_reported(pond, running) == [1, 2, 3]
    told = pond.ann.http.get(f"/v1/fine_tuning/jobs/{running.id}/events?limit=100").json()
    points = [event["data"] for event in told["data"] if event["type"] == "metrics"]
    assert max(point["step"] for point in points) == 3
    assert [point["valid_loss"] for point in points if "valid_loss" in point] == [0.7]
    assert client.logs(running.id)[-1].message == "Stopped after 3 of 6 steps."


def test_the_phases_cover_every_attempt_and_add_up_to_the_bill(pond, submit):
    job = submit()
    pond.tick()
    for number, first, last in [(1, 1, 3), (2, 1, 0), (3, 3, 6)]:
        attempt = pond.attempt(job, number)
        if last:
            attempt.emit(Timed(part="download", seconds=1, ended_at=pond.now + 11))
            attempt.train(first, last, seconds=2)
        pond.tick(30)
        if last == 6:
            attempt.publish(6)
            attempt.end()
        attempt.die()
        pond.tick()
    detail = pond.ann.client.describe(job.id)
    assert {one.phase: one.actual for one in detail.phases if one.actual} == pytest.approx(
        {"startup": 10 + 30 + 10, "backbone_materialization": 2, "optimization": 14, "other": 24}
    )
    assert detail.billed_seconds == pytest.approx(90)


def test_paging(pond, running, submit):
    newest_first = [running.id, submit().id, submit().id][::-1]
    training = pond.ann.ponder.training
    first = training.list_jobs(query={"limit": 2})
    submit()
    second = training.list_jobs(query={"limit": 2, "cursor": first["nextCursor"]})
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == newest_first
    assert second["nextCursor"] is None
    assert training.list_jobs(query={"modelProjectId": "another"})["jobs"] == []
    assert refusal(pond.ann.http.get("/v1/training/jobs?cursor=%00")) == (
        422,
        "invalid_cursor",
        "cursor",
    )

    for kind in ("events", "logs"):
        route = f"/v1/training/jobs/{running.id}/{kind}"
        whole = pond.ann.http.get(route).json()
        assert pond.ann.http.get(route, params={"after": 1, "limit": 2}).json() == {
            kind: whole[kind][1:3],
            "nextOffset": 3,
        }
        assert whole["nextOffset"] is None


def test_a_job_gets_its_own_teams_kernel_cache(pond, submit):
    submit()
    pond.tick()
    ours, theirs = pond.ray.kernel_caches["red"], pond.service.kernel_cache("blue")
    assert ours == Service(pond.service.settings).kernel_cache("red")  # as after a restart
    ours.write(key := "0" * 64, b"kernels")
    assert len(pond.service.storage("red").names_in("kernels")) == 1
    assert theirs.read(key) is None
    assert replace(theirs, location=ours.location).read(key) is None
