"""A fully tuned job: its outputs, their download, and its recovery. None reads a shard twice."""

import json
import shutil
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import pytest

from millpond_platform.common.errors import ConflictError, FolderError, InputError, ServiceError
from millpond_platform.common.hashes import sha256
from millpond_platform.system.storage import Disk
from support.service import refusal


@pytest.fixture
def shards_unread(monkeypatch):
    def watched(disk, path, open_file=Disk.open):
        assert not path.endswith(".safetensors"), path
        return open_file(disk, path)

    @contextmanager
    def watching():
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "open", watched)
            yield

    return watching


@pytest.fixture
def started(pond, sums):
    def start(**options):
        job = pond.ann.client.submit(sums, model="tiny", full=True, max_usd=5, **options)
        pond.tick()
        return job, pond.attempt(job)

    return start


@pytest.fixture
def finished(pond, started, shards_unread):
    def finish(**options):
        job, attempt = started(**options)
        with shards_unread():
            attempt.succeed()
            pond.tick(1)
        return job, attempt.folder.storage.local_path

    return finish


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_listed_file_has_its_listed_hash_and_nothing_else_is_served(pond, finished):
    job, stored = finished()
    outputs, http = pond.ann.client.outputs(job.id).outputs[:2], pond.ann.http
    assert [one.kind for one in outputs] == ["checkpoint", "adapter"]
    assert outputs[1].metadata["parameterization"] == "full"
    assert not list(stored.glob("*.tar"))
    for output in outputs:
        route = output.artifact_ref
        content = http.get(route).content
        assert sha256(content) == output.content_hash
        listed = json.loads(content)
        files = {name: http.get(f"{route}/{name}").content for name in listed["files"]}
        assert {name: sha256(one) for name, one in files.items()} == listed["files"]
        assert sum(map(len, files.values())) == output.metadata["listedBytes"]
        assert refusal(http.get(f"{route}/run.json"))[:2] == (404, "output_not_found")
    shard = f"{route}/model.safetensors"
    assert refusal(pond.member("blue", "bob").http.get(shard))[:2] == (404, "job_not_found")
    assert refusal(http.get(shard.replace("adapter", "result")))[0] == 404


def test_a_download_gives_the_model_and_overwrites_nothing(pond, finished, tmp_path):
    job, stored = finished()
    out, download = tmp_path / "out", pond.ann.client.download
    for _ in range(2):
        paths = download(job.id, out)
        assert paths == sorted(out.iterdir())
        assert [path.name for path in paths] == ["metrics.jsonl", "model", "result.json"]
        assert contents(out / "model") == contents(stored / "model")
    (out / "model/model.safetensors").write_bytes(b"mine")
    with pytest.raises(FolderError, match=r"already holds another model/model\.safetensors"):
        download(job.id, out)
    assert (out / "model/model.safetensors").read_bytes() == b"mine"


def test_a_damaged_model_or_a_full_disk_saves_nothing(pond, finished, tmp_path, monkeypatch):
    job, stored = finished()
    (stored / "model/model.safetensors").write_bytes(b"weighty")
    with pytest.raises(ServiceError, match=r"model\.safetensors does not have the hash"):
        pond.ann.client.download(job.id, out := tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(5))
    with pytest.raises(FolderError, match="has room for"):
        pond.ann.client.download(job.id, out)
    assert not list(out.iterdir())


def test_no_file_leaves_without_export_approved(pond, finished, tmp_path):
    job, _ = finished(export_approved=False)
    for file in ("adapter/model.safetensors", "checkpoint/weights-00001.safetensors"):
        reply = pond.ann.http.get(f"/v1/millpond/jobs/{job.id}/outputs/{file}")
        assert refusal(reply)[1] == "export_not_approved"
    with pytest.raises(InputError, match="`export_approved` false"):
        pond.ann.client.download(job.id, tmp_path)


@pytest.mark.parametrize("evaluation_only", [False, True])
def test_a_recovery_links_the_shards_and_reads_none(evaluation_only, pond, started, shards_unread):
    job, attempt = started()
    attempt.train(1, 2)
    attempt.save(2)
    pond.ann.client.cancel(job.id)
    with shards_unread():
        pond.tick(1)
        attempt.die()
        pond.tick(1)
        again = pond.ann.client.recover(job.id, max_usd=5, evaluation_only=evaluation_only)
        pond.tick(1)
    resumed = pond.attempt(again)
    assert resumed.run.evaluation_only == evaluation_only
    assert resumed.folder.checkpoints(resumed.run.plan).latest(print).manifest.step == 2
    [shard], [copy] = (Path(str(one.folder)).rglob("weights-*") for one in (attempt, resumed))
    assert shard.samefile(copy)

    shard.write_bytes(b"cut short")
    with pytest.raises(ConflictError, match="is damaged"):
        pond.ann.client.recover(job.id, max_usd=5)
