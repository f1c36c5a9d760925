"""Finds and pins the other model that a distillation learns from."""

from millpond_platform.models.architecture import read_shape
from millpond_platform.models.files import find_model, find_tokenizer
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.planning.execution import obstacles
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.teacher import Teacher


def pinned_teacher(recipe: Recipe) -> Teacher | None:
    if not (name := recipe.millpond.teacher):
        return None
    model = find_model(name, None)
    ruled_out, revision = obstacles(read_shape(model.id, model.folder)), model.revision()
    tokenizer = find_tokenizer(model, None).tokenizer_revision()
    pin = {"id": model.id, "revision": revision, "tokenizer_revision": tokenizer}
    return Teacher(
        base_model=recipe.base_model.model_copy(update=pin),
        fast_paths=tuple(path for path in FastPath if path not in ruled_out),
    )
