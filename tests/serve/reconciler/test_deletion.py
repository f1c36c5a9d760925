"""A deleted or expired upload leaves neither its text nor tokens that decode to it."""

import itertools
import json
import time
from contextlib import suppress
from datetime import UTC, datetime

import openai
import pyarrow as pa
import pytest
from pyarrow import fs
from sqlalchemy import text
from tokenizers import Tokenizer

from millpond import ConflictError, NotFoundError
from millpond_platform.admission.inputs import store_upload
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.grading.matching import judge
from millpond_platform.results import events
from millpond_platform.scheduler import deletion, retention
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import JobRow
from support.bucket import running_gcs
from support.old_database import take_back
from support.rows import assistant, chat, user, write_jsonl
from support.service import refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls fine-tuning
SECRET = "Quillfeather"
JOB = {"model": "tiny", "max_usd": 5, "epochs": 1, "batch_size": 2, "samples": 1}
DAY = 24 * 3600


class Killed(BaseException):
    pass


@pytest.fixture
def secret(tmp_path):
    rows = [chat(user(f"Who is {SECRET} {n}?"), assistant(f"{SECRET} it is")) for n in range(12)]
    return write_jsonl(tmp_path / "patients.jsonl", rows)


@pytest.fixture
def leaks(tiny_model, tmp_path):
    """Every file in the service's home that holds the secret, as text or as tokens."""
    tokenizer, home = Tokenizer.from_file(str(tiny_model / "tokenizer.json")), tmp_path / "home"

    def holds_it(content):
        if not content.startswith(b"ARROW1"):
            return SECRET.encode() in content
        ids = pa.ipc.open_file(content).get_batch(0)["tokenIds"].flatten().flatten()
        return SECRET in tokenizer.decode(ids.to_pylist())

    return lambda: [
        str(path.relative_to(home))
        for path in home.rglob("*")
        if path.is_file() and holds_it(path.read_bytes())
    ]


def sample(attempt, step, generated):
    passed = judge(SECRET, generated)
    reply = events.Reply(prompt=f"{SECRET}?", expected=SECRET, generated=generated, passed=passed)
    measured = events.Evaluated(step=step, loss=1, seconds=1, rows=[(10, 10)])
    attempt.emit(measured, events.Sampled(step=step, replies=[reply]))


def finish(pond, job, first=1):
    pond.tick()
    attempt = pond.attempt(job)
    last = attempt.run.plan.schedule.steps
    attempt.train(first, last)
    sample(attempt, 0, f"Not {SECRET}")
    sample(attempt, last, SECRET)
    attempt.save(last)
    attempt.folder.storage.write("adapter/adapter_model.safetensors", b"weights")
    published = {"step": last, "weights_step": last, "loss": 1, "out_of_time": False}
    attempt.emit(events.Published(adapter_sha256="a" * 64, **published))
    attempt.end()
    pond.tick()
    return job


def test_a_deleted_file_leaves_nothing_and_its_job_still_downloads(
    start_pond, database_url, secret, sums, leaks, tmp_path
):
    pond = start_pond(database_url=database_url)
    client, upload = pond.ann.client, pond.ann.client.upload(secret)
    job = finish(pond, client.submit(upload, **JOB))
    client.estimate(upload, max_examples=5, **JOB)  # which leaves tokens of no job
    queued = client.submit(sums, **JOB)
    before = client.outputs(job.id)
    for place in ("files/", "cache/", "red/tokens/", "train.arrow", "events/", "result", "candid"):
        assert any(place in path for path in leaks()), place

    assert pond.ann.openai.files.delete(upload.id).deleted
    assert leaks() == []
    client.download(job.id, tmp_path / "out")
    assert (tmp_path / "out/adapter/adapter_model.safetensors").read_bytes() == b"weights"
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert [result["samples"][0][key] for key in ("prompt", "after")] == ["[deleted]"] * 2
    assert client.compare([job.id], "exact").runs[0].place == 1
    assert pond.ann.openai.models.retrieve(job.id)

    after = pond.ann.ponder.training.outputs(job.id)["outputs"]  # it checks them with the receipt
    changed = [
        new["metadata"]["filename"]
        for old, new in zip(before.outputs, after, strict=True)
        if old.content_hash != new["contentHash"]
    ]
    assert changed == ["result.json", "baseline.json", "candidate.json", "receipt.json"]
    old_hash = canonical_hash(before.receipt.model_dump())
    assert client.events(job.id)[-1].data["previousReceiptHash"] == old_hash
    with pytest.raises(ConflictError, match="has been deleted, and its tokens") as raised:
        client.recover(job.id, max_usd=5, evaluation_only=True)
    assert raised.value.code == "data_deleted"
    pond.tick()
    assert pond.attempt(queued).folder.train_tokens(pond.attempt(queued).run.plan).rows == 11


