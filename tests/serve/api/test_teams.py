"""A team's quota, its default retention, and its deletion."""

import json

import pytest
from sqlalchemy import func, select

from millpond import ConflictError, InputError
from millpond_platform.admission.inputs import store_upload
from millpond_platform.common.units import bytes_in, exact_size
from millpond_platform.scheduler import ledger, team_deletion
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import Table
from millpond_platform.system.storage import Storage
from support.openpond import changed, project_save
from support.remnants import JOB, MARKER, Killed, finish, marked_job, remnants
from support.service import half_sent, refusal

DAY = 24 * 3600
RATES = [0.01, 0.02]
TEAMS = "/v1/millpond/operator/teams"


@pytest.fixture
def operator(pond):
    return pond.member("ops", "olga", is_operator=True)


def test_deleting_a_team_has_a_rule_for_every_table():
    """Add a new table to what `strike_out` or `team_deletion.EMPTIED` deletes, and then here."""
    with_each_job = {"events", "logs", "outputs", "job_documents"}
    first = {"keys", "sign_ins", "idle_groups"}
    of_the_ledger = {"jobs", "attempts", "balances", "uncovered"}
    without_data = {"teams", "deletions", "leases", "secrets"}
    emptied = {table.__tablename__ for table in team_deletion.EMPTIED}
    assert {
        *Table.metadata.tables
    } == with_each_job | first | of_the_ledger | without_data | emptied


def test_a_deleted_team_leaves_only_its_cost(start_pond, database_url, tiny, tmp_path, visit):
    pond = start_pond(database_url=database_url.replace("/millpond.db", "/home/m"))
    client, service, console = pond.ann.client, pond.service, visit(pond.ann)
    operator, bob = pond.member("ops", "olga", is_operator=True), pond.member("redder", "bob")
    (kept := tmp_path / "kept.jsonl").write_text("{}")
    kept = bob.client.upload(kept)
    operator.client.set_team("red", quota="1 GB", retention_days=9)
    with service.database.writing() as session:
        ledger.change_balance(session, "red", 20_000_000, adding=False)
    finish(pond, marked_job(client, tmp_path), stays=True)
    running = marked_job(client, tmp_path, idempotency_key="second")
    pond.tick()
    pond.ann.ponder.models.save_configuration(changed(project_save(tiny), {"project.name": MARKER}))
    pond.ann.http.post("/v1/uploads", json={"filename": f"{MARKER}.csv", "bytes": 9})
    service.storage("red").write("kernels/one", MARKER.encode())
    assert refusal(bob.http.delete(f"{TEAMS}/red"))[:2] == (403, "operator_only")
    assert refusal(operator.http.delete(f"{TEAMS}/ops"))[:2] == (409, "own_team")
    assert refusal(operator.http.delete(f"{TEAMS}/%2E%2E"))[:2] == (404, "team_not_found")

    assert operator.client.delete_team("red").state == "deleting"
    assert pond.ann.http.get("/v1/files").status_code == 401
    assert console.get("/console").url.path == "/console/sign-in"
    with pytest.raises(ConflictError, match="is being deleted"):
        pond.member("red", "newcomer")
    pond.tick(1)
    assert pond.attempt(running).was_told_to_end
    assert remnants(pond)
    pond.attempt(running).die()
    pond.tick(1)
    spent = sum(team.spend_usd for team in operator.client.usage().teams)
    for _ in range(3):
        pond.tick(61)
    assert [team.team_id for team in operator.client.teams()] == ["ops", "redder"]
    assert remnants(pond) == []
    assert pond.ray.groups == {}
    assert not service.storage("red").exists("")
    [old] = [team for team in operator.client.usage().teams if team.team_id.startswith("red (")]
    assert old.spend_usd == spent > 0
    assert old.balance_usd == pytest.approx(20 - spent)
    assert bob.http.get(f"/v1/files/{kept.id}/content").content == b"{}"
    with service.database.reading() as session:
        for table in Table.metadata.tables.values():
            if "team" in table.c and table.name not in ("teams", "deletions"):
                assert not session.scalar(select(func.count()).where(table.c.team == "red")), table

    service.storage("red").write("tokens/of-a-late-check", MARKER.encode())
    pond.tick(service.settings.check_seconds)
    assert remnants(pond) == []
    new = pond.member("red", "newcomer").client
    with (tmp_path / "kept.jsonl").open("rb") as late, pytest.raises(ConflictError):
        store_upload(service, Caller("red", "ann"), "late.jsonl", "fine-tune", late)
    [usage], held = new.usage().teams, new.files()
    assert (usage.spend_usd, usage.balance_usd, usage.users) == (0, None, [])
    assert (held.uploads, held.jobs, held.team.quota_bytes) == ([], [], None)
    assert new.upload(tmp_path / "kept.jsonl").bytes == 2


