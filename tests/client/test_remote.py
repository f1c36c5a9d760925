"""The commands that talk to a service, and the operator's."""

import json
import re
import threading

import pytest
from ponder_sdk import wire

from millpond import Client, InputError, ServiceError
from support.cluster import wait_until


@pytest.fixture
def finished(pond, sums):
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1, name="[red]x\x1b[2J\ny")
    pond.tick()
    pond.tick(30)
    pond.attempt(job).succeed()
    pond.tick()
    return job


def test_submit_waits_and_exits_as_the_job_did(pond, command, sums, tmp_path):
    def fail_it():
        wait_until(lambda: (pond.tick(), pond.ray.attempts)[1])
        for number in range(3):
            list(pond.ray.attempts.values())[number].die()
            pond.tick()

    (tmp_path / "recipe.yaml").write_text("baseModel: {id: tiny}\nlora: {rank: 2}\n")
    ray = threading.Thread(target=fail_it)
    ray.start()
    flags = ["--recipe", tmp_path / "recipe.yaml", "--gpu", "local-cpu", "--max-seconds", 99]
    status, job = command("submit", sums.parent, *flags, "--max-usd", 1, "--wait")
    ray.join()
    assert (status, job["state"]) == (1, "failed")
    sent = pond.ann.client.describe(job["id"]).submission
    assert sent["gpuSelection"] == {
        "mode": "manual",
        "availabilityId": "local-cpu",
        "gpuType": "CPU",
    }
    assert (sent["job"]["recipe"]["lora"]["rank"], sent["budget"]["maximumWallSeconds"]) == (2, 99)


def test_the_commands_about_a_job(pond, command, finished, sums):
    assert command("status", finished.id) == (0, pond.ann.ponder.training.get_job(finished.id))
    assert command("jobs") == (0, pond.ann.ponder.training.list_jobs())
    assert command("logs", finished.id, "--follow")[1]["logs"] == pond.ann.ponder.training.logs(
        finished.id
    )
    assert command("gpus")[1]["offerings"] == pond.ann.ponder.training.gpu_catalog()["offerings"]
    _, job = command("submit", sums, "--model", "tiny", "--max-usd", 1)
    assert len(pond.ann.http.get("/v1/files").json()["data"]) == 1
    pond.tick()
    assert command("stop", job["id"])[1]["state"] == "stopping"
    assert command("cancel", job["id"])[1]["state"] == "cancelling"


def test_a_name_stays_text(command, millpond, finished):
    for arguments in (["jobs"], ["status", finished.id]):
        _, out, _ = millpond(*arguments)
        assert r"[red]x\x1b[2J" in out
        assert finished.id in out


@pytest.mark.parametrize("name", ["job-0", "..", "a/b?c", "", "\udcff"])
def test_an_unknown_job_is_refused(name, command):
    status, said = command("status", name)
    assert (status, said["error"]["code"].endswith("_not_found")) == (2, True)


def test_a_download_is_verified_and_overwrites_nothing(pond, command, finished, tmp_path):
    out = tmp_path / "out"
    for _ in "12":
        assert command("download", finished.id, "--out", out)[0] == 0
    assert sorted(path.name for path in out.iterdir()) == [
        "adapter",
        "metrics.jsonl",
        "result.json",
    ]
    (out / "adapter/adapter_model.safetensors").write_text("mine")
    assert command("download", finished.id, "--out", out)[0] == 2
    assert (out / "adapter/adapter_model.safetensors").read_text() == "mine"

    pond.attempt(finished).folder.storage.write("metrics.jsonl", b"altered")
    with pytest.raises(ServiceError, match=r"metrics\.jsonl does not have the hash"):
        pond.ann.client.download(finished.id, tmp_path / "other")
    assert not list((tmp_path / "other").iterdir())


def test_waiting_can_time_out(pond, sums):
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1)
    with pytest.raises(TimeoutError, match="still queued"):
        pond.ann.client.wait(job.id, timeout=0)