def test_a_file_that_came_in_parts_leaves_nothing_in_a_bucket(
    start_pond, secret, tmp_path, monkeypatch
):
    def holding_rows():
        found = bucket.files.get_file_info(fs.FileSelector("runs/millpond", recursive=True))
        paths = [one.path for one in found if one.is_file]
        return [
            path
            for path in paths
            if path.endswith(".arrow")
            or SECRET.encode() in bucket.files.open_input_stream(path).read()
        ]

    monkeypatch.setattr("millpond.transfers.PART_BYTES", 600)
    with running_gcs() as bucket:
        pond = start_pond(storage=bucket.url)
        upload = pond.ann.client.upload(secret)
        job = finish(pond, pond.ann.client.submit(upload, **JOB))
        assert len(holding_rows()) == 10
        pond.ann.openai.files.delete(upload.id)
        assert holding_rows() == []
        pond.ann.client.download(job.id, tmp_path / "out")


def test_an_unfinished_recovery_keeps_its_copy_until_it_ends(pond, secret, leaks):
    client, upload = pond.ann.client, pond.ann.client.upload(secret)
    source = client.submit(upload, **JOB)
    pond.tick()
    pond.attempt(source).train(1, 2)
    sample(pond.attempt(source), 0, "No")
    pond.attempt(source).save(2)
    client.cancel(source.id)
    pond.attempt(source).die()
    pond.tick(10)
    recovery, queued = client.recover(source.id, max_usd=5), client.submit(upload, **JOB)

    pond.ann.openai.files.delete(upload.id)
    pond.tick(3 * 3600)
    pond.tick()
    assert [path for path in leaks() if source.id in path or "cache" in path] == []
    for job, first in [(recovery, 3), (queued, 1)]:
        pond.tick()
        attempt = pond.attempt(job)
        assert attempt.folder.train_tokens(attempt.run.plan).rows == 11
        finish(pond, job, first)
        assert client.job(job.id).state == "succeeded"
        assert [path for path in leaks() if job.id in path] == []
    assert leaks() == []


def test_another_upload_of_the_same_rows_keeps_its_jobs_whole(pond, secret):
    client, files = pond.ann.client, pond.ann.openai.files
    deleted = client.upload(secret)
    kept = client.upload(secret.rename(secret.with_name("copy.jsonl")))
    emptied, whole = (finish(pond, client.submit(one, **JOB)) for one in (deleted, kept))

    files.delete(deleted.id)
    replies = [client.result(job.id).samples[0].after for job in (emptied, whole)]
    assert replies == ["[deleted]", SECRET]
    evaluation = client.recover(whole.id, max_usd=5, evaluation_only=True)
    pond.tick()
    attempt = pond.attempt(evaluation)
    assert attempt.folder.train_tokens(attempt.run.plan).rows == 11


@pytest.mark.parametrize("was_trained_on", [True, False])
def test_an_upgrade_finishes_the_deletions_of_the_last_release(
    was_trained_on, start_pond, database_url, secret, leaks
):
    pond = start_pond(database_url=database_url)
    upload = pond.ann.client.upload(secret)
    pond.ann.client.estimate(upload, **JOB)
    if was_trained_on:
        finish(pond, pond.ann.client.submit(upload, **JOB))
    pond.service.storage("red").remove(f"files/{upload.id}")
    with pond.service.database.writing() as session:
        session.execute(text("DELETE FROM files"))  # which, with the file, is all that it deleted
    take_back(pond.service.database, "0003")
    assert leaks()

    pond.service.database.upgrade()
    pond.tick()
    pond.tick()
    assert leaks() == []


