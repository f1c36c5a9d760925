"""The teachers that a service takes, and what it keeps for their students."""

import pytest

from millpond import MillpondError
from millpond_platform.runs.teachers import TeacherFiles
from millpond_platform.scheduler import retention
from support.adapters import save_random_adapter
from support.models import save_model

OPD = {"model": "tiny", "method": "opd", "max_new_tokens": 4, "max_steps": 1, "max_usd": 1}
DAYS = 24 * 3600


def test_a_job_teaches_past_its_retention_and_only_in_its_team(pond, sums, tiny_model):
    client = pond.ann.client
    teacher = client.submit(sums, model="tiny", name="sums", rank=4, max_usd=1, retention_days=1)
    with pytest.raises(MillpondError, match="has published no adapter or model"):
        client.submit(sums, teacher=teacher, **OPD)
    pond.tick()
    (attempt := pond.attempt(teacher)).succeed()
    pond.tick()
    plan, stored = attempt.run.plan, attempt.folder.storage
    template = attempt.folder.template(plan)
    save_random_adapter(stored.local_path / "adapter", plan, template, seed=0)
    stored.write("adapter/millpond_plan.json", plan.with_base_named("tiny").to_json())

    with pytest.raises(MillpondError, match=teacher.id) as refused:
        pond.member("blue", "eve").client.submit(sums, teacher=teacher.id, **OPD)
    assert refused.value.code == "job_not_found"
    student = client.submit(sums, teacher="sums", retention_days=1, **OPD)
    with pytest.raises(MillpondError, match="is needed by"):
        client.delete_job(teacher.id)
    retention.sweep(pond.service, pond.reconciler.lease, pond.now + 2 * DAYS)
    assert stored.names_in("") == ["adapter", "run.json"]

    pond.tick()
    attempt = pond.attempt(student)
    pin = attempt.run.plan.teacher
    files = TeacherFiles.of(pin, attempt.folder).fetched()
    assert (pin.name, files.base.folder, files.adapter.plan.lora.rank) == (
        teacher.id,
        tiny_model,
        4,
    )
    published = attempt.run.plan.for_publication().teacher
    assert published.base_model.id == "tiny"
    assert b"/" not in published.to_json()
    attempt.succeed()
    for seconds in (0, *[2 * DAYS] * 3):
        pond.tick(seconds)
    assert not stored.exists("adapter")


def test_a_model_teaches_only_if_the_operator_allows_it(start_pond, sums, tiny_model, tmp_path):
    large = save_model(tmp_path / "large", hidden_size=96)
    pond = start_pond(allowed_models="acme/*", local_models={"tiny": tiny_model, "large": large})
    for teacher, cause in [
        (str(large), "takes no path or URL"),
        ("s3://bucket/model", "takes no path or URL"),
        ("other/model", "does not allow other/model"),
        ("acme/model@../main", "is not a revision"),
    ]:
        with pytest.raises(MillpondError, match=cause) as refused:
            pond.ann.client.submit(sums, teacher=teacher, **OPD)
        assert "teacher" in refused.value.field
    job = pond.ann.client.submit(sums, teacher="large", **OPD)
    pond.tick()
    plan = pond.attempt(job).run.plan
    assert plan.teacher.base_model.id == str(large)
    assert b"/" not in plan.for_publication().teacher.to_json()
    for route in (f"/v1/millpond/jobs/{job.id}", f"/v1/training/jobs/{job.id}"):
        assert str(large) not in pond.ann.http.get(route).raise_for_status().text
