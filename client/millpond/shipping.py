"""Makes a folder to ship from an adapter, and says how vLLM serves it."""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from millpond_platform.contracts.canonical import sha256
from millpond_platform.contracts.common import Document
from millpond_platform.errors import FolderError, InputError, ModelError
from millpond_platform.runs.lineage import CONFIG_FILE, PLAN_FILE, TEMPLATE_FILE, WEIGHTS_FILE
from millpond_platform.runs.model import find_model, find_pinned, verify_revision
from millpond_platform.runs.model_card import CARD_FILE, RECORD_FILE, Record, model_card
from millpond_platform.runs.plan import Plan
from millpond_platform.storage import Storage

_Stored = TypeVar("_Stored", bound=Document)

_VLLM_RANKS = (8, 16, 32, 64, 128, 256)


class Shipment(NamedTuple):
    plan: Plan
    record: Record | None


def copy_adapter(source: Storage, folder: Path) -> Shipment:
    """Refuses one that is not as it was published."""
    for name in source.names_in(""):
        if not name.startswith(".") and not source.is_folder(name):
            with source.open(name) as content, (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file)

    def damaged(name: str) -> FolderError:
        return FolderError(
            f"The adapter's {name} is missing or has been changed. Export an adapter as Millpond "
            "published it: download it again, or restore that file."
        )

    def read(name: str, kind: type[_Stored]) -> _Stored:
        try:
            return kind.model_validate_json((folder / name).read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, UnicodeDecodeError, ValidationError):
            raise damaged(name) from None

    plan = read(PLAN_FILE, Plan)
    record = read(RECORD_FILE, Record) if (folder / RECORD_FILE).exists() else None
    if record and sha256((folder / WEIGHTS_FILE).read_bytes()) != record.adapter_sha256:
        raise damaged(WEIGHTS_FILE)
    due: dict[str, dict[str, object]] = {
        CONFIG_FILE: {"r": plan.published.rank, "lora_alpha": plan.published.alpha},
        "generation_config.json": {"eos_token_id": list(plan.stop_token_ids)},
        "tokenizer_config.json": {},
    }
    for name, values in due.items():
        try:
            found = json.loads((folder / name).read_text(encoding="utf-8"))  # as its readers will
        except (FileNotFoundError, ValueError):
            raise damaged(name) from None
        if not isinstance(found, dict) or any(found.get(key) != values[key] for key in values):
            raise damaged(name)
    template = folder / TEMPLATE_FILE
    if sha256(template.read_bytes() if template.exists() else b"") != (
        plan.base_model.chat_template_hash
    ):
        raise damaged(TEMPLATE_FILE)
    return Shipment(plan, record)


def on_moved_model(shipment: Shipment, folder: Path, location: str) -> Shipment:
    """For a base model in a folder, which is elsewhere on this machine. Its hash must agree."""
    pin = shipment.plan.base_model
    if is_on_hub(shipment.plan) or not Path(location).expanduser().is_dir():
        raise InputError(
            f"--model is for a base model that was a folder, and takes a folder. This adapter's "
            f"is {pin.id}."
        )
    files = find_model(location)
    verify_revision(files.id, "revision", pin.revision, files.revision())
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    config["base_model_name_or_path"] = files.id
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    plan = shipment.plan.model_copy(update={"base_model": pin.model_copy(update={"id": files.id})})
    (folder / PLAN_FILE).write_bytes(plan.to_json())
    return shipment._replace(plan=plan)


def merge(shipment: Shipment, folder: Path, precision: str) -> float:
    plan, record = shipment
    if not is_on_hub(plan) and not Path(plan.base_model.id).is_dir():
        raise ModelError(
            f"The base model was the folder {plan.base_model.id}, which is not on this machine. "
            "Give --model a copy of it."
        )
    from millpond_train.merge import merge_in_place  # only now is torch needed

    drift = merge_in_place(folder, plan, find_pinned(plan.base_model)[0], precision)
    card = model_card(plan, record, is_on_hub=is_on_hub(plan), is_merged=True)
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
    return drift


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `out` only if all goes well."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise FolderError(f"{out} is not an empty folder. Give --out a new one.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            (staging := Path(scratch, "folder")).mkdir()
            yield staging
            staging.replace(out)
    except OSError as error:
        raise FolderError(f"Cannot write {out}: {error.strerror or error}. Change --out.") from None


def is_on_hub(plan: Plan) -> bool:
    return not Path(plan.base_model.id).is_absolute()


def vllm_command(plan: Plan, out: Path, *, is_merged: bool) -> str:
    name, pin = re.sub(r"[^\w.-]+", "-", out.name).strip("-") or "tuned", plan.base_model
    if is_merged:
        words = [str(out), "--served-model-name", name]
    else:
        rank = next(rank for rank in _VLLM_RANKS if rank >= plan.published.rank)
        # As JSON only where the short form would be misread.
        module = f"{name}={out}"
        if {*"=,"} & {*str(out)}:
            module = json.dumps({"name": name, "path": str(out)})
        words = [pin.id, *(["--revision", pin.revision] if is_on_hub(plan) else [])]
        words += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank)]
        # Or the base model's own template and stop tokens would be used.
        words += ["--tokenizer", str(out), "--generation-config", str(out)]
        words += ["--quantization", "bitsandbytes"] * bool(plan.quantize)
    if (out / TEMPLATE_FILE).exists():
        words += ["--chat-template", str(out / TEMPLATE_FILE)]
    if plan.template_kwargs:
        words += ["--default-chat-template-kwargs", json.dumps(plan.template_kwargs)]
    return shlex.join(["vllm", "serve", *words])
