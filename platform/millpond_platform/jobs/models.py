"""Which base models a request may name. Over HTTP, a model is never a path or a URL."""

import re
from fnmatch import fnmatchcase

from millpond_platform.contracts.project import Candidate
from millpond_platform.contracts.submission import BaseModelPreference
from millpond_platform.contracts.wire import parse
from millpond_platform.errors import RequestError
from millpond_platform.settings import ServiceSettings

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HUB_NAME = re.compile(f"{_WORD}(/{_WORD})?")
_HUB_REVISION = re.compile(f"{_WORD}(/{_WORD})*")
_SUGGESTED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B")


def preference_for(name: str, settings: ServiceSettings) -> BaseModelPreference:
    pins = dict.fromkeys(["revision", "tokenizerRevision", "chatTemplateHash", "modelAssetId"])
    return parse(
        BaseModelPreference,
        {
            "schemaVersion": "openpond.baseModelPreference.v1",
            "modelId": name,
            "source": "local" if name in settings.local_models else "managed",
            **pins,
        },
    )


def locate(model: BaseModelPreference, settings: ServiceSettings, field: str) -> str:
    """A registered model's folder, or a name on the Hub."""
    registered = ", ".join(sorted(settings.local_models)) or "none"
    if model.source == "local" or model.model_asset_id:
        name = model.model_asset_id or model.model_id
        if name in settings.local_models:
            return str(settings.local_models[name])
        raise RequestError(
            "model_not_registered",
            f"No model is registered as {name!r:.200} (registered: {registered}). The operator "
            "adds one with `millpond serve --local-model NAME=FOLDER`.",
            field,
        )
    if not _HUB_NAME.fullmatch(model.model_id):
        raise RequestError(
            "model_not_allowed",
            f"{model.model_id!r:.200} is not a name on the Hugging Face Hub, nor a registered "
            f"model ({registered}). The service takes no path or URL: the operator registers a "
            "folder with `millpond serve --local-model NAME=FOLDER`.",
            field,
        )
    if not _is_allowed(model.model_id, settings):
        allowed = ", ".join([*settings.allowed_models, *settings.local_models]) or "none"
        message = f"The operator does not allow {model.model_id}. Choose from: {allowed}."
        raise RequestError("model_not_allowed", message, field)
    for revision in filter(None, (model.revision, model.tokenizer_revision)):
        if not _HUB_REVISION.fullmatch(revision):
            message = f"{revision!r} is not a revision. Give a commit, a branch or a tag."
            raise RequestError("invalid_model", message, field)
    return model.model_id


def candidates(settings: ServiceSettings) -> list[Candidate]:
    on_hub = [
        name
        for name in (*settings.allowed_models, *_SUGGESTED)
        if _HUB_NAME.fullmatch(name) and _is_allowed(name, settings)
    ]
    return [
        Candidate(id=name, name=name, available=True, preference=preference_for(name, settings))
        for name in dict.fromkeys([*settings.local_models, *on_hub])
    ]


def _is_allowed(name: str, settings: ServiceSettings) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in settings.allowed_models)
