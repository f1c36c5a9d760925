"""A deleted job or model is gone from every file, and the ledger keeps its sums."""

import io
import json
import re
import shutil

import openai
import pytest
from sqlalchemy import text

from millpond import ConflictError, InputError, NotFoundError
from millpond_platform.backup.references import read_references
from millpond_platform.common.errors import GraderError
from millpond_platform.scheduler import job_deletion
from millpond_platform.system.storage import Storage
from support.adapters import save_random_adapter
from support.openpond import bundle, control, preparation, project_save, recipe, submission
from support.remnants import GRADER, JOB, MARKER, Killed, finish, marked_data, marked_job, remnants
from support.service import refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls fine-tuning
DAY = 24 * 3600


def test_a_deleted_job_leaves_only_its_cost(start_pond, database_url, tmp_path, visit):
    pond = start_pond(database_url=database_url.replace("/millpond.db", "/home/m"))
    client, operator = pond.ann.client, pond.member("ops", "olga", is_operator=True)
    job = finish(pond, marked_job(client, tmp_path), fails=True)
    places = ["files/", "cache/", "red/tokens/", "events/", "result.json", "run.json", "ray.log"]
    for place in places + ["m-wal"] * pond.service.database.is_local:
        assert any(place in path for path in remnants(pond)), place
    [before] = client.usage().teams
    with pytest.raises(NotFoundError):
        pond.member("blue", "bob").client.delete_job(job.id)

    [listed] = operator.http.get("/v1/millpond/operator/jobs").json()["jobs"]
    assert MARKER in client.job(job.id).terminal_reason
    assert listed["job"]["terminalReason"] == GraderError.code

    deleted = client.delete_job(f"On {MARKER}")
    assert (deleted.id, deleted.is_deleted, len(deleted.uploads)) == (job.id, True, 1)
    assert remnants(pond) == []
    assert pond.service.storage("red").files_in("") == {}
    with pond.service.database.reading() as session:  # whose files PostgreSQL keeps elsewhere
        for table in job_deletion.JobRow.metadata.tables:
            assert MARKER not in str(session.execute(text(f"SELECT * FROM {table}")).all()), table
    [after] = client.usage().teams
    assert after.spend_usd == after.users[0].jobs[0].spend_usd == before.spend_usd > 0

    metrics = pond.ann.http.get("/metrics").text
    assert 'millpond_jobs{state="failed",team="red"} 0.0' in metrics
    assert f'millpond_spend_usd{{team="red"}} {after.spend_usd}' in metrics

    console = visit(pond.ann)
    for template, methods in pond.api.openapi()["paths"].items():
        if "get" in methods and "usage" not in template:
            answer = operator if "/operator/" in template else pond.ann
            reply = answer.http.get(re.sub(r"\{.*?\}", job.id, template))
            assert reply.status_code == 404 if "{" in template else job.id not in reply.text
    assert job.id not in console.get("/console").text
    assert console.get(f"/console/jobs/{job.id}").status == 404
    for name in (job.id, job.id[:10], job_deletion.DELETED_NAME):
        with pytest.raises(NotFoundError):
            client.delete_job(name)
    assert pond.ann.http.get("/v1/millpond/jobs", params={"cursor": job.id}).is_success

    assert list(pond.ray.groups) == [f"{job.id}-1"]
    pond.tick(600)
    assert pond.ray.groups == {}


def test_a_killed_deletion_is_finished_and_ends_the_warm_workers(pond, tmp_path, monkeypatch):
    def killed(*_):
        raise Killed

    job = finish(pond, marked_job(pond.ann.client, tmp_path), stays=True)
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "remove", killed)
        with pytest.raises(Killed):
            job_deletion.delete_job(pond.service, "red", job.id, keep_uploads=False)
    assert list(pond.ann.client.jobs()) == []
    assert read_references(pond.service.database).jobs == []  # so a backup copies none of it
    assert remnants(pond)
    pond.tick(1)  # 101 seconds on, as the reconciler's clock has it
    pond.tick(1)
    assert remnants(pond) == []
    assert pond.ray.groups[f"{job.id}-1"].ended_at
    pond.tick(61)
    assert pond.ray.groups == {}
    assert pond.service.storage("red").files_in("") == {}


