"""Spend in a period, its CSV, and the time that only the operator pays for."""

import csv
import io
from datetime import date
from itertools import pairwise
from pathlib import Path

import pytest

from millpond import InputError
from millpond_platform.common.documents import timestamp
from millpond_platform.results.usage import JobSpend, Period, TeamSpend, Usage, UserSpend
from millpond_platform.store.lease import SECONDS
from support.service import refusal

SIMULATED = Path(__file__).parents[3] / "examples/simulated-cluster.yaml"
JOB = {"model": "tiny", "epochs": 1, "max_usd": 5}


def uncovered(client, *period):
    return {one.kind: one.seconds for one in client.usage(*period).uncovered}


def test_every_second_of_a_node_is_billed_or_shown_to_the_operator(start_pond, sums):
    pond = start_pond(cluster=SIMULATED)
    client, operator = pond.ann.client, pond.member("ops", "olga", is_operator=True).client
    launched = pond.now - 30
    pond.ray.cloud.launch("sim-l4-1", seconds_ago=30)
    pond.tick()
    pond.tick(40)
    assert uncovered(operator) == {"boot": 30, "idle": 40}

    def run(seconds, **ending):
        job = client.submit(sums, gpu="sim-l4-1", **JOB)
        pond.tick()
        pond.tick(seconds)
        pond.attempt(job).succeed(**ending)
        pond.tick()

    run(100, stays=True)
    pond.tick(20)
    run(50, stays=True)
    pond.reconciler = pond.new_reconciler()
    pond.tick(SECONDS + 5)
    assert uncovered(operator) == {"boot": 30, "idle": 40, "warm": 40}

    cancelled = client.submit(sums, gpu="sim-l4-1", **JOB)
    pond.tick()
    pond.attempt(cancelled).train(1, 0)
    pond.tick(7)
    client.cancel(cancelled)
    pond.attempt(cancelled).die()
    for seconds in (0, 0, 60):
        pond.tick(seconds)
    pond.ray.cloud.nodes, removed = [], pond.now
    for _ in range(2):
        pond.tick(500)
    assert uncovered(operator) == {"boot": 30, "idle": 100, "warm": 40, "waived": 7}

    def total(*period):
        usage = operator.usage(*period)
        return sum(round(one.spend_usd * 1e6) for one in [*usage.teams, *usage.uncovered])

    assert total() == pytest.approx(0.85e6 * (removed - launched) / 3600, abs=10)
    bounds = [None, *(timestamp(launched + 33.3 * part) for part in range(11)), None]
    parts = [total(*period) for period in pairwise(bounds)]
    assert (sum(parts), parts[4]) == (total(), pytest.approx(0.85e6 * 33.3 / 3600, abs=2))
    for named in list(client.jobs()):
        client.delete_job(named)
    assert [total(*period) for period in pairwise(bounds)] == parts
    assert "uncovered" not in pond.ann.http.get("/v1/millpond/usage").json()
    assert "idle" not in pond.ann.http.get("/v1/millpond/usage.csv").text


def test_a_boot_is_the_operators_only_until_a_job_waits_for_it(start_pond, sums):
    pond = start_pond(cluster=SIMULATED)
    job = pond.ann.client.submit(sums, gpu="sim-l4-1", **JOB)
    pond.tick()
    pond.now += 20
    pond.ray.cloud.launch("sim-l4-1", seconds_ago=50)
    pond.tick()
    pond.tick(10)
    assert pond.ann.client.describe(job).billed_seconds == pytest.approx(30)
    assert uncovered(pond.member("ops", "olga", is_operator=True).client) == {"boot": 30}


def test_the_command_reads_a_period_here_or_over_http(pond, millpond, sums, monkeypatch):
    job = pond.ann.client.submit(sums, name="=1+1", **JOB)
    pond.tick()
    pond.tick(100)
    pond.attempt(job).succeed(stays=True)
    pond.tick()
    pond.tick(30)
    monkeypatch.setenv("MILLPOND_HOME", str(pond.service.settings.home))
    monkeypatch.delenv("MILLPOND_API_KEY", raising=False)
    shown = millpond("usage", "--since", "2020-01-01T09:00+01:00")[1]
    assert shown.startswith("Spend from 2020-01-01 08:00:00 UTC\n")
    assert "Warm workers without a job  local-cpu  30 s" in shown
    assert job.id not in millpond("usage", "--until", "2020-01-01")[1]

    monkeypatch.setenv("MILLPOND_URL", pond.url)
    monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)
    sheet = millpond("usage", "--csv", "--since", "2020-01-01")[1]
    [row] = csv.DictReader(io.StringIO(sheet.removeprefix("\ufeff")))
    assert (row["name"], row["since"]) == ("'=1+1", "2020-01-01T00:00:00.000Z")
    assert float(row["usd"]) == pond.ann.client.job(job).accrued_spend_usd > 0
    bad = pond.ann.http.get("/v1/millpond/usage", params={"since": "last week"})
    assert refusal(bad) == (422, "invalid_request", "since")


def test_dates_are_in_utc_unless_they_say_otherwise():
    assert Period.of(date(1970, 1, 2), "1970-01-02T03:00+02:00") == (86_400, 90_000)
    for since, until in [("2027-02-01", "2027-02-01"), ("01/02/2027", None), ("", None)]:
        with pytest.raises(InputError):
            Period.of(since, until)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ('Zoë\'s "best", 日本', 'Zoë\'s "best", 日本'),
        ("\t=cmd|'/c calc'!A0", "'=cmd|'/c calc'!A0"),
        ("a;=1+1;b\n@x", "a;'=1+1;b @x"),
        ("\uff1d1+1", "'\uff1d1+1"),
        *((name, f"'{name}") for name in ("-2", "1e-4", "007", "SEPT2", "True", "+x", "@x")),
        ("marketing 2 lr=1", "marketing 2 lr=1"),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(name, cell):
    job = JobSpend(job_id="job-1", name=name, state="failed", spend_usd=1e-6)
    users = [UserSpend(user_id="ann", spend_usd=1e-6, jobs=[job])]
    team = TeamSpend(team_id="red", spend_usd=1e-6, balance_usd=None, held_usd=0, users=users)
    sheet = Usage(teams=[team]).to_csv()
    [row] = csv.DictReader(io.StringIO(sheet.decode("utf-8-sig"), newline=""))
    assert (sheet[:3], row["name"], row["usd"]) == (b"\xef\xbb\xbf", cell, "0.000001")
