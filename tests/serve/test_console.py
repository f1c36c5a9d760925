"""The console's pages and guards, over HTTP. tests/e2e/test_console.py has the browser."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from millpond_platform.runs import events
from millpond_platform.store.keys import revoke_key
from millpond_serve.console import session
from millpond_serve.console.chart import MOST_POINTS, Point, draw
from millpond_serve.console.routes import job as job_routes
from millpond_serve.console.routes import job_list, new_job
from support.console import MARKUP, Page, Visitor, finish_with_replies
from support.rows import assistant, chat, user

SIMULATED = Path(__file__).parents[2] / "examples/simulated-cluster.yaml"
NEW, REVIEW, SIGN_IN = "/console/new", "/console/new/review", "/console/sign-in"
JOB = {"model": "tiny", "max_usd": 5, "epochs": 1, "batch_size": 2}


@pytest.fixture
def visit():
    with ExitStack() as clients:

        def start(member, is_signed_in=True):
            visitor = Visitor(member.url)
            clients.callback(visitor.http.close)
            if is_signed_in:
                assert visitor.sign_in(member.key).url.path == "/console"
            return visitor

        yield start


def routes(job_id):
    """Those behind the sign-in, taken from the routers, so that a new one is covered too."""
    found = [route for one in (job_routes, job_list, new_job) for route in one.router.routes]
    assert len(found) > 10
    return [
        (method, route.path.format(job_id=job_id, name="adapter"))
        for route in found
        for method in route.methods
    ]


def upload(visitor, content, name="sums.jsonl", files=None, **typed):
    files = {"trainingFileUpload": (name, content)} | (files or {})
    return visitor.send(visitor.get(NEW), NEW, files, **{"model": "tiny"} | typed)


def test_a_session_needs_a_key_and_ends_with_it(pond, visit, monkeypatch):
    bo = pond.member("red", "bo")
    stranger = visit(bo, is_signed_in=False)
    for method, path in routes("job-1"):
        assert stranger.http.request(method, path).url.path == SIGN_IN, path
    wrong = stranger.sign_in("wrong-kéy")
    assert (wrong.status, wrong.faulty_fields) == (403, ["key"])
    assert "wrong-k" not in wrong.response.text

    welcome = stranger.send(stranger.get(f"{NEW}?model=tiny"), SIGN_IN, key=f" {bo.key}\n")
    assert welcome.fields["model"] == "tiny"
    cookie = welcome.response.history[0].headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(cookie.split("; "))
    assert bo.key not in cookie
    pair = {"Cookie": cookie.partition(";")[0]}
    assert stranger.http.get("/v1/training/jobs", headers=pair).status_code == 401
    altered = {"Cookie": pair["Cookie"].replace("=", "=A", 1)}
    assert stranger.http.get(NEW, headers=altered, follow_redirects=False).status_code == 303

    with monkeypatch.context() as patched:
        later = time.time() + session.LIFETIME_SECONDS + 1
        patched.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda _: int(later))
        assert stranger.http.get(NEW, follow_redirects=False).status_code == 303
    assert stranger.send(welcome, "/console/sign-out").url.path == SIGN_IN
    assert stranger.get("/").url.path == SIGN_IN

    for elsewhere in ("//127.0.0.1:9/console", "/console/../docs", "/console\\x", "/v1/files"):
        form = stranger.get(SIGN_IN).fields | {"key": bo.key, "next": elsewhere}
        answer = stranger.http.post(SIGN_IN, data=form, follow_redirects=False)
        assert answer.headers["location"] == "/console"
    revoke_key(pond.service.database, bo.key)
    assert stranger.get("/console").url.path == SIGN_IN
    late = stranger.http.post(REVIEW, headers={"Referer": f"{pond.url}{REVIEW}?lr=1"})
    assert Page(late).fields["next"] == f"{REVIEW}?lr=1"


def test_a_job_is_shown_as_text_to_its_team_alone_and_no_forged_form_acts(pond, visit, sums):
    job = pond.ann.client.submit(sums, name=MARKUP, **JOB)
    pond.tick()
    ann, cy = visit(pond.ann), visit(pond.member("blue", "cy"))
    here, theirs = f"/console/jobs/{job.id}", cy.get(NEW).fields["csrf"]
    own = ann.get(here).fields["csrf"]
    for method, path in [*routes(job.id), ("POST", "/console/sign-out"), ("POST", SIGN_IN)]:
        if method == "POST":
            for token, site in [("", ""), (theirs, ""), ("é", ""), (own, "same-site")]:
                sent = ann.http.post(path, data={"csrf": token}, headers={"Sec-Fetch-Site": site})
                assert sent.status_code == 403, path
        if job.id in path:
            assert cy.http.request(method, path, data={"csrf": theirs}).status_code == 404, path
    assert pond.ann.client.job(job.id).state == "provisioning"
    assert "no jobs yet" in cy.get("/console").text
    assert cy.get(f"/console/compare?job={job.id}").status == 404
    borrowed = cy.get(f"{REVIEW}?model=tiny&trainingFile={pond.ann.client.upload(sums).id}")
    assert (borrowed.status, borrowed.faulty_fields) == (404, ["trainingFile"])
    assert "sums.jsonl" not in borrowed.text

    pond.attempt(job).emit(events.Note(text=MARKUP))
    pond.tick(10)
    finish_with_replies(pond.attempt(job))
    pond.tick()
    lost = f"/console/jobs/{MARKUP}"
    for path in ("/console", here, f"/console/compare?job={job.id}", lost):
        page = ann.get(path)
        assert MARKUP in page.text
        assert not [has for _, has in page.tags if has.keys() & {"onerror", "style"}]
        assert all(has["src"].startswith("/console/") for tag, has in page.tags if tag == "script")
        assert "default-src 'none'; script-src 'self';" in str(page.response.headers)
        assert page.response.headers["cache-control"] == "no-store"
    text = ann.get(here).text
    for shown in ("$0.01 of a $5.00 cap", "Held-out loss 1.0000 from 2.5000", f"No {MARKUP}"):
        assert shown in text
    for scored in ("Change: -1.500", "100% 68% to 100%", "+100 Better", "Before ✗ Exact match"):
        assert scored in text
    assert ann.http.get(f"{here}/log").headers["content-type"].startswith("text/plain")
    adapter = pond.ann.http.get(f"/v1/millpond/jobs/{job.id}/outputs/adapter").content
    assert ann.http.get(f"{here}/outputs/adapter").content == adapter

    older = (Path(__file__).parents[1] / "fixtures/run-v1/result.json").read_bytes()
    pond.service.storage("red").write(f"jobs/{job.id}/result.json", older)
    assert "no replies to show" in ann.get(here).text
    pond.service.storage("red").remove_folder(f"jobs/{job.id}")  # as retention would
    assert "other files have been deleted" in ann.get(here).text


def test_what_may_not_be_exported_is_not_shown(pond, visit, sums):
    file = pond.ann.client.upload(sums)
    draft = {"trainingFile": file.id, "model": "tiny", "maximumSpendUsd": 5}
    built = pond.ann.http.post("/v1/millpond/submissions", json=draft | {"exportApproved": False})
    made = pond.ann.http.post("/v1/training/jobs", json=built.json()).json()
    pond.tick()
    finish_with_replies(pond.attempt(pond.ann.client.job(made["id"])))
    pond.tick()
    ann, here = visit(pond.ann), f"/console/jobs/{made['id']}"
    assert "without approval for export" in ann.get(here).text
    assert MARKUP not in ann.get(here).text
    assert ann.get(f"{here}/outputs/result").status == 403
    again = f"{REVIEW}?model=tiny&trainingFile={file.id}"
    pages = [ann.get(again), ann.get(f"{again}&chatTemplate={file.id}")]
    assert [(page.status, "Add the numbers" in page.text) for page in pages] == [
        (200, False),
        (403, False),
    ]


def test_only_its_owner_recovers_a_job_and_only_once(pond, visit, sums):
    job = pond.ann.client.submit(sums, **JOB)
    pond.tick()
    attempt, ann, here = pond.attempt(job), visit(pond.ann), f"/console/jobs/{job.id}"
    attempt.train(1, 4)
    attempt.save(3)
    assert "Cancelling" in ann.send(ann.get(here), f"{here}/cancel").text
    attempt.die()
    pond.tick(10)
    page = ann.get(here)
    late = ann.send(page, f"{here}/stop")
    assert (late.status, "already cancelled" in late.text) == (409, True)
    assert "Only ann" in visit(pond.member("red", "bo")).get(here).text

    asked = {"checkpointId": "step-0000003-attempt-001"}
    refused = ann.send(page, f"{here}/recover", maximumSpendUsd="lots", **asked)
    assert refused.faulty_fields == ["maximumSpendUsd"]
    assert refused.fields["maximumSpendUsd"] == "lots"
    first, second = (ann.send(page, f"{here}/recover", **asked) for _ in range(2))
    assert first.url == second.url != page.url
    assert "Training loss 0.3333 at step 3" in first.text  # its source's, up to the checkpoint


def test_a_form_keeps_what_was_typed_and_makes_one_job(start_pond, visit, sums):
    pond = start_pond(cluster=SIMULATED, max_upload_bytes=10_000)
    ann = visit(pond.ann)
    for content, name, status in [(b" " * 10_001, "a.csv", 413), (b"x", "a.docx", 422)]:
        page = upload(ann, content, name, lr="1e-3")
        assert (page.status, page.faulty_fields) == (status, ["trainingFile"])
        assert page.fields["lr"] == "1e-3"
    assert upload(ann, b" " * 200_000).status == 413

    bad = [chat(user(MARKUP), assistant("Fine.")), chat(user("No reply."))]
    rows = "".join(json.dumps(row) + "\n" for row in bad).encode() + sums.read_bytes()
    page = upload(ann, rows, rank="0", epochs="1")
    assert page.faulty_fields == ["rank"]
    assert "“LoRA rank” is 0" in page.text
    wrong = [("lr", "fast"), ("lr", "nan"), ("model", "/etc"), ("samples", "1.5")]
    for field, typed in [*wrong, ("answerRegex", "("), ("encoding", "e" * 4_000)]:
        refused = ann.send(page, NEW, **{"rank": "4", "skipBadRows": "on", field: typed})
        assert (refused.faulty_fields, refused.fields[field]) == ([field], typed)

    checked = ann.send(page, NEW, rank="4")
    for shown in ("1 row is bad", "with “Leave out bad rows”", "sums.jsonl, line 2", MARKUP):
        assert shown in checked.text
    assert "maximumSpendUsd" not in checked.fields
    priced = ann.send(page, NEW, rank="4", skipBadRows="on", answerRegex=r"\d+ ")
    assert "Rows 13 of 14 read" in priced.text
    offerings = pond.ray.stock().offerings
    assert all(one.id in priced.text for one in offerings)
    assert float(priced.fields["maximumSpendUsd"]) > 0
    assert not list(pond.ann.client.jobs())

    two = next(one.id for one in offerings if one.gpu_count == 2)
    low = ann.send(priced, REVIEW, maximumSpendUsd="0.000001", name="Monday", gpu=two)
    assert low.faulty_fields == ["maximumSpendUsd"]
    back = ann.send(low, f"{NEW}/back").fields
    assert (back["name"], back["gpu"], back["rank"]) == ("Monday", two, "4")
    assert "maximumSpendUsd" not in ann.send(priced, f"{NEW}/back").fields

    first, second = (ann.send(low, REVIEW, maximumSpendUsd="$4") for _ in range(2))
    [named] = pond.ann.client.jobs()
    assert first.url.path == second.url.path == f"/console/jobs/{named.job.id}"
    submission = pond.ann.client.describe(named.job.id).submission
    assert (named.name, submission["budget"]["maximumSpendUsd"]) == ("Monday", 4)
    assert submission["job"]["recipe"]["lora"]["rank"] == 4
    assert submission["job"]["recipe"]["millpond"]["answerRegex"] == r"\d+ "
    assert submission["gpuSelection"]["availabilityId"] == two
    assert ann.send(low, REVIEW, maximumSpendUsd="5").status == 409


def test_a_chat_template_is_used_and_runs_only_in_the_sandbox(start_pond, visit, sums):
    def with_template(pond, source):
        files = {"chatTemplateUpload": ("mine.jinja", source)}
        return upload(visit(pond.ann), sums.read_bytes(), files=files)

    pond = start_pond()
    turns = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    assert "<user>What is 0 + 0?<|im_end|><assistant>0" in with_template(pond, turns).text
    refused = with_template(pond, b"messages\xff")
    assert refused.faulty_fields == ["chatTemplate"]
    assert "Use sums.jsonl" in refused.text
    endless = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3 + turns
    assert "took over 0.3 seconds" in with_template(start_pond(check_seconds=0.3), endless).text


def test_unknown_pages_and_cursors_are_refused_as_pages(pond, visit):
    ann = visit(pond.ann)
    many = "&".join(f"job={number}" for number in range(7))
    for path, status in [
        ("/x", 404),
        ("?after=x", 422),
        ("/compare", 422),
        (f"/compare?{many}", 422),
    ]:
        page = Page(ann.http.get(f"/console{path}"))
        assert (page.status, "Go to the jobs" in page.text) == (status, True)


@pytest.mark.parametrize("losses", [[0.0], [2.0, 2.0], [3.0, 0.0], [9e8, 1e-9], [1.25, 1.2501]])
def test_a_chart_holds_every_point(losses):
    chart = draw([[Point(*pair) for pair in enumerate(losses, 1)], []], len(losses))
    markers = chart.traces[0].markers
    assert [marker.point.loss for marker in markers] == losses
    assert all(0 <= marker.x <= 100 and 0 <= marker.y <= 100 for marker in markers)
    assert (markers[0].y < markers[-1].y) == (losses[0] > losses[-1])
    assert len({tick.label for tick in chart.losses}) == len(chart.losses) >= 2


def test_a_long_run_is_thinned_and_its_spike_still_shows():
    run = [Point(step, 4 if step == 777 else 1) for step in range(1, 10_001)]
    [trace] = draw([run], len(run)).traces
    assert len(trace.line.split()) <= MOST_POINTS
    assert min(float(point.split(",")[1]) for point in trace.band.split()) == 0