def test_what_came_of_a_deleted_job_or_model_goes_on(pond, sums, visit):
    client, models = pond.ann.client, pond.ann.openai.models
    failed = finish(pond, client.submit(sums, **JOB), fails=True)
    recovered = client.recover(failed.id, max_usd=5)
    deleted = client.delete_job(failed.id)
    assert (deleted.derived_jobs, deleted.uploads) == ([recovered.id], [])
    with pytest.raises(ConflictError, match="is still queued"):
        client.delete_job(recovered.id)
    finish(pond, recovered)
    assert visit(pond.ann).get(f"/console/jobs/{recovered.id}").status == 200

    name = models.retrieve(recovered.id).id
    for other, says in [("tiny", "base model"), (f"{name}:ckpt-step-6", "only with its model")]:
        with pytest.raises(openai.BadRequestError, match=says):
            models.delete(other)
    with pytest.raises(openai.NotFoundError):
        pond.member("blue", "bob").openai.models.delete(name)
    [held] = client.files().jobs
    assert models.delete(name).model_dump() == {"id": name, "object": "model", "deleted": True}
    [left] = client.files().jobs
    assert (left.bytes, left.model_bytes) == (held.bytes - held.model_bytes, 0)
    files = pond.service.storage("red").files_in("")
    assert [path for path in files if path.endswith((".safetensors", ".tar"))] == []
    assert [one.id for one in models.list()] == ["tiny"]
    assert client.result(recovered.id).steps == 6
    for gone in (
        lambda: models.delete(name),
        lambda: pond.ann.openai.chat.completions.create(
            model=name, messages=[{"role": "user", "content": "Hi"}]
        ),
        lambda: client.submit(sums, resume_from=recovered.id, **JOB),
        lambda: client.recover(recovered.id, max_usd=5, evaluation_only=True),
    ):
        with pytest.raises((openai.NotFoundError, InputError), match="has been deleted"):
            gone()
    page = visit(pond.ann).get(f"/console/jobs/{recovered.id}")
    assert "weights and checkpoints were deleted" in page.text


def test_a_deleted_recovery_leaves_its_sources_page(pond, sums, visit):
    client, console = pond.ann.client, visit(pond.ann)
    page = f"/console/jobs/{finish(pond, client.submit(sums, **JOB), fails=True).id}"

    def recovered(**fields):
        made = console.send(console.get(page), f"{page}/recover", **fields).url.path
        client.cancel(name := made.rpartition("/")[2])
        pond.tick()
        return name

    first, second = recovered(), recovered(another="on")
    client.delete_job(first)
    assert first not in console.get(page).response.text
    third = recovered(another="on")
    assert third != second
    for name in (second, third):
        client.delete_job(name)
    assert "Recovered as" not in console.get(page).text
    assert recovered() not in (first, second, third)


def test_deleting_a_chains_models_leaves_none_of_their_weights(pond, sums, tiny_model):
    client = pond.ann.client
    parent = client.submit(sums, **JOB)
    pond.tick()
    attempt, template = pond.attempt(parent), (tiny_model / "chat_template.jinja").read_text()
    attempt.train(1, steps := attempt.run.plan.schedule.steps)
    attempt.publish(steps)
    folder = attempt.folder.storage.local_path / "adapter"
    shutil.rmtree(folder)
    save_random_adapter(folder, attempt.run.plan, template, seed=1)
    attempt.end()
    pond.tick()
    child = finish(pond, client.submit(sums, resume_from=parent.id, **JOB))
    client.delete_model(child)
    assert client.delete_model(parent).derived_jobs == []
    files = pond.service.storage("red").files_in("")
    assert [path for path in files if path.endswith((".safetensors", ".tar"))] == []


def test_no_job_is_queued_on_a_model_whose_files_are_going(pond, sums, tiny_model, monkeypatch):
    client = pond.ann.client
    base = client.submit(sums, full=True, **JOB)
    pond.tick()
    pond.attempt(base).succeed_with_model(tiny_model)
    pond.tick(1)
    failed = finish(pond, client.submit(sums, resume_from=base.id, **JOB), fails=True)
    monkeypatch.setattr(job_deletion, "purge_model", lambda *_: None)
    client.delete_model(base)
    with pytest.raises(ConflictError, match=f"The model of {base.id} has been deleted"):
        client.recover(failed.id, max_usd=5)


def test_a_bundle_goes_with_its_job_or_by_itself(pond, tiny):
    client, training = pond.ann.client, pond.ann.ponder.training
    name = training.stage_artifact(staged := bundle(tiny))["artifactRef"]
    job = training.create_job(submission(tiny, staged))["id"]
    with pytest.raises(ConflictError, match=job):
        client.delete_file(name)
    client.cancel(job)
    pond.tick()
    client.delete_job(job, keep_uploads=True)
    assert [(one.id, one.used_by) for one in client.files().uploads] == [(name, [])]
    client.delete_file(name)
    assert client.files().uploads == []
    assert pond.service.storage("red").files_in("") == {}


