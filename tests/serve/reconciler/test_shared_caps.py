"""Sweeps on the service: their admission, their one cap, and their page in the console."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from millpond import ConflictError, InputError, NotFoundError
from millpond_platform.scheduler import ledger
from support.rows import assistant, chat, user, write_jsonl
from support.service import refusal

JOB = {"model": "tiny", "epochs": 1}
RATES = [1e-4, 2e-4, 3e-4]


@pytest.fixture
def pond(start_pond):
    return start_pond(gpus=2)


def caps_of(pond, sweep):
    return [one.cap_usd for one in pond.ann.client.describe_sweep(sweep).detail.jobs]


def test_what_a_job_leaves_goes_to_the_running_and_the_queued(pond, sums):
    client = pond.ann.client
    with pond.service.database.writing() as session:
        ledger.change_balance(session, "red", 3_000_000, adding=False)
    first, running, queued = sweep = client.sweep(sums, np.array(RATES), max_usd=3, **JOB)
    pond.tick()
    began, attempt = pond.now, pond.attempt(running)
    assert attempt.run.cap.deadline == pytest.approx(began + 1_000, abs=0.01, rel=0)

    pond.tick(200)
    pond.attempt(first).succeed()
    pond.tick()
    assert caps_of(pond, sweep)[1:] == pytest.approx([1.4, 1.4], abs=1e-5)
    offered = attempt.folder.raised_cap(1, "offered", attempt.run.cap)
    assert offered.deadline == pytest.approx(began + 1_400, abs=0.01, rel=0)
    assert offered.failure.message == "The run reached its cap of $1.40."
    with pytest.raises(InputError, match=r"the \$0.00 that your team has free"):
        client.submit(sums, max_usd=0.5, **JOB)

    pond.tick(1_100)  # past its first deadline
    assert not attempt.was_told_to_end
    for _ in range(2):
        pond.tick(5_000)  # every watchdog has failed
    for job in (running, queued):
        pond.attempt(job).succeed()
    pond.tick()
    ended = client.describe_sweep(sweep.id).detail
    assert (ended.has_ended, ended.spend_usd) == (True, 3)
    assert client.usage().teams[0].balance_usd == 0


def test_a_repeated_request_makes_one_sweep(pond, sums):
    def submit(rates=RATES):
        return pond.ann.client.sweep(upload, rates, max_usd=3, idempotency_key="k", **JOB).id

    upload = pond.ann.client.upload(sums)
    with ThreadPoolExecutor(2) as pool:
        [made] = {one.result() for one in [pool.submit(submit) for _ in range(2)]}
    assert (submit(), len(list(pond.ann.client.jobs()))) == (made, 3)
    with pytest.raises(ConflictError, match="already used"):
        submit(RATES[:2])
    for action in ("describe_sweep", "cancel_sweep", "stop_sweep"):
        with pytest.raises(NotFoundError):
            getattr(pond.member("blue", "bob").client, action)(made)


def test_a_bad_request_queues_nothing(pond, sums):
    body = {"trainingFile": pond.ann.client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 3}
    for more, code, field in [
        ({"grid": {}}, "invalid_recipe", "grid"),
        ({"grid": {"rnak": [1]}}, "invalid_recipe", "grid.rnak"),
        ({"grid": {"rank": [8, True]}}, "invalid_recipe", "grid.rank"),
        ({"grid": {"rank": [8, 10**30]}}, "invalid_recipe", "grid.rank"),
        ({"grid": {"rank": [8, 0]}}, "invalid_recipe", "grid.rank"),
        ({"grid": {"rank": [8]}, "maximumSpendUsd": 0}, "cap_below_minimum", "maximumSpendUsd"),
    ]:
        reply = pond.ann.http.post("/v1/millpond/sweeps", json=body | more)
        assert refusal(reply) == (422, code, field)
    assert list(pond.ann.client.jobs()) == []


def test_a_fault_at_the_last_job_queues_none(pond, sums, monkeypatch):
    def failing(session, new):
        require_funds(session, new)
        if "lr=0.0003" in new.name:
            raise InputError("Refused.")

    require_funds = ledger.require_funds
    monkeypatch.setattr(ledger, "require_funds", failing)
    with pytest.raises(InputError, match="Refused"):
        pond.ann.client.sweep(sums, RATES, max_usd=3, **JOB)
    assert list(pond.ann.client.jobs()) == []


def test_jobs_share_their_held_out_rows_or_are_told_why_not(pond, tmp_path, caplog):
    rows = [chat(user(f"{number}? " + "so " * 60), assistant("yes")) for number in range(40)]
    data, client = write_jsonl(tmp_path / "long.jsonl", rows), pond.ann.client
    alike = client.quote_sweep(data, {"seed": [1, 2], "max_length": [500, 900]}, **JOB)
    assert not [note for note in alike.notes if "different held-out" in note]

    sweep = client.sweep(data, grid={"max_length": [200, 500]}, max_usd=3, **JOB)
    assert "Jobs that differ in `max_length` get different held-out tokens" in caplog.text
    pond.tick()
    for job in sweep:
        pond.attempt(job).succeed_with_scores(lambda _: 1)
    pond.tick()
    with pytest.raises(InputError, match="`max_length` trims or drops long held-out rows"):
        client.compare(sweep)


def test_the_console_ranks_a_sweep_and_stops_it(pond, visit, sums):
    client, ann = pond.ann.client, visit(pond.ann)
    sweep = client.sweep(sums, {"seed": range(7)}, max_usd=7, name="<b>x</b>", **JOB)
    address = f"/console/sweeps/{sweep.id}"
    pond.tick()
    for job, loss in zip(sweep, (2, 1), strict=False):
        pond.attempt(job).succeed_with_scores(lambda _, loss=loss: loss)
    for _ in range(2):
        pond.tick(10)
    assert address in ann.get(f"/console/jobs/{sweep[0].id}").links

    page = ann.get(address)
    ranked = [link.rpartition("/")[2] for link in page.links if "/jobs/" in link]
    assert (ranked[:2], len(ranked)) == ([sweep[1].id, sweep[0].id], 7)
    assert "<b>x</b>" not in page.response.text
    ann.send(page, f"{address}/stop")
    states = [job.state for job in client.describe_sweep(sweep)]
    assert states == ["succeeded"] * 2 + ["stopping"] * 2 + ["cancelling"] * 3
