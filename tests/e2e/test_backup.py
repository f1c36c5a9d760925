"""A real service is backed up while it trains, and another is restored from that."""

import os
import subprocess
from contextlib import closing

import pytest

from support.cluster import BIN, wait_until
from support.service import Member
from support.serving import Serving

JOB = {"model": "tiny", "max_usd": 1, "epochs": 100, "batch_size": 2, "dropout": 0.1}


def run(*arguments, home):
    environment = os.environ | {"MILLPOND_HOME": str(home)}
    command = [BIN / "millpond", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def result_of(member, job):
    ended = member.client.wait(job.id, timeout=300)
    assert ended.state == "succeeded", ended
    return member.http.get(f"/v1/millpond/jobs/{job.id}/outputs/result").json()["adapterSha256"]


@pytest.mark.slow
def test_a_job_that_was_running_resumes_to_the_same_bytes(tiny_model, sums, tmp_path):
    old, new, backup = (tmp_path / name for name in ("old", "new", "backup"))
    flags = ["--hourly-usd", 3.6, "--local-model", f"tiny={tiny_model}"]
    with Serving(old, *flags) as first, closing(Member(first.url, first.key, "default")) as ann:
        job = ann.client.submit(sums, checkpoint_every=25, **JOB)
        wait_until(lambda: ann.client.job(job.id).rollout_progress.groups_completed > 25, 300)
        saved = run("backup", backup, home=old)
        assert "1 job (1 unfinished)" in saved.stdout, saved
        assert "Another service is using" in run("restore", backup, home=old).stderr
        wanted = result_of(ann, job)
        first.stop()

    assert run("restore", backup, home=new).returncode == 0
    old.rename(tmp_path / "gone")
    with Serving(new, *flags) as second, closing(Member(second.url, first.key, "default")) as ann:
        assert result_of(ann, job) == wanted
        assert any(line.message.startswith("Resuming from") for line in ann.client.logs(job.id))
        steps = [one.data["step"] for one in ann.client.events(job.id) if "metricKind" in one.data]
        assert steps == list(range(1, 551))
        second.stop()
