"""A job's name, or the start of its id, stands for the job wherever its id does."""

import io

import pytest

from millpond import ConflictError, NotFoundError


def finish(pond, data, **options):
    job = pond.ann.client.submit(data, model="tiny", max_usd=1, **options)
    pond.tick()
    pond.tick(30)
    pond.attempt(job).succeed()
    pond.tick()
    return job


def test_a_job_is_found_by_name_or_prefix_and_never_guessed(pond, sums):
    client = pond.ann.client
    first = client.submit(sums, model="tiny", max_usd=1, name="100% a/b?c=d é")
    for given in ("100% a/b?c=d é", first.id[:8], f" {first.id[4:9]} ", first, next(client.jobs())):
        assert client.job(given).id == first.id
    for given in ("100%", "%", "job-____", first.id[:7], "job-"):
        with pytest.raises(NotFoundError, match="at least the first 4 digits"):
            client.job(given)
    with pytest.raises(NotFoundError):
        pond.member("blue", "cy").client.resolve(first.id[:12])

    named_so = client.submit(sums, model="tiny", max_usd=1, name=first.id)
    assert client.resolve(first.id) == first.id
    lookup = pond.ann.http.get("/v1/millpond/job-lookup", params={"name": first.id})
    assert lookup.json()["job"]["id"] == first.id
    like_a_prefix = client.submit(sums, model="tiny", max_usd=1, name=first.id[4:12])
    with pytest.raises(ConflictError, match="matches 2 jobs") as refused:
        client.cancel(first.id[4:12])
    listed = [one.id in str(refused.value) for one in (first, named_so, like_a_prefix)]
    assert listed == [True, False, True]
    assert {one.job.state for one in client.jobs()} == {"queued"}


def test_the_commands_take_a_name(pond, command, sums, tmp_path, monkeypatch):
    job = finish(pond, sums)
    monkeypatch.chdir(sums.parent)  # where the job's name is also a file's
    assert command("status", sums.name)[1]["id"] == job.id
    assert command("logs", sums.name) == command("logs", job.id)
    assert command("download", sums.name, "--out", tmp_path / "out")[1]["jobId"] == job.id
    flags = ["--model", "tiny", "--max-usd", 1, "--name", "next", "--reuse", job.id[:9]]
    _, second = command("submit", sums, *flags)
    placement = pond.ann.client.describe(second["id"]).submission["physicalPlacement"]
    assert placement["sourceJobId"] == job.id
    assert command("cancel", "next")[1]["id"] == second["id"]
    for arguments in (
        ["estimate", sums, "--from", "next"],
        ["chat", "next"],
        ["recover", "next", "--max-usd", 1],
        ["export", "next", "--out", tmp_path / "exported"],
        ["estimate", sums, "--model", "tiny", "--method", "grpo", "--reward-model", "next=0.5"],
    ):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
        status, said = command(*arguments)
        assert (status, second["id"] in said["error"]["message"]) == (2, True), said

    (tmp_path / "next").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "next holds no result.json" in command("compare", "next")[1]["error"]["message"]
    assert command("status", "next")[1]["id"] == second["id"]
