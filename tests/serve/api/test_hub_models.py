"""Which of the Hub's models a team may use, and what an outage of the Hub does."""

import os
import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from millpond_platform.common.errors import HubUnavailableError, MillpondError, ModelError
from millpond_platform.models.files import find_pinned
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.spec.recipe import BaseModelPin
from support.hub import point_at, pointed_at, running_hub
from support.openpond import base_model, bundle, submission
from support.runs import free_port
from support.service import refusal
from support.serving import COMMIT

TOKEN = "hf_theOperatorsOwn"
DRAFTS = "/v1/millpond/submissions"


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    pickled = shutil.copytree(tiny_model, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with running_hub(TOKEN) as hub:
        for access in ("public", "gated", "private"):
            hub.add(f"acme/{access}", tiny_model, access)
        hub.add("acme/pickled", pickled)
        point_at(monkeypatch, hub.url, TOKEN, tmp_path / "hub")
        yield hub


@pytest.fixture
def pond(start_pond, hub, tmp_path, monkeypatch):
    pond = start_pond(allowed_models="acme/*")
    run, at_the_hub = pond.service.sandbox.run, (hub.url, TOKEN, tmp_path / "hub")
    monkeypatch.setattr(
        pond.service.sandbox, "run", lambda work: run(partial(pointed_at, *at_the_hub, work))
    )
    return pond


@pytest.fixture
def draft(pond, sums):
    asked = {"trainingFile": pond.ann.client.upload(sums).id, "maximumSpendUsd": 1}
    return lambda model: pond.ann.http.post(DRAFTS, json=asked | {"model": model})


def an_hour_passes(pond):
    for mark in pond.service.settings.cache("public-models").iterdir():
        os.utime(mark, (time.time() - 3600,) * 2)


def test_a_private_model_needs_its_whole_name_however_well_it_is_known(
    pond, hub, draft, monkeypatch
):
    def said(model):
        response = draft(model)
        return refusal(response), response.json()["message"].replace(model, "NAME")

    assert said("acme/private") == said("acme/no-such")
    assert said("acme/private")[0] == (422, "invalid_model", "model")
    assert hub.sent == []

    pond.service.settings.allowed_models = ["acme/*", "Acme/Private"]
    built = draft("acme/private").json()
    assert built["job"]["baseModel"]["revision"] == COMMIT

    pond.service.settings.allowed_models = ["*", "acme/priv?te"]  # it is cached, with its plan
    submitted = pond.ann.http.post("/v1/training/jobs", json=built)
    assert refusal(submitted) == (422, "invalid_model", "job.baseModel")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert said("acme/private") == said("acme/no-such")
    assert list(pond.ann.client.jobs()) == []


def test_a_check_of_the_data_is_no_way_to_a_private_model(pond, hub, sums):
    asked = {"trainingFile": pond.ann.client.upload(sums).id, "model": "acme/private"}
    response = pond.ann.http.post("/v1/millpond/checks", json=asked)
    assert refusal(response) == (422, "invalid_model", "model")
    assert "not a public model" in response.json()["message"]
    assert hub.sent == []


def test_a_gated_model_is_public_until_the_hub_says_otherwise(pond, hub, draft, monkeypatch):
    built = draft("acme/gated").json()

    def submitted():
        return pond.ann.http.post("/v1/training/estimates", json=estimate_of(built))

    an_hour_passes(pond)
    hub.failing = {"/": 503}
    assert submitted().is_success
    hub.failing, hub.access["acme/gated"] = {}, "private"
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert submitted().is_success
    assert refusal(submitted()) == (422, "invalid_model", "job.baseModel")


def estimate_of(built):
    return {
        "schemaVersion": "openpond.trainingEstimateRequest.v1",
        "teamId": "red",
        "source": {"kind": "submission", "submission": built},
    }


def test_pickled_weights_are_refused_at_the_door_and_never_fetched(pond, hub, draft, tiny_model):
    response = draft("acme/pickled")
    assert refusal(response) == (422, "invalid_model", "model")
    assert "never pickled" in response.json()["message"]
    model = base_model("acme/pickled", tiny_model, "managed")
    pond.ann.ponder.training.stage_artifact(staged := bundle(model))
    asked = submission(model, staged)
    for route, body in (("jobs", asked), ("estimates", estimate_of(asked))):
        response = pond.ann.http.post(f"/v1/training/{route}", json=body)
        assert refusal(response) == (422, "invalid_model", "job.baseModel")
    assert "pytorch_model.bin" not in hub.sent


def test_an_outage_is_a_503_that_may_be_retried(pond, hub, draft):
    for failing in ({"/": 429}, {"/revision/": 502}):  # in the service, then in its sandbox
        hub.failing = failing
        response = draft("acme/public")
        assert refusal(response) == (503, "hub_unavailable", None)
        assert response.json()["retryable"]
        assert f"answered {next(iter(failing.values()))}" in response.json()["message"]
    hub.failing = {}
    assert draft("acme/public").is_success


@pytest.mark.parametrize(
    ("failing", "error"),
    [
        ({"/": 500}, HubUnavailableError),
        ({"/tree/": 429}, HubUnavailableError),
        ({"config.json": 504}, HubUnavailableError),
        ({"model.safetensors": 429}, HubUnavailableError),
        ({"model.safetensors": 403}, ModelError),
        (None, HubUnavailableError),
    ],
    ids=str,
)
def test_a_worker_tells_an_outage_from_a_refusal(failing, error, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))  # between its tries
    pins = dict.fromkeys(["revision", "tokenizerRevision", "chatTemplateHash"], COMMIT)
    pin = BaseModelPin.model_validate({"id": "acme/public"} | pins)
    with monkeypatch.context() as patch:
        if failing:
            patch.setattr(hub, "failing", failing)
        else:
            point_at(patch, f"http://127.0.0.1:{free_port()}", TOKEN, tmp_path / "hub")
        with pytest.raises(error):
            find_pinned(pin)
    assert find_pinned(pin)[0].has_weights()
    hub.failing = {"/": 503}
    assert find_pinned(pin)[0].has_weights()


def test_a_teacher_is_held_to_the_same_rules_and_its_download_is_counted(pond, hub, sums):
    client = pond.ann.client
    options = {"model": "tiny", "method": "opd", "max_new_tokens": 4, "max_steps": 1, "max_usd": 1}
    with pytest.raises(MillpondError, match="acme/private is not a public model"):
        client.submit(sums, teacher="acme/private", **options)
    job = client.submit(sums, teacher="acme/public", **options)
    with pond.service.database.reading() as session:
        spec, _, forecast = JobDocuments.read(session, job.id)
    assert spec.recipe.millpond.teacher == f"acme/public@{COMMIT}"
    assert forecast.once["download"].expected > 0
    assert not any("safetensors" in str(one) for one in hub.sent)
    pond.service.settings.max_model_parameters = 1_000
    with pytest.raises(MillpondError, match="the operator allows 1,000") as refused:
        client.submit(sums, teacher="acme/public", **options)
    assert "teacher" in refused.value.field
