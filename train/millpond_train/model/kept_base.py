"""Keeps a base model as it was loaded, for one job after another."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan

if TYPE_CHECKING:  # it takes seconds to import
    from millpond_train.model.loaded_model import LoadedModel


class KeptBase:
    """No job gets the kept model itself, so nothing has to be undone when a job ends."""

    def __init__(self) -> None:
        self._kept: LoadedModel | None = None
        self._passed: list[tuple[object, ...]] = []
        self._build_keys: set[str] = set()

    def lend(self, plan: Plan, load: Callable[[], "LoadedModel"]) -> "LoadedModel":
        self._kept = self._kept or load()
        return self._kept.twin(plan)

    def takes_up(self, build_key: str) -> bool:
        """Notes that these workers need those kernels, and returns whether that is new."""
        is_new = build_key not in self._build_keys
        self._build_keys.add(build_key)
        return is_new

    def probe_once(
        self, plan: Plan, execution: Execution, probe: Callable[[], dict[FastPath, str]]
    ) -> dict[FastPath, str]:
        """Returns the paths to drop. The probe is seeded, so one that has passed would again."""
        adapter = (plan.own_lora, plan.own_ranks, plan.rslora, plan.optimizer.seed, plan.parent)
        paths = (execution.fast_paths, execution.activation_checkpointing)
        probed = (*adapter, plan.heads, plan.value_gain, plan.vocabulary, *paths)
        if probed in self._passed:
            return {}
        if not (dropped := probe()):
            self._passed.append(probed)
        return dropped