def test_a_preparation_whose_graders_have_expired_is_not_estimated(pond, tiny, sums):
    client, ponder = pond.ann.client, pond.ann.ponder
    graded = client.describe(client.submit(sums, grader=GRADER, samples=1, **JOB)).recipe
    own = recipe(tiny) | {
        "millpond": {key: graded["millpond"][key] for key in ("graders", "samples")}
    }
    project = ponder.models.save_configuration(
        project_save(tiny, recipe=own, preferredRetentionDays=1)
    )
    prepared = ponder.training.prepare_run(preparation(project, client.upload(sums)))
    plan = prepared["plan"]
    started = ponder.training.start_preparation(plan["id"], control(prepared))
    source = {"kind": "preparation", "id": plan["id"], "planHash": plan["contentHash"]}
    asked = {"schemaVersion": "openpond.trainingEstimateRequest.v1", "teamId": "red"}
    asked["source"] = source | {"expectedRevision": 2}
    assert pond.ann.http.post("/v1/training/estimates", json=asked).json().get("status")
    client.cancel(started["jobId"])
    pond.tick()
    pond.tick(2 * DAY)
    reply = pond.ann.http.post("/v1/training/estimates", json=asked)
    assert refusal(reply) == (409, "data_deleted", "source.id")


def test_the_command_shows_what_goes_and_asks_first(pond, sums, millpond, monkeypatch):
    class Typed(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("MILLPOND_URL", pond.url)
    monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)
    client, upload = pond.ann.client, pond.ann.client.upload(sums)
    first = finish(pond, client.submit(sums, name="first", **JOB))
    second = client.submit(sums, name="second", **JOB)
    status, listing, _ = millpond("files")
    assert status == 0
    assert "reserved" in listing
    assert "has no quota" in listing
    assert re.search(f"{upload.id} +sums.jsonl .* KB +job-\\w+, job-\\w+\n", listing)

    for arguments, says in [
        (["first"], "no terminal to ask on. Add --yes"),
        (["first", "second", "--yes"], "still queued, so nothing was deleted. Add --cancel"),
        (["first", f"file-{'0' * 16}", "--yes"], "has no upload"),
        ([upload.id, "--model-only"], "only jobs"),
    ]:
        status, _, errors = millpond("delete", *arguments)
        assert status == 2
        assert says in errors
    monkeypatch.setattr("sys.stdin", Typed("no\nyes\n"))
    status, _, errors = millpond("delete", "first")
    assert status == 2
    assert f"{first.id} ('first', by ann)" in errors
    assert "is kept" in errors
    assert len(client.files().jobs) == 2

    assert millpond("delete", "first", "--model-only", "--yes")[0] == 0
    shown = millpond("status", "first")[1]
    assert "Weights   deleted" in shown
    assert "download" not in shown

    monkeypatch.setattr("millpond.job_client.time.sleep", lambda _: pond.tick())
    status, output, errors = millpond("delete", "first", "second", "--cancel", "--json")
    assert status == 0
    assert "goes with it" in errors
    assert "is kept" not in errors
    assert [one["id"] for one in json.loads(output)["jobs"]] == [second.id, first.id]
    assert client.files().team.used_bytes == 0


def test_the_console_asks_first_and_checks_its_token(pond, sums, visit):
    client, console = pond.ann.client, visit(pond.ann)
    job = finish(pond, client.submit(sums, name="<b>bold</b>", **JOB))
    upload = client.upload(sums)
    routes = [f"/console/jobs/{job.id}/delete-model", f"/console/jobs/{job.id}/delete"]
    routes.append(f"/console/files/{upload.id}/delete")
    assert {*routes[1:]} <= {*console.get("/console/files").links}
    for route in routes:
        before, page = client.files(), console.get(route)
        assert "cannot be undone" in page.text
        assert "<b>bold" not in page.response.text
        assert console.send(page, route, csrf="forged").status == 403
        assert client.files() == before
        assert console.send(page, route, keepUploads="on").status == 200
        assert client.files().team.used_bytes < before.team.used_bytes
    assert "Your team has no uploads" in console.get("/console/files").text


def test_a_sweep_keeps_its_sum_and_goes_with_its_last_job(pond, tmp_path, millpond, monkeypatch):
    monkeypatch.setenv("MILLPOND_URL", pond.url)
    monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)
    client = pond.ann.client
    first, second = sweep = client.sweep(marked_data(tmp_path), [0.01, 0.02], **JOB)
    for job in sweep:
        finish(pond, job)
    route = f"/v1/millpond/sweeps/{sweep.id}"
    before = pond.ann.http.get(route).json()
    client.delete_job(first)
    after = pond.ann.http.get(route).json()
    assert [one["job"]["id"] for one in after["jobs"]] == [second.id]
    assert after["spendUsd"] == before["spendUsd"] > 0
    assert millpond("delete", sweep.id, "--yes")[:2] == (0, f"Deleted {second.id}.\n")
    assert pond.ann.http.get(route).status_code == 404
    assert remnants(pond) == []