@pytest.mark.parametrize("removals", [0, 1, 2])
def test_a_killed_deletion_of_a_team_is_finished(pond, tmp_path, monkeypatch, removals):
    def remove_folder(storage, name):
        if not next(allowed, None):
            raise Killed
        really_remove(storage, name)

    with (tmp_path / "rows").open("w+b") as rows:
        rows.write(MARKER.encode())
        store_upload(pond.service, Caller("red", "ann"), f"{MARKER}.csv", "fine-tune", rows)
    pond.service.storage("red").write("kernels/one", MARKER.encode())
    Storage.at(pond.service.settings.of_team("red").cache("tokens")).write("a", MARKER.encode())
    allowed, really_remove = iter([True] * removals), Storage.remove_folder
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "remove_folder", remove_folder)
        try:
            assert team_deletion.delete_team(pond.service, "red").state == "deleted"
        except Killed:
            assert removals < 2
            assert remnants(pond)
            patch.undo()
            pond.tick(600)
    assert remnants(pond) == []


def test_a_quota_refuses_uploads_before_they_are_read(start_pond, database_url, sums):
    pond = start_pond(database_url=database_url)
    operator = pond.member("ops", "olga", is_operator=True)
    upload, http = pond.ann.client.upload(sums), pond.ann.http
    operator.client.set_team("red", quota=upload.bytes + 10)
    with half_sent(pond.url, pond.ann.key, 500_000_000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 403")

    def pieces():  # with no length to go by, and no end to the form
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
        yield b"x" * 70_000

    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for reply in (
        http.post("/v1/files", content=pieces(), headers=form),
        http.post("/v1/uploads", json={"filename": "a.jsonl", "bytes": 11}),
        http.post("/v1/files", files={"file": ("a.jsonl", b"x" * 11)}),
    ):
        assert refusal(reply)[:2] == (403, "storage_quota_exceeded")
    assert f"Free 1 B with `millpond delete`. The largest are {upload.id}" in reply.text

    parts = http.post("/v1/uploads", json={"filename": "a.jsonl", "bytes": 10}).json()["id"]
    assert http.post("/v1/files", files={"file": ("b.jsonl", b"x")}).status_code == 403
    part = http.post(f"/v1/uploads/{parts}/parts", files={"data": ("a", b"x" * 10)}).json()["id"]
    assert http.post(f"/v1/uploads/{parts}/complete", json={"part_ids": [part]}).is_success
    assert pond.ann.client.files().team.used_bytes == upload.bytes + 10
    assert pond.member("blue", "bob").client.upload(sums)


def test_a_quota_counts_what_a_job_will_write_and_stops_none(pond, operator, sums):
    client = pond.ann.client
    job = client.submit(sums, **JOB)
    [held], used = client.files().jobs, client.files().team.used_bytes
    operator.client.set_team("red", quota=used + held.bytes - 1)
    assert any("storage quota" in note for note in client.quote(sums, **JOB).notes)
    with pytest.raises(InputError, match=r"the job may need .* Free 1 B"):
        client.submit(sums, **JOB)
    operator.client.set_team("red", quota=used + 2 * held.bytes - 1)
    assert any("the 2 jobs may need" in one for one in client.quote_sweep(sums, RATES, **JOB).notes)
    with pytest.raises(InputError, match=r"the 2 jobs may need .* Free 1 B"):
        client.sweep(sums, RATES, **JOB)
    operator.client.set_team("red", quota=0)
    assert client.job(finish(pond, job).id).state == "succeeded"
    [measured] = client.files().jobs
    files = (pond.service.settings.home / "storage/teams/red/jobs").rglob("*")
    assert measured.bytes == sum(path.stat().st_size for path in files if path.is_file())
    assert operator.client.set_team("red", quota=None).quota_bytes is None
    assert client.submit(sums, **JOB)


def test_the_default_retention_holds_for_new_jobs_and_unused_uploads(
    pond, operator, sums, tmp_path
):
    client = pond.ann.client
    older = client.submit(sums, **JOB)
    (unused := tmp_path / "unused.jsonl").write_text("{}")
    unused, used = client.upload(unused), client.upload(sums)
    operator.client.set_team("red", retention_days=3)
    assert operator.client.set_team("red", quota="1 GB").retention_days == 3
    notes = client.quote(sums, **JOB).notes
    assert any("deleted 3 days after it ends" in note for note in notes)
    jobs = [older, client.submit(sums, **JOB), client.submit(sums, retention_days=9, **JOB)]
    for job in jobs:
        finish(pond, job)
    held = client.files()
    assert {one.id: bool(one.expires_at) for one in held.uploads} == {
        used.id: False,
        unused.id: True,
    }

    pond.tick(2 * DAY)
    assert client.files() == held
    pond.tick(2 * DAY)
    pond.tick()
    held = client.files()
    assert [one.id for one in held.uploads] == [used.id]
    assert [one.id for one in held.jobs] == [jobs[2].id, older.id]


def test_the_commands_work_on_the_server_and_over_http(pond, operator, millpond, monkeypatch, sums):
    pond.member("blue", "bob").client.upload(sums)
    monkeypatch.setenv("MILLPOND_HOME", str(pond.service.settings.home))
    monkeypatch.setenv("MILLPOND_URL", pond.url)
    for team, key in [("red", ""), ("blue", operator.key)]:
        monkeypatch.setenv("MILLPOND_API_KEY", key)
        status, output, _ = millpond("teams", "set", team, "--quota", "2GB", "--retention-days", 7)
        assert status == 0
        assert "quota of 2.0 GB. Its default retention is 7 days" in output
        millpond("teams", "set", team, "--no-retention")
        listed = json.loads(millpond("teams", "list", "--json")[1])["teams"]
        [shown] = [one for one in listed if one["teamId"] == team]
        assert (shown["quotaBytes"], shown["retentionDays"]) == (2 * 10**9, None)
        for arguments, says in [
            (["set", team, "--quota", "500"], "with its unit"),
            (["set", team, "--quota", "99999PB"], "quotaBytes"),
            (["set", f"{team}x", "--no-quota"], f"Did you mean {team}?"),
            (["set", team], "Give --quota"),
            (["delete", team], "Add --yes"),
        ]:
            status, _, errors = millpond("teams", *arguments)
            assert status == 2
            assert says in errors
        assert millpond("teams", "delete", team, "--yes")[:2] == (0, f"Deleted the team {team}.\n")
    assert [team.team_id for team in operator.client.teams()] == ["ops"]


def test_a_command_without_the_services_storage_leaves_the_files_to_it(
    start_pond, millpond, monkeypatch, sums, tmp_path
):
    pond = start_pond(storage=str(tmp_path / "elsewhere"))
    pond.ann.client.upload(sums)
    monkeypatch.setenv("MILLPOND_HOME", str(pond.service.settings.home))
    assert "deletes the rest" in millpond("teams", "delete", "red", "--yes")[1]
    pond.tick(600)
    assert pond.service.storage("red").files_in("") == {}


def test_the_console_manages_teams_for_an_operator(pond, operator, visit):
    here, console, member = "/console/teams/red", visit(operator), visit(pond.ann)
    assert member.get("/console/teams").status == 403
    assert member.send(member.get("/console"), here, quota="").status == 403
    assert here in console.get("/console/teams").links
    assert "with its unit" in console.send(console.get(here), here, quota="lots").text
    assert console.send(console.get(here), here, retentionDays="0").status == 422
    console.send(console.get(here), here, quota="1 GiB", retentionDays="5")
    console.send(page := console.get(here), here)  # which must not round the quota
    red = operator.client.teams()[1]
    assert (red.quota_bytes, red.retention_days) == (2**30, 5)
    assert console.send(page, f"{here}/delete", confirmation="red", csrf="").status == 403
    assert "Nothing was deleted" in console.send(page, f"{here}/delete", confirmation="x").text
    assert here not in console.send(page, f"{here}/delete", confirmation="red").links
    assert pond.ann.http.get("/v1/files").status_code == 401


@pytest.mark.parametrize("count", [0, 999, 1_500, 2**30, 500 * 10**9, 10**12 + 1])
def test_a_size_is_read_back_exactly(count):
    assert bytes_in(exact_size(count), "") == count
