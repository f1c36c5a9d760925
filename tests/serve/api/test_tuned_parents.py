"""A fully tuned job as the parent of others, on a service whose storage is a bucket."""

import io
import json
import math

import pytest

from millpond_platform.common.errors import ConflictError, InputError, NotFoundError
from support.bucket import running_gcs
from support.openpond import bundle, submission
from support.rows import assistant, user, write_jsonl
from support.runs import run_workers

DAY = 24 * 3600 + 60
RUN = {"max_usd": 5, "max_steps": 1, "lr": 0.01, "precision": "fp32"}
HELLO = [{"role": "user", "content": "1 and 1?"}]


@pytest.fixture
def pond(start_pond, monkeypatch):
    with running_gcs() as gcs:
        pond = start_pond(storage=gcs.url)
        monkeypatch.setenv("MILLPOND_URL", pond.url)
        monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)
        yield pond


@pytest.fixture
def trained(pond, tmp_path):
    """Submits a job, and has the real worker train it."""

    def train(data, **options):
        job = pond.ann.client.submit(data, **RUN | options)
        pond.tick()
        attempt = pond.attempt(job)
        assert run_workers(1, [(str(attempt.folder), 1)], tmp_path) == [None]
        attempt.end()
        pond.tick(1)
        assert pond.ann.client.job(job.id).state == "succeeded"
        return job.id

    return train


def test_a_chain_of_jobs_from_a_whole_model_to_its_deletion(
    pond, trained, sums, tiny, millpond, millpond_home, tmp_path, monkeypatch
):
    client, storage = pond.ann.client, pond.service.storage("red")
    sides = {"chosen": [assistant("Two.")], "rejected": [assistant("No.")]}
    rows = [{"prompt": [user(f"{n}?")], **sides} for n in range(6)]
    pairs = write_jsonl(tmp_path / "pairs.jsonl", rows)
    parent = trained(sums, model="tiny", full=True, retention_days=1)
    child = trained(pairs, method="dpo", resume_from=parent, retention_days=2)
    assert json.loads(client.metrics(child).splitlines()[0])["loss"] == pytest.approx(math.log(2))

    for delete in (client.delete_job, client.delete_model):
        with pytest.raises(ConflictError, match=f"is needed by {child}"):
            delete(parent)
    both = client.preview_deletion(parent, child)
    assert [one.id for one in both] == [child, parent]
    [held] = [one for one in client.files().jobs if one.id == parent]
    assert held.used_by == [child]
    assert held.model_bytes > storage.size(f"jobs/{parent}/model/model.safetensors")

    # Each door takes it, and only for this team, this model and what the operator still allows.
    output = next(one for one in client.outputs(parent).outputs if one.kind == "adapter")
    named = {"job.resumeFrom": {"id": output.id, "contentHash": output.content_hash}}
    pond.ann.ponder.training.stage_artifact(staged := bundle(tiny))
    changes = named | {"approval.retentionDays": 2}
    by_protocol = pond.ann.ponder.training.create_job(submission(tiny, staged, changes))["id"]
    assert any(f"model of {parent}" in (one.message or "") for one in client.events(by_protocol))
    client.cancel(by_protocol)
    blue = pond.member("blue", "bob")
    draft = {"trainingFile": blue.client.upload(sums).id, "model": "tiny", "resumeFrom": parent}
    assert blue.http.post("/v1/millpond/quotes", json=draft).json()["code"] == "job_not_found"
    with pytest.raises(InputError, match="was tuned from tiny"):
        client.quote(sums, model="Qwen/Qwen3-8B", resume_from=parent)
    with pytest.MonkeyPatch.context() as patch:
        others = {"other": pond.service.settings.local_models["tiny"]}
        patch.setattr(pond.service.settings, "local_models", others)
        with pytest.raises(InputError, match="No model is registered as 'tiny'"):
            client.quote(sums, resume_from=child)
        changes |= {"job.baseModel.modelAssetId": "other"}
        disguised = submission(tiny, staged, changes, key="other")
        refused = pond.ann.http.post("/v1/training/jobs", json=disguised)
        assert refused.json()["code"] == "model_not_registered"

    pond.tick()
    pond.tick(DAY)
    assert storage.names_in(f"jobs/{parent}") == ["model", "model.json"]
    with pytest.raises(InputError, match="Retention has deleted the parent's model"):
        client.quote(sums, resume_from=parent)
    grandchild = trained(sums, resume_from=child, adapter_mode="shared", retention_days=2)

    client.download(grandchild, out := tmp_path / "downloaded")
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == parent
    asked = {"model": grandchild, "messages": HELLO, "max_tokens": 3, "temperature": 0}
    served = pond.ann.openai.chat.completions.create(**asked).choices[0].message.content
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"1 and 1?")))
    status, said, error = millpond("chat", out, "--max-tokens", 3, "--json")
    assert (status, json.loads(said)["choices"][0]["message"]["content"]) == (0, served), error
    assert millpond("export", child, "--merged", "--out", tmp_path / "merged")[0] == 0
    for name in (out, child, parent):
        status, _, said = millpond("check", sums, "--from", name)
        assert (status, "is the fully tuned model of" in said) == (0, True), said
    [fetched] = millpond_home.glob(f"cache/models/{parent}/model")
    for folder, says in [(out, "which an upload cannot name"), (fetched, "is a whole model")]:
        with pytest.raises(InputError, match=says):
            client.quote(sums, resume_from=str(folder))

    for seconds in (DAY, 1, 1):
        pond.tick(seconds)
    assert storage.names_in(f"jobs/{child}") == []
    assert storage.exists(f"jobs/{parent}/model/model.safetensors")
    for seconds in (DAY, 1, 1):
        pond.tick(seconds)
    assert storage.names_in("jobs") == []
    with pytest.raises(NotFoundError, match="no longer stored"):
        client.download(parent, tmp_path / "late", weights_only=True)
