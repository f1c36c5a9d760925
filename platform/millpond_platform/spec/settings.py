"""Lists the recipe's settings, for the flags, the short request and the console's form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo

from millpond_platform.common.messages import Slot
from millpond_platform.spec.flags import Flag
from millpond_platform.spec.recipe import MAX_EXAMPLES, Recipe


@dataclass(frozen=True, kw_only=True)
class Setting(Flag):
    """A field of the recipe that has a `Flag`, with its name and default filled in."""

    path: tuple[str, ...]  # in the recipe's JSON
    type: type  # int, float, bool, str, list or dict
    choices: tuple[str, ...]

    @property
    def slot(self) -> Slot:
        """Returns what stands for it in a message."""
        return Slot("setting", self.name.replace("_", "-"))

    @property
    def flag(self) -> str:
        return str(self.slot)

    @property
    def key(self) -> str:
        """Returns its name in the short request and in the console's form."""
        return to_camel(self.name)

    @property
    def field(self) -> str:
        """Returns its path in a JobSpec, which is how an error names it."""
        return ".".join(("recipe", *self.path))

    @property
    def in_check(self) -> bool:
        """Whether it bears on `millpond check`."""
        return self.group == "data"

    def value_in(self, recipe: Mapping[str, Any]) -> Any:
        """Returns its value in a recipe's JSON, or else its default."""
        *sections, key = self.path
        holder = recipe.get(sections[0]) or {} if sections else recipe
        return holder.get(key) == self.switch[1] if self.switch else holder.get(key, self.default)

    def put_in(self, recipe: dict[str, Any], value: Any) -> None:
        *sections, key = self.path
        holder = recipe[sections[0]] if sections else recipe
        holder[key] = self.switch[value] if self.switch and isinstance(value, bool) else value

    def applies_to(self, recipe: Mapping[str, Any]) -> bool:
        """Whether it has any effect under the method and parameterization in a recipe's JSON."""
        if self.needs_lora and recipe.get("parameterization") == "full":
            return False
        return not self.methods or recipe.get("method", "sft") in self.methods


def sections_of(recipe: type[Recipe]) -> dict[str, type[BaseModel]]:
    return {
        str(field.alias): field.annotation
        for field in recipe.model_fields.values()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    }


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the types that a field may have, without their bounds."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for one in get_args(annotation):
            yield from _alternatives(one)
    elif annotation is not NoneType:
        yield annotation


def _setting(section: tuple[str, ...], name: str, field: FieldInfo, flag: Flag) -> Setting:
    *_, widest = _alternatives(field.annotation)
    kind = bool if flag.switch else get_origin(widest) or widest
    default = flag.default if field.is_required() else field.get_default(call_default_factory=True)
    shown = f"{default:g}" if isinstance(default, float) else str(default)
    filled = {
        "name": flag.name or name,
        "default": default,
        "default_text": flag.default_text
        or ("" if default is None or kind in (bool, dict) else shown),
    }
    return Setting(
        **vars(flag) | filled,
        path=(*section, str(field.alias)),
        type={Literal: str, tuple: list}.get(kind, kind),
        choices=get_args(widest) if kind is Literal else (),
    )


_PARTS: dict[tuple[str, ...], type[BaseModel]] = {
    (): Recipe,
    **{(name,): model for name, model in sections_of(Recipe).items()},
}
SETTINGS: Mapping[str, Setting] = {
    flag.name or name: _setting(section, name, field, flag)
    for section, model in _PARTS.items()
    for name, field in model.model_fields.items()
    for flag in field.metadata
    if isinstance(flag, Flag)
}


def setting_at(path: str) -> Setting | None:
    """Returns the setting at a path such as `recipe.lora.rank`, or at an item within it."""
    steps = tuple(path.removeprefix("recipe.").split(".")[:2])
    return next((one for one in SETTINGS.values() if one.path == steps), None)


def settings_in(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that shape the result, by their keys, from a recipe's JSON."""
    shaping = (one for one in SETTINGS.values() if one.shapes_result and one.applies_to(recipe))
    values = {one.key: one.value_in(recipe) for one in shaping}
    rows = recipe.get("millpond", {}).get("maxExamples") or values["maxExamples"]  # a submission's
    values["maxExamples"] = None if rows == MAX_EXAMPLES else rows
    return {key: value for key, value in values.items() if value not in (None, "none", ())}
