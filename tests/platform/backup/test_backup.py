"""Backups of a service that is at work, and the services that are restored from them."""

import json
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from millpond_platform.backup import create, mirror, restore, snapshots
from millpond_platform.backup.manifest import BackupError, CopyError
from millpond_platform.common.errors import InputError
from millpond_platform.common.progress import Observer
from millpond_platform.scheduler import ledger
from millpond_platform.store.database import Database, known_revisions
from millpond_platform.store.lease import only_service
from millpond_platform.store.tables import Table
from millpond_platform.system.settings import ServiceSettings
from support.bucket import running_gcs
from support.old_database import take_back
from support.rows import sum_chats, write_jsonl
from support.service import Member

JOB = {"model": "tiny", "max_usd": 5, "max_seconds": 500, "epochs": 1, "batch_size": 2}
QUIET = Observer()


@pytest.fixture
def back_up(tmp_path):
    return lambda pond: create.back_up(pond.service.settings, str(tmp_path / "backup"), QUIET)


@pytest.fixture
def restored(start_pond, tmp_path):
    """Restores the backup into another home, and starts a service there with Ann's old key."""

    def start(original, location=tmp_path / "backup", **settings):
        settings["home"] = tmp_path / "new"
        restore.restore(ServiceSettings(**settings), str(location), QUIET)
        pond = start_pond(**settings)
        pond.ann = Member(pond.url, original.ann.key, "red")
        pond._resources.callback(pond.ann.close)
        return pond

    return start


@pytest.fixture
def saved(pond, back_up, sums, tmp_path):
    """A backup of a service with one upload, and the settings of an empty one."""
    upload = pond.ann.client.upload(sums)
    back_up(pond)
    folder, new = tmp_path / "backup", ServiceSettings.read(home=tmp_path / "new")
    file = folder / f"storage/teams/red/files/{upload.id}"
    return SimpleNamespace(folder=folder, location=str(folder), file=file, new=new)


def running(pond, data):
    """A job that is ten seconds in, with a checkpoint of its second step."""
    job = pond.ann.client.submit(data, **JOB)
    pond.tick()
    pond.attempt(job).train(1, 2)
    pond.attempt(job).save(2)
    pond.tick(10)
    return job


def before_first_call(monkeypatch, owner, name, action):
    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, interrupted)


def rows_of(database):
    tables = Table.metadata.tables.values()
    return {one.name: database.rows(select(one).order_by(*one.primary_key)) for one in tables}


def sums_of(pond):
    [team] = pond.ann.client.usage().teams
    return team.spend_usd, team.balance_usd, team.held_usd


def latest_step(attempt):
    return attempt.folder.checkpoints(attempt.run.plan).latest(pytest.fail).manifest.step


def test_a_restored_service_goes_on_where_the_backup_was_made(
    start_pond, database_url, back_up, restored, sums, request
):
    pond = start_pond(database_url=database_url)
    with pond.service.database.writing() as session:
        ledger.change_balance(session, "red", 20_000_000, adding=False)
    finished = running(pond, sums)
    pond.attempt(finished).succeed()
    pond.tick()
    job, queued = running(pond, sums), pond.ann.client.submit(sums, **JOB)
    outputs = pond.ann.ponder.training.outputs(finished.id)
    assert (back_up(pond).jobs, sums_of(pond)) == (3, (0.02, 19.99, 10))
    pond.attempt(job).save(4)  # too late
    pond.tick(100)

    is_postgres = database_url.startswith("postgres")
    url = request.getfixturevalue("new_postgres_database")() if is_postgres else None
    new = restored(pond, database_url=url)
    assert sums_of(new) == (0.02, 19.99, 10)
    assert new.ann.ponder.training.outputs(finished.id) == outputs
    adapter = f"/v1/millpond/jobs/{finished.id}/outputs/adapter"
    assert (
        new.ann.http.get(adapter).raise_for_status().content == pond.ann.http.get(adapter).content
    )
    again = new.attempt(job, 2)
    assert (latest_step(again), again.run.cap.deadline) == (2, pytest.approx(new.now + 490))
    assert str(again.folder).startswith(str(new.service.settings.home))
    again.succeed()
    new.tick()
    new.tick()
    ended = new.ann.client.job(job.id)
    assert (ended.state, ended.accrued_spend_usd) == ("succeeded", 0.01)
    assert new.attempt(queued).run.plan == pond.attempt(job).run.plan
    assert new.member("red", "bob").client.job(job.id) == ended  # a new row takes a new number


