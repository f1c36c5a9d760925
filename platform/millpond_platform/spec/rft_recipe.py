"""Translates `openpond.rftRecipe.v1` into the layout of `Recipe`. Its own defaults win.

There a step is one prompt's group, which is trained `iterations` times.
"""

from typing import Annotated, Final, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from millpond_platform.common.documents import Contract, Integer, broken_rule
from millpond_platform.common.text import counted
from millpond_platform.spec import rft_parts as parts
from millpond_platform.spec.protocol_recipes import (
    MAX_EPOCHS,
    MAX_TOKENS,
    Json,
    Notify,
    StrictModel,
    with_options,
)
from millpond_platform.spec.recipe import OWN_RECIPE, Parameterization
from millpond_platform.spec.rollout_recipes import BUDGETS, CONSTANT_RATE, RolloutRecipe

RFT_RECIPE: Final = "openpond.rftRecipe.v1"
_OWN_LOSSES = ("dr_grpo", "cispo")  # which loss.method has no name for
_WIDE_FOR_GSPO = 0.01


class _Options(Contract):
    """The `millpond` key. Its other settings are checked once the recipe is translated."""

    model_config = ConfigDict(extra="allow")

    prompts_per_step: Annotated[Integer, Field(ge=1, le=10_000)] = 1


class RftRecipe(RolloutRecipe):
    sampler_at = "rollout"
    dataset_at = "dataset"
    environment_at = "reward.environmentId"
    tools_at = "reward.toolContractHash"
    preference_at = "reward.learnedPreference"

    schema_version: Literal["openpond.rftRecipe.v1"]
    method: Literal["grpo"]
    parameterization: Parameterization
    base_model: StrictModel
    lora: parts.Rank | None = None
    dataset: parts.PromptDataset
    rollout: parts.RolloutSettings
    optimizer: parts.PolicyOptimizer
    loss: parts.Loss = parts.Loss()
    reward: parts.Reward
    resource_limits: parts.Limits
    policy_optimization: parts.GrpoBlock | None = None
    continuation: parts.Continuation | None = None
    millpond: _Options = _Options()

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        self._require_runnable(self._step_limits())
        return self

    @model_validator(mode="after")
    def _shared_block_agrees(self) -> Self:
        for there, here in parts.REPEATED.items() if self.policy_optimization else ():
            field = f"policyOptimization.{there}"
            if (self.value(field) or 0) != ((wanted := self.value(here)) or 0):
                rule = f"must equal {here}, which is {wanted!r:.300}"
                raise broken_rule(field, rule, "invalid_recipe")
        return self

    def translated(self, at: str, notify: Notify) -> Json:
        rollout, rows, limits = self.rollout, self.dataset, self.resource_limits
        steps = self._steps(notify)
        self._note_unused(notify)
        times = [limits.wall_time_ms, 1000 * (limits.max_gpu_seconds or limits.wall_time_ms)]
        if shared := self.policy_optimization:
            times.append(shared.budgets.wall_time_ms)
        length = min(rows.max_prompt_tokens + rollout.max_output_tokens, MAX_TOKENS)
        return {
            "schemaVersion": OWN_RECIPE,
            "method": self.method,
            "parameterization": self.parameterization,
            "baseModel": self.base_model.model_dump(),
            "dataset": rows.wire() | {"maxSequenceLength": length, "selectionSeed": rollout.seed},
            "lora": self.lora.wire() if self.lora else {},
            "optimizer": {
                "learningRate": self.optimizer.learning_rate,
                "epochs": MAX_EPOCHS,  # so that maxSteps decides
                "maxSteps": steps,
                "batchSize": self.millpond.prompts_per_step,
                "seed": rollout.seed,
            },
            "resourceLimits": {"wallTimeMs": min(times), "maxGpuSeconds": limits.max_gpu_seconds},
            "millpond": self._options(at, notify),
        }

    def _step_limits(self) -> dict[str, int]:
        """Returns the most steps that each limit allows, by its field."""
        replies = self.rollout.group_size * self.millpond.prompts_per_step
        limits = {
            "optimizer.maxSteps": self.optimizer.max_steps,
            "resourceLimits.maxRollouts": self.resource_limits.max_rollouts // replies,
        }
        if shared := self.policy_optimization:
            budgets, at = shared.budgets, BUDGETS
            limits |= {
                f"{at}.maxRollouts": budgets.max_rollouts // replies,
                f"{at}.maxEnvironmentExecutions": budgets.max_environment_executions // replies,
                f"{at}.maxOptimizerSteps": budgets.max_optimizer_steps // self.optimizer.iterations,
            }
        return limits

    def _steps(self, notify: Notify) -> int:
        field, steps = min(self._step_limits().items(), key=lambda limit: limit[1])
        if steps < (asked := self.optimizer.max_steps):
            notify(f"{field} allows only {counted(steps, 'step')} of the {asked:,} in maxSteps.")
        return steps

    def _options(self, at: str, notify: Notify) -> Json:
        own = self._own_options(notify)
        paths = {
            "groupSize": "rollout.groupSize",
            "maxNewTokens": "rollout.maxOutputTokens",
            "temperature": "rollout.temperature",
            "topP": "rollout.topP",
            "iterations": "optimizer.iterations",
            "clipRange": "optimizer.clipRange",
            "advantageEpsilon": "optimizer.advantageEpsilon",
            "weightDecay": "optimizer.adamw.weightDecay",
            "adamBeta1": "optimizer.adamw.beta1",
            "adamBeta2": "optimizer.adamw.beta2",
            "adamEpsilon": "optimizer.adamw.epsilon",
            "kl": "loss.klBeta",
        }
        if self.policy_optimization:
            paths["checkpointEvery"] = "policyOptimization.checkpointEverySteps"
        options = {key: (path, self.value(path) or 0) for key, path in paths.items()}
        if own.get("grpoLoss") not in _OWN_LOSSES:
            options["grpoLoss"] = ("loss.method", self.loss.method.removesuffix("-token"))
        return CONSTANT_RATE | with_options(own, options, "dataset.maxExamples", at)

    def _note_unused(self, notify: Notify) -> None:
        optimizer, shared = self.optimizer, self.policy_optimization
        unused = {
            "rollout.concurrency": True,
            "optimizer.microbatchSize": optimizer.microbatch_size > 1,
            "optimizer.gradientAccumulationSteps": optimizer.gradient_accumulation_steps > 1,
            "resourceLimits.maxPayloadBytes": True,
            "resourceLimits.warmupDeadlineSeconds": self.resource_limits.warmup_deadline_seconds,
        }
        notify(
            "A step's replies are sampled and trained together on one machine, so these have no "
            f"effect: {', '.join(field for field, is_given in unused.items() if is_given)}."
        )
        if shared:
            notify(
                "The token budgets in policyOptimization are not enforced. The limits on steps and "
                "on lengths bound the tokens."
            )
        if shared and shared.evaluation_split != self.dataset.validation_split:
            notify("dataset.validationSplit is scored, not policyOptimization.evaluationSplit.")
        if self.loss.method == "gspo-token" and optimizer.clip_range > _WIDE_FOR_GSPO:
            notify(
                f"Under gspo-token, a clipRange of {optimizer.clip_range:g} will hardly ever clip. "
                "GSPO's paper uses 0.0003."
            )
