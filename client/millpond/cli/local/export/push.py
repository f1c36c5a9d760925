"""Uploads an export to the Hugging Face Hub, with the user's own token."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from millpond.cli.local.export.gguf import MODELFILE
from millpond_platform.common.errors import HubUnavailableError, InputError
from millpond_platform.common.progress import Notify
from millpond_platform.models.files import TOKENIZER_AND_PROCESSOR_FILES
from millpond_platform.results import adapter
from millpond_platform.runs.model_card import CARD_FILE, RECORD_FILE
from millpond_platform.spec.plan import Plan

_WEIGHTS = ("*.safetensors", "*.gguf", "*.bin")
_CONFIGS = (adapter.PLAN_FILE, adapter.CONFIG_FILE, adapter.TOKENIZER_CONFIG, "config.json")
# What an export may hold. No other file is uploaded, and no other is removed from a repository.
_EXPORTED = (
    *("*.safetensors", "*.gguf", adapter.MODEL_INDEX, adapter.GENERATION_CONFIG, MODELFILE),
    *(CARD_FILE, RECORD_FILE, *_CONFIGS, *TOKENIZER_AND_PROCESSOR_FILES),
)
_SECONDS_TO_ANSWER = 30
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."


class Repository(NamedTuple):
    id: str
    may_be_public: bool

    @classmethod
    def checked(cls, name: str, *, may_be_public: bool) -> Self:
        """Refuses a name, a token or a repository that a push could not use. It changes nothing."""
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise InputError(f"--push is {name!r:.100}. Write it as OWNER/NAME or NAME.") from None
        with _explained(name):
            user = HfApi().whoami()["name"]
            repository = cls(name if "/" in name else f"{user}/{name}", may_be_public)
            repository._found()
        return repository

    def create(self) -> None:
        """Makes the repository if it is new, and proves that the token may write to it."""
        with _explained(self.id):
            HfApi().create_repo(self.id, private=not self.may_be_public, exist_ok=True)
            HfApi().auth_check(self.id, write=True)

    def push(self, folder: Path, plan: Plan, notify: Notify) -> dict[str, Any]:
        """Replaces the repository's model in one commit, and returns where it is."""
        names = sorted(path.name for path in folder.iterdir())
        if others := [name for name in names if not _matches(name, _EXPORTED)]:
            notify(f"These are no part of a model, and were not uploaded: {', '.join(others)}.")
        places = _private_places(plan)
        if plan.base_model.id in places and adapter.CONFIG_FILE in names:
            base = places[plan.base_model.id]
            notify(f"The base model is not on the Hub, so the repository only calls it {base}.")
        added = [
            CommitOperationAdd(name, _without(places, folder / name))
            for name in names
            if name not in others
        ]
        with _explained(self.id):
            if not (found := self._found()):  # checked again, since a merge may take hours
                raise InputError(f"{self.id} was removed from the Hub during the export.")
            stale = [one for one in _files_of(found) if _matches(one, _EXPORTED)]
            stale = [one for one in stale if one not in names]
            commit = HfApi().create_commit(
                self.id,
                [*map(CommitOperationDelete, stale), *added],
                commit_message="Upload a model that was trained with Millpond",
                parent_commit=found.sha,
            )
        if stale:
            notify(f"Removed the files of an earlier export: {', '.join(stale)}.")
        if found.private and self.may_be_public:
            notify(f"{self.id} was private, and stays so. Change that in its settings on the Hub.")
        url = f"{HfApi().endpoint}/{self.id}"
        return {"repo": self.id, "url": url, "commit": commit.oid, "private": bool(found.private)}

    def _found(self) -> ModelInfo | None:
        try:
            found = HfApi().model_info(self.id, timeout=_SECONDS_TO_ANSWER)
        except errors.RepositoryNotFoundError:
            return None
        if not (found.private or self.may_be_public):
            raise InputError(
                f"{self.id} is public, so anyone could download this model. Add --public if you "
                "mean that, or give --push a new name."
            )
        files = _files_of(found)
        if adapter.PLAN_FILE not in files and any(_matches(one, _WEIGHTS) for one in files):
            raise InputError(
                f"{self.id} holds a model that Millpond did not export. Give --push a new name, "
                "or remove those weights first."
            )
        return found


def _files_of(found: ModelInfo) -> list[str]:
    return [file.rfilename for file in found.siblings or ()]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)


def _private_places(plan: Plan) -> dict[str, str]:
    """Returns the paths and buckets that the export names, each with the last part of its name."""
    places = [] if plan.is_on_hub else [plan.base_model.id]
    places += [one.name for one in plan.sources if not one.name.startswith("hf://")]
    return {
        one: PurePosixPath(one.partition("?")[0]).name or "data" for one in places if "/" in one
    }


def _without(places: dict[str, str], file: Path) -> Path | bytes:
    """Returns the file, or its content with the short name of each place."""
    if not places or file.name not in (CARD_FILE, *_CONFIGS):
        return file
    text = file.read_text(encoding="utf-8")
    for place, short in places.items():
        for old, new in zip(_quotings(place), _quotings(short), strict=True):
            text = text.replace(old, new)
    return text.encode()


def _quotings(text: str) -> list[str]:
    """Returns the text as JSON has it, and as a card's code and its table do."""
    cell = text.replace("|", "\\|")
    in_table = f"` {cell} `" if "`" in text else f"`{cell}`"
    return [json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text), in_table]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.LocalTokenNotFoundError:
        raise InputError(f"--push needs a token for the Hub. {_LOG_IN}") from None
    except errors.OfflineModeIsEnabled:
        raise InputError("--push needs the Hub, and HF_HUB_OFFLINE is set. Unset it.") from None
    except (OSError, httpx.HTTPError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            cause = ": ".join(filter(None, [f"it answered {status}", error.server_message]))
            if status in (401, 403, 404):
                raise InputError(f"The Hub refused {name} ({cause}). {_LOG_IN}") from None
        raise HubUnavailableError(f"The Hub did not take {name} ({cause}). Try again.") from None
