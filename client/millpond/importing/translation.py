"""A config while it is translated: what has been made of each key, and the run so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.settings import SETTINGS

_Value = TypeVar("_Value")
Status = Literal["translated", "approximated", "not_needed", "no_equivalent"]

_LENIENT = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping of keys to values",
}


@dataclass
class Translation:
    file: str
    config: dict[str, Any]  # with each section that has been opened as `section.key`
    gpus: int | None  # that it ran on, if the user has said
    verdicts: dict[str, tuple[Status, str]] = field(default_factory=dict)
    # By their paths in the recipe: each value, and the key that gave it or None for a default.
    settings: dict[str, tuple[Any, str | None]] = field(default_factory=dict)
    data: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    trained: set[tuple[object, ...]] = field(default_factory=set)  # each place, and its split
    flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def key(self, names: str) -> str:
        """Returns the first of a setting's names that has a value, or else the first."""
        given = (name for name in names.split(" | ") if self.config.get(name) is not None)
        return next(given, names.partition(" | ")[0])

    def get(self, names: str, kind: type[_Value]) -> _Value | None:
        """Reads a value as those trainers do, to which "1e-4" is a number and `no` is false."""
        if (value := self.config.get(key := self.key(names))) is None:
            return None
        try:
            if isinstance(value, bool) and kind in (int, float):
                raise self.fault(key, kind)
            return TypeAdapter(kind, config=_LENIENT).validate_python(value)
        except ValidationError:
            raise self.fault(key, kind) from None

    def fault(self, key: str, kind: type | str) -> RecipeError:
        return RecipeError(f"{self.file}: {key} should be {_KINDS.get(kind, kind)}. Correct it.")

    def names(self, names: str, *, commas: bool = False) -> list[str]:
        """Reads a list of texts, which may also be one text."""
        if (value := self.config.get(self.key(names))) is None:
            return []
        if isinstance(value, str):
            return [one.strip() for one in value.split(",") if one.strip()] if commas else [value]
        return [str(one) for one in self.get(names, list) or ()]

    def open(self, key: str) -> list[str]:
        """Puts a section's keys, or a list's items, in its place, and returns their names."""
        if not (value := self.config.get(key)):
            return []
        if isinstance(value, list):
            inner = {f"{key}[{place}]": one for place, one in enumerate(value)}
        elif isinstance(value, Mapping):
            inner = {f"{key}.{name}": one for name, one in value.items()}
        else:
            raise self.fault(key, dict)
        before = self.config
        self.config = {}
        for name, one in before.items():
            self.config |= inner if name == key else {name: one}
        return list(inner)

    def mark(self, names: str, status: Status, detail: str) -> None:
        """Says what became of a key, if the config has it. A later verdict replaces an earlier."""
        if self.config.get(key := self.key(names)) is not None:
            self.verdicts[key] = (status, detail)

    def put(self, setting: str, value: Any, names: str, caveat: str = "") -> None:
        """Gives a setting, by its name or its path, the value that a key or its default means."""
        path = ".".join(SETTINGS[setting].path) if setting in SETTINGS else setting
        key = self.key(names)
        self.settings[path] = (value, key if self.config.get(key) is not None else None)
        if caveat:
            self.mark(key, "approximated", f"{shown(path, value)}. {caveat}")
        else:
            self.mark(key, "translated", shown(path, value))

    def copy(self, setting: str, names: str, default: Any = None) -> Any:
        """Puts a value that means the same in both, or else that trainer's default."""
        given = self.get(names, SETTINGS[setting].type)
        if (value := default if given is None else given) is not None:
            self.put(setting, value, names)
        return value

    def override(self, setting: str, value: Any, key: str, why: str) -> None:
        """Replaces what another key gave a setting, and keeps the verdict on `key`."""
        path = ".".join(SETTINGS[setting].path)
        if earlier := self.settings.get(path, (None, None))[1]:
            self.mark(earlier, "not_needed", why)
        self.settings[path] = (value, key)

    def add_flag(self, flag: str, value: str, names: str) -> None:
        self.flags += [flag, value]
        self.mark(names, "translated", f"{flag} in the command")

    def value(self, setting: str) -> Any:
        return self.settings.get(".".join(SETTINGS[setting].path), [None])[0]

    def refuse(self, key: str, lacking: str) -> RecipeError:
        """Returns the error for a kind of training that no recipe would stand for."""
        return RecipeError(
            f"{self.file}: {key} asks for {lacking}, which Millpond does not have. It trains by "
            "SFT, DPO, KTO, GRPO, PPO and distillation, and reward models, with LoRA, QLoRA or in "
            "full."
        )


def shown(path: str, value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    return f"{path}: {text if len(text) <= 100 else text[:97] + '...'}"