def test_estimate_usage_and_balance(pond, command, millpond, finished, sums, monkeypatch):
    _, estimate = command("estimate", sums, "--model", "tiny", "--samples", 1)
    assert wire.validate("TrainingEstimateSchema", estimate)["configuration"]["maxOutputTokens"] > 8
    _, table, _ = millpond("estimate", sums, "--model", "tiny")
    assert re.search(r"local-cpu .* fits.*<- the pick\n(.*\n)*Training .* earlier runs", table)
    assert re.search(r"Phase +Estimated +Actual", millpond("status", finished.id)[1])

    pond.member("blue", "cy")
    command("balance", "--team", "blue", "--set", 2)
    assert command("balance", "--team", "blue", "--add", 0.5)[1]["balanceUsd"] == 2.5
    assert command("balance", "--team", "blue", "--set", "nan")[0] == 2
    assert [team["teamId"] for team in command("usage")[1]["teams"]] == ["red"]
    monkeypatch.delenv("MILLPOND_API_KEY")
    assert re.search(
        rf"blue .*balance of \$2.50.*\nred .*\n +ann .*\n +{finished.id}", millpond("usage")[1]
    )
    assert command("balance", "--team", "blue", "--unlimited")[1]["balanceUsd"] is None


def test_an_operator_reaches_every_teams_jobs(pond, command, millpond, sums, monkeypatch):
    job = pond.member("blue", "cy").client.submit(sums, model="tiny", max_usd=1)
    assert command("jobs", "--all-teams")[1]["error"]["code"] == "operator_only"
    _, made = command("keys", "create", "--team", "ops", "--operator", "--expires-in-days", 1)
    assert made["createdAt"] < made["expiresAt"]
    assert command("keys", "create", "--team", "ops", "--expires-in-days", "nan")[0] == 2
    monkeypatch.setenv("MILLPOND_API_KEY", made["key"])
    assert re.search(rf"blue +{job.id}", millpond("jobs", "--all-teams")[1])
    assert [command("cancel", job.id)[0], command("cancel", "..", "--all-teams")[0]] == [2, 2]
    assert "of the team blue, is cancelling" in millpond("cancel", job.id, "--all-teams")[1]


def test_keys(pond, command):
    _, made = command("keys", "create", "--team", "blue", "--user", "cy")
    assert (made["teamId"], made["userId"]) == ("blue", "cy")
    with Client(pond.url, made["key"], "blue") as client:
        assert list(client.jobs()) == []
        assert made["key"] not in json.dumps(command("keys", "list"))
        assert command("keys", "revoke", made["id"])[1]["revokedAt"]
        with pytest.raises(InputError, match="unknown or revoked"):
            client.gpus()


@pytest.mark.parametrize(
    ("variable", "value", "status", "message"),
    [
        ("MILLPOND_API_KEY", "", 2, "Set MILLPOND_API_KEY"),
        ("MILLPOND_TEAM", "blue", 2, "this key is of the team red"),
        ("MILLPOND_URL", "localhost:8000", 2, "is not a URL"),
        ("MILLPOND_URL", "http://127.0.0.1:1", 1, "Start `millpond serve`"),
    ],
)
def test_a_wrong_setting_is_explained(variable, value, status, message, command, monkeypatch):
    monkeypatch.setenv(variable, value)
    exit_status, said = command("jobs")
    assert (exit_status, message in said["error"]["message"]) == (status, True)


def test_serve_refuses_before_it_starts_ray(pond, command, tmp_path):
    port = pond.url.rpartition(":")[2]
    for flags, message in [
        (["--port", port], "Address already in use"),
        (["--local-model", f"mine={tmp_path}"], "The local model mine has no"),
        (["--hourly-usd", -1], "hourly_usd"),
    ]:
        status, said = command("serve", *flags)
        assert (status, message in said["error"]["message"]) == (2, True)
