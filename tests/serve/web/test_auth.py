"""Keys, teams, media types and limits, over every route."""

import re

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from millpond_platform.store.keys import revoke_key
from support.openpond import bundle, control, preparation, project_save
from support.service import refusal

JOBS = "/v1/training/jobs"
PROTOCOL = "application/vnd.openpond.training+json;version="


def routes(pond):
    listed = pond.api.openapi()["paths"]
    return [(method.upper(), path) for path in listed for method in listed[path]]


def test_only_health_and_the_docs_are_open(pond):
    revoked = pond.member("red", "bo").key
    revoke_key(pond.service.database, revoked)
    assert len(routes(pond)) > 30
    stranger = pond.member("red", "di").http
    del stranger.headers["Authorization"]
    for method, path in [*routes(pond), ("GET", "/not/a/route")]:
        for key in (None, "Bearer wrong", f"Bearer {revoked}", f"Basic {pond.ann.key}"):
            headers = {"Authorization": key} if key else {}
            response = stranger.request(method, path, headers=headers)
            if path == "/healthz":
                assert response.status_code == 200
            else:
                assert refusal(response)[:2] == (401, "unauthenticated"), path

    page = httpx.get(f"{pond.url}/docs").text
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(links) >= 3
    assert all(link[0] == "/" and httpx.get(pond.url + link).is_success for link in links)


def test_nothing_of_another_team_can_be_seen_or_touched(pond, tiny, sums):
    ann, cy = pond.ann, pond.member("blue", "cy")
    upload, job = (
        ann.client.upload(sums),
        ann.client.submit(sums, model="tiny", max_usd=1, full=True),
    )
    pond.tick()
    pond.attempt(job).succeed_with_scores(lambda _: 1, ["yes"])
    pond.tick()
    project = ann.ponder.models.save_configuration(project_save(tiny))
    prepared = ann.ponder.training.prepare_run(preparation(project, upload))
    ids = {"job_id": job.id, "file_id": upload.id, "project_id": project["id"], "name": "adapter"}
    ids |= {"preparation_id": prepared["plan"]["id"], "model": job.id}
    ids["upload_id"] = ann.http.post("/v1/uploads", json={"filename": "a", "bytes": 1}).json()["id"]
    ids["evaluation_id"] = f"{job.id}:candidate"
    ids["bundle_id"] = ann.ponder.training.stage_artifact(bundle(tiny))["artifactRef"]
    ids["sweep_id"] = ann.client.sweep(sums, [0.01, 0.02], model="tiny", max_usd=5).id
    ids["file"] = "model.safetensors"
    for method, path in routes(pond):
        url = path.format(team="red", **ids)
        if path.startswith("/v1/millpond/operator/"):
            for member in (ann, cy):
                assert refusal(member.http.request(method, url))[:2] == (403, "operator_only")
        elif "{" in path and method != "PUT":  # which would make a project of their own
            body = (
                control(prepared) | {"teamId": "blue"} if "prep" in path else {"expectedVersion": 1}
            )
            if path.endswith("/recover"):
                body |= {"checkpointId": "step-0000006-attempt-001", "idempotencyKey": "k" * 16}
                body |= {"maximumSpendUsd": 1, "maximumWallSeconds": 600}
            if path.endswith("/complete"):
                body = {"part_ids": ["part-1"]}
            assert refusal(cy.http.request(method, url, json=body))[0] == 404, path
            assert method != "GET" or ann.http.get(url).is_success
        elif method == "GET":
            seen = cy.http.get(url).text
            assert not [name for name in (*ids.values(), '"red"') if name in seen], path
    assert cy.http.get("/v1/millpond/deletion-preview", params={"job": job.id}).status_code == 404
    draft = {"trainingFile": cy.client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 1}
    others = dict.fromkeys(["trainingFile", "validationFile", "keptOutFile"], upload.id)
    others |= dict.fromkeys(["resumeFrom", "reuse"], job.id)
    for route in ("jobs", "checks", "quotes", "submissions"):
        for field, name in others.items():
            response = cy.http.post(f"/v1/millpond/{route}", json=draft | {field: name})
            assert refusal(response)[::2] == (404, field), route


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Accept": ""}, 200),
        ({"Accept": "*/*"}, 200),
        ({"Accept": f"{PROTOCOL}2"}, 200),
        ({"Accept": f"{PROTOCOL}3, {PROTOCOL}2"}, 200),
        ({"Accept": f"{PROTOCOL}3"}, 406),
        ({"X-OpenPond-Team-Id": "red"}, 200),
        ({"X-OpenPond-Team-Id": "blue"}, 403),
    ],
)
def test_headers(headers, status, pond):
    assert pond.ann.http.get(JOBS, headers=headers).status_code == status


