"""Finds and pins the other model that a distillation learns from."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from millpond_platform.chat.tokenizer import chat_tokenizer, load_tokenizer, with_tokens
from millpond_platform.common.errors import MillpondError, ModelError
from millpond_platform.models.architecture import read_shape
from millpond_platform.models.files import ModelFiles, find_model, find_tokenizer
from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.planning.execution import obstacles
from millpond_platform.results.adapter import WEIGHTS_FILE
from millpond_platform.runs.adapter_base import base_of
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.published import PublishedAdapter, PublishedModel, read_published
from millpond_platform.runs.teachers import about_the_teacher
from millpond_platform.runs.tuned_parent import read_tuned_parent
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.recipe import BaseModelPin
from millpond_platform.spec.teacher import CANNOT_TEACH, Teacher, TeacherAdapter, name_and_revision


class FoundTeacher(NamedTuple):
    pin: Teacher
    base: ModelFiles
    shape: ModelShape
    tokenizer: Any
    stop_ids: Sequence[int]  # led by the one that ends its turn
    adapter: PublishedAdapter | None = None


def find_teacher(name: str, location: str | None = None) -> FoundTeacher:
    """Reads all but the weights. A service gives the `location` of a job or a registered model."""
    with about_the_teacher():
        if not location and os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112
            name = str(Path(folder).resolve())
        if not _is_published(location := location or name):
            return _plain_model(name, location)
        published = read_published(location)
        if published.plan.heads:
            raise ModelError(f"{name} {CANNOT_TEACH}")
        return _tuned(name, location, published)


def _is_published(location: str) -> bool:
    folder = Path(location)
    if not folder.is_absolute():
        return "://" in location
    has_config, has_adapter = map(os.path.exists, (folder / "config.json", folder / WEIGHTS_FILE))
    return has_adapter or not has_config


def _plain_model(name: str, location: str) -> FoundTeacher:
    base = find_model(*name_and_revision(location))
    shape = read_shape(name, base.folder)
    classes = json.loads((base.folder / "config.json").read_bytes()).get("architectures") or ()
    if any(str(one).endswith(("Classification", "RewardModel")) for one in classes):
        raise ModelError(f"{name} {CANNOT_TEACH}")
    own = chat_tokenizer(base, base, None, {}, has_reasoning=False)
    stop_ids = own.model_stop_ids
    with suppress(MillpondError):  # a teacher reads the student's template, so its own may be bad
        stop_ids = own.stop_ids()
    pin = BaseModelPin.model_validate(
        {
            "id": base.id,
            "revision": base.revision(),
            "tokenizerRevision": own.revision,
            "chatTemplateHash": own.template_hash,
        }
    )
    name = base.id if base.commit else name
    teacher = Teacher(name=name, base_model=pin, fast_paths=_fast_paths(shape))
    return FoundTeacher(teacher, base, shape, own.tokenizer, stop_ids)


def _tuned(name: str, location: str, published: PublishedAdapter | PublishedModel) -> FoundTeacher:
    plan, is_job = published.plan, JOB_ID.fullmatch(name)
    adapter, adapter_pin = None, None
    if isinstance(published, PublishedModel):
        whole = read_tuned_parent(location).base
        assert whole
        pin = plan.base_model.model_copy(update={"id": whole.location, "revision": whole.revision})
    else:
        adapter, pin = published, base_of("teacher", location, plan)
        adapter_pin = TeacherAdapter(
            location=name,
            sha256=published.sha256,
            rank=plan.published.rank,
            expert_rank=plan.expert_rank,
            target_modules=plan.target_modules,
            quantised=plan.quantised,
        )
    base = find_model(pin.id, pin.revision)
    shape = read_shape(name, base.folder)
    tokenizer = load_tokenizer(find_tokenizer(base, pin.tokenizer_revision) if adapter else base)
    tokenizer = with_tokens(tokenizer, plan.added_tokens if adapter else ())
    paths = _fast_paths(shape, plan.target_modules)
    teacher = Teacher(name=name, base_model=pin, adapter=adapter_pin, fast_paths=paths)
    if adapter:
        teacher = teacher.model_copy(update={"base_name": plan.base_model.id})
    if is_job:  # whose folder is named by its id, since a restored service may lie elsewhere
        own = RunFolder(location).run().plan.base_model.id if adapter else name
        teacher = teacher.with_base_named(own)
    return FoundTeacher(teacher, base, shape, tokenizer, plan.stop_token_ids, adapter)


def _fast_paths(shape: ModelShape, targets: Sequence[str] = ()) -> tuple[FastPath, ...]:
    ruled_out = {*obstacles(shape)}
    if shape.head.matches(*targets):
        ruled_out.add(FastPath.CHUNKED_LOSS)
    return tuple(path for path in FastPath if path not in ruled_out)
