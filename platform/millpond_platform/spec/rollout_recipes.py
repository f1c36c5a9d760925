"""What OpenPond's recipes for GRPO and PPO share: an environment, a reward and budgets."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, ClassVar, Final

from millpond_platform.common.documents import Wire, broken_rule
from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.spec.protocol_recipes import Json, Notify

_NO_TOOLS, _EXACT_ANSWERS = "no-tools-v1", "dataset-exact-answer"
# The reward of that environment, where nothing else gives one.
EXACT_ANSWER_GRADER: Final[Json] = {
    "kind": "openpond",
    "name": _EXACT_ANSWERS,
    "definition": {
        "graders": [
            {
                "id": _EXACT_ANSWERS,
                "kind": "content",
                "rewardEligible": True,
                "config": {"operator": "final_answer_equals_expected"},
            }
        ]
    },
}
CONSTANT_RATE = {"lrSchedule": "constant", "warmupRatio": 0}
BUDGETS = "policyOptimization.budgets"
_LEAST_TEMPERATURE = 0.01


class RolloutRecipe(Wire):
    """Each recipe says where it keeps these."""

    sampler_at: ClassVar[str]
    dataset_at: ClassVar[str]
    environment_at: ClassVar[str]
    tools_at: ClassVar[str]
    preference_at: ClassVar[str]

    def value(self, path: str) -> Any:
        return reduce(getitem, path.split("."), self.wire())

    @property
    def most_usd(self) -> float | None:
        return self.value(f"{BUDGETS}.maximumCostUsd") if self.value("policyOptimization") else None

    def require_no_tools(self, at: str) -> None:
        """Refuses a tool contract, where there is no bundle to show that it is empty."""
        if self.value(self.tools_at) != _NO_TOOLS:
            raise RecipeError(
                f"{at}: {self.tools_at} names a tool contract, and Millpond runs no "
                f"tool-using environment. If the task needs no tools, give {_NO_TOOLS}."
            ).at(f"recipe.{self.tools_at}")

    def require_no_submission_needed(self, at: str, notify: Notify) -> None:
        """Refuses or notes what only a submission to OpenPond's routes can honour."""
        self.require_no_tools(at)
        if self.wire().get("continuation"):
            fix = say("Remove it, and name the parent with {--from}.")
            message = f"{at}: continuation works only in a submission. " + fix
            raise RecipeError(message).at("recipe.continuation")
        if self.value(self.preference_at):
            fix = say("Remove it, and name the reward model with {--reward-model}.")
            message = f"{at}: {self.preference_at} works only in a submission. " + fix
            raise RecipeError(message).at(f"recipe.{self.preference_at}")
        if self.most_usd is not None:
            notify(f"{BUDGETS}.maximumCostUsd caps only a submission, not this run.")

    def _require_runnable(self, step_limits: Mapping[str, int]) -> None:
        sampler = self.value(self.sampler_at)
        for field, is_broken, rule in [
            (
                "lora",
                not self.value("lora") and self.value("parameterization") == "lora",
                "is missing. Add it",
            ),
            (
                f"{self.sampler_at}.maxTurns",
                sampler["maxTurns"] > 1,
                "must be 1, since Millpond runs no environment of several turns",
            ),
            (
                f"{self.sampler_at}.temperature",
                sampler["temperature"] < _LEAST_TEMPERATURE,
                f"must be at least {_LEAST_TEMPERATURE}, or all replies to a prompt are the same",
            ),
            (
                f"{self.dataset_at}.selectionStrategy",
                self.value(self.dataset_at)["selectionStrategy"] != "stable_hash_top_n",
                "is a curriculum, which Millpond does not have. Use stable_hash_top_n",
            ),
            *(
                (field, not steps, "is too low for one step. Raise it")
                for field, steps in step_limits.items()
            ),
        ]:
            if is_broken:
                raise broken_rule(field, rule, "invalid_recipe")

    def _own_options(self, notify: Notify) -> Json:
        """Returns the settings under `millpond`, and the environment's reward if need be."""
        own: Json = self.value("millpond")
        del own["promptsPerStep"]
        has_reward = own.get("graders") or own.get("answerRegex")
        if self.value(self.environment_at) == _EXACT_ANSWERS and not has_reward:
            notify("Unless you give a grader, the reward is 1 for the row's expected final answer.")
            own["graders"] = [EXACT_ANSWER_GRADER]
        return own
