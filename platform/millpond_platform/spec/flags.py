"""How a field of the recipe is declared, so that it becomes a flag, a setting and a form field."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic import Field

Group = Literal["data", "method", "training", "optimizer", "lora", "evaluation", "hardware"]


@dataclass(frozen=True)
class Flag:
    """Says how a field of the recipe is offered to users."""

    label: str
    help: str
    _: KW_ONLY
    group: Group
    name: str = ""  # by default, the field's own
    default: Any = None  # for a field that the protocol requires, and that so has none of its own
    default_text: str = ""  # where the value itself would not be clear
    metavar: str | None = None
    form: Literal["main", "more"] = "more"  # in the console's form, "more" is folded away
    shapes_result: bool = True  # comparisons and trackers list it
    methods: tuple[str, ...] = ()  # that it applies to, if not all
    needs_lora: bool = False
    switch: tuple[str, str] | None = None  # the field's values when the flag is off, and on


def omitted_at(default: Any) -> Any:
    """Returns a field that is left out of the JSON at its default, so stored hashes still hold."""
    return Field(default=default, exclude_if=lambda value: value == default)
