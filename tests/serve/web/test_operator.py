"""An operator's key over every team's jobs, and keys that expire."""

import time

import httpx
import pytest
from sqlalchemy import update

from millpond_platform.store.keys import Caller, create_key
from millpond_platform.store.tables import JobRow, KeyRow
from support.console import MARKUP, SIGN_IN, Visitor
from support.service import refusal

ALL_JOBS = "/v1/millpond/operator/jobs"


@pytest.fixture
def operator(pond):
    return pond.member("ops", "olga", is_operator=True)


@pytest.fixture
def jobs(pond, sums):
    members = (pond.ann, pond.member("blue", "cy"))
    return [one.client.submit(sums, model="tiny", max_usd=1, name=MARKUP) for one in members]


def test_an_operator_lists_and_cancels_but_reads_no_data(pond, operator, jobs):
    def listed(**query):
        page = operator.http.get(ALL_JOBS, params=query).json()
        return [one["job"]["id"] for one in page["jobs"]], page["nextCursor"]

    red, blue = (job.id for job in jobs)
    assert listed() == ([blue, red], None)
    assert listed(team="red") == ([red], None)
    assert listed(limit=1) == ([blue], blue)
    assert listed(limit=1, cursor=blue) == ([red], None)

    assert operator.http.post(f"{ALL_JOBS}/{red[:14]}/cancel").json()["job"]["id"] == red
    pond.tick()
    assert pond.ann.client.job(red).state == "cancelled"
    said = [line.message for line in pond.ann.client.logs(red)]
    assert "The operator olga asked to cancel the job." in said
    assert listed(unfinished=True) == ([blue], None)
    for route in ("", "/logs", "/outputs"):
        assert operator.http.get(f"/v1/training/jobs/{red}{route}").status_code == 404


def test_a_prefix_must_name_one_job(pond, operator, jobs):
    with pond.service.database.writing() as session:
        twin = session.get_one(JobRow, 1)
        session.expunge(twin)
        columns = {one.name: getattr(twin, key) for key, one in JobRow.__mapper__.columns.items()}
        changed = {"number": 3, "id": f"{twin.id[:-1]}x", "team": "green", "state": "failed"}
        session.execute(JobRow.__table__.insert().values(columns | changed))
    for name, status in [(twin.id[:-1], 409), ("job-", 404), ("job-%25%25%25%25", 404)]:
        assert operator.http.post(f"{ALL_JOBS}/{name}/cancel").status_code == status
    assert pond.ann.client.job(jobs[0].id).state == "queued"


def test_the_console_lets_only_an_operator_cancel(pond, operator, jobs):
    route, olga, ann = f"/console/all-jobs/{jobs[1].id}/cancel", *map(Visitor, [pond.url] * 2)
    home = ann.sign_in(pond.ann.key)
    assert "/console/all-jobs" not in home.links
    assert [ann.get("/console/all-jobs").status, ann.send(home, route).status] == [403, 403]

    assert "/console/all-jobs" in olga.sign_in(operator.key).links
    page = olga.get("/console/all-jobs")
    assert page.text.count(MARKUP) == 2
    assert olga.send(page, route, csrf="wrong").status == 403
    assert "Cancelling" in olga.send(page, route).text


def test_a_key_and_its_sessions_end_when_it_expires(pond):
    key, row = create_key(pond.service.database, Caller("red", "bo"), time.time() + 3600)
    url, headers = f"{pond.url}/v1/training/jobs", {"Authorization": f"Bearer {key}"}
    browser = Visitor(pond.url)
    assert httpx.get(url, headers=headers).is_success
    assert browser.sign_in(key).url.path == "/console"

    with pond.service.database.writing() as session:
        session.execute(update(KeyRow).filter_by(id=row.id).values(expires_at=86_400))
    response = httpx.get(url, headers=headers)
    assert refusal(response)[:2] == (401, "unauthenticated")
    assert "This key expired at 1970-01-02T00:00:00Z." in response.text
    assert browser.get("/console").url.path == SIGN_IN
    assert "This key expired at" in browser.sign_in(key).text