def test_every_table_survives_a_move_to_postgresql_and_back(
    pond, back_up, sums, new_postgres_database, tmp_path
):
    running(pond, sums)
    pond.ray.attempts.popitem()[1].succeed()
    pond.tick()
    back_up(pond)
    there = ServiceSettings.read(home=tmp_path / "there", database_url=new_postgres_database())
    restore.restore(there, str(tmp_path / "backup"), QUIET)
    create.back_up(there, str(tmp_path / "second"), QUIET)
    back = ServiceSettings.read(home=tmp_path / "back")
    restore.restore(back, str(tmp_path / "second"), QUIET)
    with closing(Database(back.database)) as database:
        found, wanted = rows_of(database), rows_of(pond.service.database)
    assert {name for name in wanted if found[name] != wanted[name]} == {"leases", "plans"}


def test_postgresql_is_copied_at_one_moment(
    start_pond, new_postgres_database, monkeypatch, tmp_path
):
    pond = start_pond(database_url=new_postgres_database())
    before_first_call(monkeypatch, snapshots, "copy_rows", lambda: pond.member("blue", "bob"))
    snapshots.take_snapshot(pond.service.database, tmp_path / "copy")
    with snapshots.open_file(tmp_path / "copy") as copy:
        assert [len(rows_of(one)["keys"]) for one in (copy, pond.service.database)] == [1, 2]


def test_uploads_that_come_and_go_meanwhile(pond, back_up, sums, monkeypatch, tmp_path):
    client, came = pond.ann.client, []
    went = client.upload(sums)

    def upload():
        came.append(client.upload(write_jsonl(tmp_path / "more", sum_chats(len(came) + 1))).id)

    def replace():
        upload()
        pond.ann.openai.files.delete(went.id)
        before_first_call(monkeypatch, mirror.Mirror, "update", upload)  # after the next snapshot

    before_first_call(monkeypatch, mirror, "transfer", replace)
    manifest = back_up(pond)
    assert (len(came), manifest.lost_uploads) == (2, [])
    assert list(manifest.files) == [f"teams/red/files/{came[0]}"]
    assert [one.name for one in tmp_path.glob("backup/storage/teams/red/files/*")] == came[:1]


@pytest.mark.parametrize("meanwhile", ["prunes", "is_retried"])
def test_a_job_that_moves_on_meanwhile(meanwhile, pond, back_up, restored, sums, monkeypatch):
    job = running(pond, sums)
    first, for_each = pond.attempt(job), mirror.for_each

    def prunes():
        for step in (3, 4, 5):
            first.step(step, step)
            first.save(step)

    def is_retried():
        first.die()
        pond.tick()
        pond.attempt(job, 2).train(3, 5)
        pond.attempt(job, 2).save(5)

    def copying(names, *more):
        if "/checkpoints/" in names[0]:
            monkeypatch.setattr(mirror, "for_each", for_each)
            {"prunes": prunes, "is_retried": is_retried}[meanwhile]()
        return for_each(names, *more)

    monkeypatch.setattr(mirror, "for_each", copying)
    back_up(pond)
    new = restored(pond)
    number = 3 if meanwhile == "is_retried" else 2
    assert latest_step(new.attempt(job, number)) == 5
    new.attempt(job, number).succeed()
    new.tick()
    ended = new.ann.client.job(job.id)
    assert (ended.state, ended.accrued_spend_usd) == ("succeeded", 0.01)


def test_a_result_is_never_copied_without_its_adapter(pond, back_up, restored, sums, monkeypatch):
    job = running(pond, sums)
    files_in = mirror.Storage.files_in

    def ending_during_the_listing(storage, folder):
        if not folder.endswith(job.id):
            return files_in(storage, folder)
        monkeypatch.setattr(mirror.Storage, "files_in", files_in)
        pond.attempt(job).succeed()
        return {
            name: at for name, at in files_in(storage, folder).items() if "/adapter/" not in name
        }

    monkeypatch.setattr(mirror.Storage, "files_in", ending_during_the_listing)
    back_up(pond)
    new = restored(pond)
    assert (new.ann.client.job(job.id).state, new.ray.attempts) == ("succeeded", {})
    assert new.ann.http.get(f"/v1/millpond/jobs/{job.id}/outputs/adapter").is_success


def test_an_older_database_is_copied_as_it_is_and_migrated_when_restored(
    start_pond, database_url, back_up, restored, sums
):
    pond = start_pond(database_url=database_url)
    upload = pond.ann.client.upload(sums)
    take_back(pond.service.database, "0005")
    assert (back_up(pond).revision, pond.service.database.revision()) == ("0005", "0005")
    assert restored(pond).ann.openai.files.content(upload.id).content == sums.read_bytes()


