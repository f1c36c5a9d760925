"""Says which LoRA settings a run takes from the adapter that it continues."""

from collections.abc import Mapping
from typing import Any

from millpond_platform.spec.settings import SETTINGS

_INHERITED = {
    "shared": ("rank", "alpha", "rslora", "target_modules"),
    "sequential_merge": ("rank",),
}


def inherited(parent: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that the given adapter mode takes from the parent, by their names."""
    mode = None if given.get("full") else given.get("adapter_mode")
    settings = (SETTINGS[name] for name in _INHERITED.get(mode or "", ()))
    taken = {one.name: parent[one.key] for one in settings if one.key in parent}
    if given.get("method") == "reward_model" and "target_modules" in taken:
        taken["target_modules"] = [one for one in taken["target_modules"] if one != "lm_head"]
    return taken