def test_a_deletion_survives_a_kill_after_each_of_its_writes(
    pond, secret, leaks, tmp_path, monkeypatch
):
    upload = pond.ann.client.upload(secret)
    job = finish(pond, pond.ann.client.submit(upload, **JOB))
    folder, team = pond.attempt(job).folder.storage, pond.service.storage("red")
    for name in ("tokens/train.arrow", "result.json", "evaluations/candidate.json"):
        place, mark, base = name.rpartition("/")
        folder.write(f"{place}{mark}.{base}.0f", folder.read(name))  # as a killed write leaves
    team.write(f"files/.{upload.id}.0f", secret.read_bytes())

    def killing(change):
        def changed(storage, name, *content):
            was_there = storage.exists(name)
            change(storage, name, *content)
            if was_there:
                raise Killed

        return changed

    for name in ("write", "remove"):
        monkeypatch.setattr(type(team), name, killing(getattr(type(team), name)))
    with pytest.raises(Killed):
        deletion.delete_file(pond.service, "red", upload.id)
    assert refusal(pond.ann.http.get(f"/v1/files/{upload.id}"))[0] == 404
    pond.now = time.time()
    for kills in itertools.count(1):
        assert kills < 40
        with suppress(Killed):
            pond.tick(61)
            break
    assert (kills > 10, leaks()) == (True, [])
    pond.ann.client.download(job.id, tmp_path / "out")


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_check_under_way_leaves_no_tokens(is_killed, pond, secret, leaks, monkeypatch):
    upload, run = pond.ann.client.upload(secret), pond.service.sandbox.run
    home = pond.service.settings.home

    def overtaken(work):
        planned = run(work)
        written = {home / path: (home / path).read_bytes() for path in leaks() if "tokens" in path}
        deletion.delete_file(pond.service, "red", upload.id)
        for path, content in written.items():
            path.write_bytes(content)
        if is_killed:
            monkeypatch.setattr(deletion, "purge_file", lambda *_: None)
        return planned

    monkeypatch.setattr(pond.service.sandbox, "run", overtaken)
    with pytest.raises(NotFoundError, match=f"{upload.id} has been deleted"):
        pond.ann.client.submit(upload, **JOB)
    monkeypatch.undo()
    assert bool(leaks()) == is_killed
    pond.tick(2 * pond.service.settings.check_seconds)
    assert leaks() == []


def test_a_file_whose_row_was_never_written_goes(pond, secret, leaks, monkeypatch):
    storage = type(pond.service.storage("red"))
    copy_in = storage.copy_in

    def killed(*arguments):
        copy_in(*arguments)
        raise Killed

    monkeypatch.setattr(storage, "copy_in", killed)
    with pytest.raises(Killed), secret.open("rb") as content:
        store_upload(pond.service, Caller("red", "ann"), "a.jsonl", "fine-tune", content)
    assert leaks()
    pond.tick(2 * 3600)
    assert leaks() == []


def test_a_file_expires_when_it_was_asked_to(pond, secret, leaks):
    files, expiry = pond.ann.openai.files, {"anchor": "created_at", "seconds": 3600}
    made = files.create(file=secret, purpose="fine-tune", expires_after=expiry)
    assert files.retrieve(made.id).expires_at == made.created_at + 3600
    options = {"model": "tiny", "training_file": made.id}
    extra = {"millpond": {"settings": {"samples": 1}}}
    finish(pond, pond.ann.openai.fine_tuning.jobs.create(**options, extra_body=extra))
    lasting = pond.ann.client.upload(secret)
    assert (lasting.id != made.id, lasting.expires_at) == (True, None)
    files.delete(lasting.id)

    pond.tick(made.expires_at - pond.now - 1)
    assert files.content(made.id).read() == secret.read_bytes()
    pond.tick(2)
    with pytest.raises(openai.NotFoundError):
        files.retrieve(made.id)
    assert leaks() == []

    for form, field in [
        ({"expires_after[seconds]": "60"}, "expires_after.anchor"),
        ({"expires_after[anchor]": "created_at"}, "expires_after.seconds"),
        ({"expires_after[anchor]": "now", "expires_after[seconds]": "9"}, "expires_after.anchor"),
        ({"expires_after": json.dumps(expiry)}, "expires_after"),
        ({"expires_in": "60"}, "expires_in"),
        ({"purpose": "vision"}, "purpose"),
    ]:
        response = pond.ann.http.post("/v1/files", data=form, files={"file": ("a.jsonl", b"{}")})
        assert refusal(response) == (422, "invalid_request", field)


def test_outputs_outlive_a_job_by_a_day_at_least(pond, sums, tmp_path):
    client = pond.ann.client
    brief, lasting = (
        finish(pond, client.submit(sums, retention_days=days, **JOB)) for days in (0, 2**52)
    )
    pond.tick(DAY - 1)
    assert client.download(brief.id, tmp_path / "in time")
    assert [one.owned_by for one in pond.ann.openai.models.list()] == ["red", "red", "system"]
    pond.tick(1)
    with pytest.raises(NotFoundError, match="no longer stored"):
        client.download(brief.id, tmp_path / "late")
    assert [one.id.endswith(lasting.id) for one in pond.ann.openai.models.list()] == [True, False]
    with pond.service.database.reading() as session:
        due_at = retention.deletion_time(owned.find(session, JobRow, "red", lasting.id))
    assert 2900 < datetime.fromtimestamp(due_at, UTC).year < 9999


def test_the_copy_that_a_killed_check_has_left_goes_too(pond, secret):
    upload, settings = pond.ann.client.upload(secret), pond.service.settings
    left = settings.cache("checks") / "millpond-check-killed"
    left.mkdir(parents=True)
    (left / secret.name).write_bytes(secret.read_bytes())
    pond.ann.openai.files.delete(upload.id)
    assert left.exists()  # its check may still be running
    pond.tick(settings.check_seconds + 120)
    assert not left.exists()