def test_buckets_hold_the_storage_and_the_backup(start_pond, restored, sums):
    with running_gcs() as gcs:
        old, backup, new = (gcs.url.replace("/millpond?", f"/{name}?") for name in "abc")
        pond = start_pond(storage=old)
        upload = pond.ann.client.upload(sums)
        create.back_up(pond.service.settings, backup, QUIET)
        files = restored(pond, backup, storage=new).ann.openai.files
        assert files.content(upload.id).content == sums.read_bytes()


def test_a_damaged_backup_is_refused_before_anything_is_written(saved):
    manifest, revision = saved.folder / "manifest.json", f'"{known_revisions()[0]}"'.encode()
    for file, damage, said in [
        (saved.file, bytes.swapcase, "file-.* has changed"),
        (saved.file, None, "file-.* is missing"),
        (saved.folder / "database.sqlite", lambda old: old[:-1], "sqlite has changed"),
        (manifest, None, "was not finished"),
        (manifest, lambda old: old[:-9], "manifest.json cannot be read"),
        (manifest, lambda old: old.replace(b"backup.v1", b"backup.v2"), "newer Millpond"),
        (manifest, lambda old: old.replace(revision, b'"9999"'), "newer Millpond"),
        (manifest, lambda old: old.replace(b'"teams/', b'"../teams/'), "outside the storage"),
    ]:
        whole = file.read_bytes()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        with pytest.raises(BackupError, match=said):
            restore.restore(saved.new, saved.location, QUIET)
        file.write_bytes(whole)
    with closing(Database(saved.new.database)) as database:
        assert (database.revision(), (saved.new.home / "storage").exists()) == (None, False)


def test_a_restore_overwrites_nothing(pond, saved):
    def refusal(**settings):
        with pytest.raises(InputError) as refused:
            restore.restore(saved.new.model_copy(update=settings), saved.location, QUIET)
        return str(refused.value)

    own = pond.service.settings
    with only_service(saved.new.home):
        assert "Another service is using" in refusal()
    pond.now = time.time() + 3600
    pond.tick()
    assert "A service is using the database" in refusal(database_url=own.database)
    pond.reconciler.lease.release()
    assert "is not empty" in refusal(database_url=own.database)
    assert "new MILLPOND_STORAGE" in refusal(storage=own.storage_location)


def test_an_interrupted_restore_can_be_run_again(saved, pond, restored, monkeypatch):
    def fail():
        raise OSError("No space left on device")

    before_first_call(monkeypatch, restore, "copy_rows", fail)
    with pytest.raises(CopyError, match=r"not complete \(No space left"):
        restore.restore(saved.new, saved.location, QUIET)
    assert [one.id for one in restored(pond).ann.openai.files.list()] == [saved.file.name]
    assert [one.name for one in (saved.new.home / "storage").iterdir()] == ["teams"]


def test_the_commands(saved, pond, millpond, monkeypatch, tmp_path):
    def outcome(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in ({"home": pond.service.settings.home} | variables).items():
                patch.setenv(f"MILLPOND_{name.upper()}", str(value))
            status, out, _ = millpond(*arguments, "--json")
        return status, (told := json.loads(out)).get("error", {}).get("message") or told

    target = tmp_path / "nightly"
    for refused, said in [
        (outcome("backup", saved.folder), "is not empty"),
        (outcome("backup", pond.service.settings.home / "storage/copy"), "within the other"),
        (outcome("backup", target, home=tmp_path / "unused"), "No service has used"),
        (outcome("backup", target, storage=tmp_path / "wrong"), "none of the service's files"),
        (outcome("restore", target, "--verify"), "holds no backup"),
    ]:
        assert (refused[0], said in refused[1]) == (2, True), refused
    pond.service.storage("red").write(f"files/{saved.file.name}", b"damaged")
    status, told = outcome("backup", target)
    assert (status, told["files"], told["lostUploads"]) == (
        0,
        1,
        [f"teams/red/files/{saved.file.name}"],
    )
    assert outcome("restore", target, "--verify") == (0, told | {"status": "verified"})
    storage = tmp_path / "elsewhere"
    assert outcome("restore", target, home=saved.new.home, storage=storage)[0] == 0
    written = [target, storage, *target.rglob("*"), *storage.rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o600, 0o700}