def test_bodies_are_bounded_while_they_are_read(start_pond):
    http = start_pond(max_upload_bytes=1000).ann.http

    def endless(first=b""):
        yield first
        for _ in range(40):
            yield b" " * (1 << 16)

    form = {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
    for path, options, *expected in [
        (JOBS, {"content": endless()}, 413, "payload_too_large"),
        (JOBS, {"content": b" " * (2**20 + 1)}, 413, "payload_too_large"),
        (
            "/v1/model-projects/configuration/save",
            {"content": b" " * (2**19 + 1)},
            413,
            "payload_too_large",
        ),
        ("/v1/files", {"content": endless(part), "headers": form}, 413, "payload_too_large"),
        ("/v1/files", {"files": {"file": ("a.jsonl", b" " * 1001)}}, 413, "payload_too_large"),
        ("/v1/files", {"content": b"nonsense", "headers": form}, 400, "invalid_form"),
        ("/v1/files", {"json": {}}, 422, "invalid_request"),
        ("/v1/training/artifacts", {"content": b"[" * 100_000}, 400, "nesting_too_deep"),
        *(
            (f"/v1/millpond/{route}", {"content": endless()}, 413, "payload_too_large")
            for route in ("jobs", "checks", "quotes")
        ),
        (JOBS, {"content": b"{"}, 400, "invalid_json"),
        (JOBS, {"content": b""}, 400, "invalid_json"),
        (JOBS, {"json": []}, 422, "invalid_request"),
        (JOBS, {"content": b'{"\\ud800": 1}'}, 422, "invalid_request"),
        (JOBS, {"data": {"a": 1}}, 415, "unsupported_media_type"),
        (
            JOBS,
            {"content": b"{}", "headers": {"Content-Type": f"{PROTOCOL}1"}},
            415,
            "unsupported_media_type",
        ),
        ("/v1/training/capabilities", {}, 405, "method_not_allowed"),
        ("/v1/training/nothing", {}, 404, "route_not_found"),
    ]:
        assert list(refusal(http.post(path, **options))[:2]) == expected, (path, options)
    assert refusal(http.get(f"{JOBS}?limit=1001")) == (422, "invalid_request", "limit")


def test_files_through_the_openai_package(pond, sums):
    files = openai.OpenAI(base_url=f"{pond.url}/v1", api_key=pond.ann.key, max_retries=0).files
    name = 'C:\\data\\wöchentlich "1"; x.jsonl'
    made = [
        files.create(file=(n, sums.read_bytes()), purpose="fine-tune") for n in (name, "b", "c")
    ]
    assert made[0].filename.startswith("wöchentlich ")
    assert made[0].bytes == sums.stat().st_size
    assert [file.id for file in files.list(limit=2, order="asc")] == [file.id for file in made]
    assert files.retrieve(made[0].id) == files.wait_for_processing(made[0].id) == made[0]
    assert files.content(made[0].id).read() == sums.read_bytes()
    assert files.delete(made[0].id).deleted
    assert len(pond.service.storage("red").names_in("files")) == 2
    with pytest.raises(openai.NotFoundError):
        files.content(made[0].id)
    for file, message in [(("a.docx", b"x"), "does not read .docx"), (("a.csv", b""), "is empty")]:
        with pytest.raises(openai.UnprocessableEntityError, match=message):
            files.create(file=file, purpose="fine-tune")


def test_metrics_cover_a_team_or_for_the_operator_all(pond, sums):
    pond.ann.client.submit(sums, model="tiny", max_usd=1)
    pond.tick()
    pond.tick(10)

    def spend(member):
        families = text_string_to_metric_families(member.http.get("/metrics").text)
        [family] = [family for family in families if family.name == "millpond_spend_usd"]
        return {sample.labels["team"]: sample.value for sample in family.samples}

    assert spend(pond.member("blue", "cy")) == {"blue": 0}
    assert spend(pond.member("ops", "di", is_operator=True)) == {"ops": 0, "red": 0.01}


def test_health_needs_a_reconciler(pond):
    pond.reconciler.lease.release()
    assert refusal(httpx.get(f"{pond.url}/healthz"))[:2] == (503, "service_unavailable")
