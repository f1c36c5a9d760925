"""Translates `openpond.ppoRecipe.v1` into the layout of `Recipe`.

Its `maxOptimizerSteps` counts steps, each of which trains its replies `ppoEpochs` times.
"""

import re
from typing import Annotated, Final, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from millpond_platform.common.documents import Contract, Integer, Number, Wire, broken_rule
from millpond_platform.common.hashes import release_hash
from millpond_platform.common.text import counted
from millpond_platform.spec import rft_parts as parts
from millpond_platform.spec.protocol_recipes import (
    MAX_EPOCHS,
    MAX_TOKENS,
    Json,
    LooseHash,
    Notify,
    StrictLimits,
    StrictLora,
    StrictModel,
    require_same_model,
    with_options,
    without_dropout,
)
from millpond_platform.spec.recipe import OWN_RECIPE, Name, Parameterization
from millpond_platform.spec.rollout_recipes import BUDGETS, CONSTANT_RATE, RolloutRecipe
from millpond_platform.spec.settings import SETTINGS

PPO_RECIPE: Final = "openpond.ppoRecipe.v1"
_SHARED = "policyOptimization"
_MAX_PROMPTS = 10_000
_SHA256 = re.compile("[0-9a-f]{64}")
_Share = Annotated[Number, Field(ge=0, le=1)]
_Rate = Annotated[Number, Field(gt=0, le=1)]
# Each of Millpond's settings, with the path that gives it.
_OPTIONS = {
    "maxNewTokens": f"{_SHARED}.sampler.maxOutputTokens",
    "temperature": f"{_SHARED}.sampler.temperature",
    "topP": f"{_SHARED}.sampler.topP",
    "kl": f"{_SHARED}.kl.coefficient",
    "gamma": f"{_SHARED}.optimizer.gamma",
    "gaeLambda": f"{_SHARED}.optimizer.gaeLambda",
    "clipRange": f"{_SHARED}.optimizer.policyClip",
    "valueClip": f"{_SHARED}.optimizer.valueClip",
    "valueWeight": f"{_SHARED}.optimizer.valueLossCoefficient",
    "iterations": f"{_SHARED}.optimizer.ppoEpochs",
    "minibatchSize": f"{_SHARED}.optimizer.minibatchSize",
    "checkpointEvery": f"{_SHARED}.checkpointEverySteps",
    "valueLr": "valueHead.optimizerLearningRate",
}


class _Optimizer(Wire):
    method: Literal["ppo"]
    value_model: StrictModel
    gamma: _Share
    gae_lambda: _Share
    policy_clip: Annotated[Number, Field(gt=0, le=1)]
    value_clip: Annotated[Number, Field(gt=0, le=10)]
    value_loss_coefficient: Annotated[Number, Field(ge=0, le=10)]
    ppo_epochs: Annotated[Integer, Field(ge=1, le=100)]
    minibatch_size: Annotated[Integer, Field(ge=1, le=100_000)]


class _SharedBlock(parts.SharedBlock):
    optimizer: _Optimizer


class _ValueHead(Wire):
    initialization: Literal["policy_hidden_state_linear"]
    optimizer_learning_rate: _Rate
    artifact_name: Literal["value_head.safetensors"]


class _Resume(Wire):
    checkpoint_id: Name | None
    optimizer_state_hash: LooseHash | None
    policy_hash: LooseHash
    reference_hash: LooseHash
    value_model_hash: LooseHash


class _Options(Contract):
    """The `millpond` key. Its other settings are checked once the recipe is translated."""

    model_config = ConfigDict(extra="allow")

    prompts_per_step: Annotated[Integer, Field(ge=1, le=_MAX_PROMPTS)] | None = None
    group_size: Annotated[Integer, Field(ge=1, le=128)] = 1


class PpoRecipe(RolloutRecipe):
    sampler_at = f"{_SHARED}.sampler"
    dataset_at = f"{_SHARED}.dataset"
    environment_at = f"{_SHARED}.environment.id"
    tools_at = f"{_SHARED}.environment.toolContractHash"
    preference_at = f"{_SHARED}.reward.learnedPreference"

    schema_version: Literal["openpond.ppoRecipe.v1"]
    method: Literal["ppo"]
    parameterization: Parameterization
    policy_optimization: _SharedBlock
    lora: StrictLora | None = None
    policy_learning_rate: _Rate
    value_head: _ValueHead
    resume: _Resume
    resource_limits: StrictLimits
    millpond: _Options = _Options()

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        shared = self.policy_optimization
        if shared.optimizer.minibatch_size > (
            most := min(self._replies, shared.budgets.max_rollouts)
        ):
            rule = (
                f"may be at most {most:,}, by the replies in a step and by maxRollouts. Lower it, "
                "or raise millpond.promptsPerStep or that budget"
            )
            raise broken_rule(_OPTIONS["minibatchSize"], rule, "invalid_recipe")
        self._require_runnable(self._step_limits())
        return self

    @model_validator(mode="after")
    def _has_one_model(self) -> Self:
        shared, field = self.policy_optimization, f"{_SHARED}.optimizer.valueModel"
        policy, value = shared.policy_model, shared.optimizer.value_model
        require_same_model(shared.reference_model, policy, f"{_SHARED}.referenceModel")
        if value.id.startswith(f"{policy.id}:"):  # OpenPond's builder adds the head's name
            value = value.model_copy(update={"id": policy.id})
        require_same_model(value, policy, field, "The value head reads the policy's hidden states")
        return self

    @model_validator(mode="after")
    def _starts_anew(self) -> Self:
        resume = self.resume.wire()
        for key in filter(resume.get, ("checkpointId", "optimizerStateHash")):
            rule = (
                "must be null, since a checkpoint resumes only under its own recipe. Recover its "
                "job or resume its run, or start from its weights as a parent"
            )
            raise broken_rule(f"resume.{key}", rule, "invalid_recipe")
        for key, model in [
            ("policyHash", "policyModel"),
            ("referenceHash", "referenceModel"),
            ("valueModelHash", "optimizer.valueModel"),
        ]:
            due = release_hash(self.value(f"{_SHARED}.{model}"))
            if _SHA256.fullmatch(resume[key]) and resume[key] != due:  # or it is a placeholder
                rule = f"should be {due}, the hash of {_SHARED}.{model}"
                raise broken_rule(f"resume.{key}", rule, "invalid_recipe")
        return self

    def translated(self, at: str, notify: Notify) -> Json:
        shared, rows = self.policy_optimization, self.policy_optimization.dataset
        field, steps = min(self._step_limits().items(), key=lambda limit: limit[1])
        if steps < (asked := shared.budgets.max_optimizer_steps):
            allowed = counted(steps, "step")
            notify(f"{field} allows only {allowed} of the {asked:,} in maxOptimizerSteps.")
        notify(
            f"A step's replies are sampled together, so {self.sampler_at}.concurrency is unused."
        )
        if self._replies == 1:
            notify(
                "A step has one reply, so no reward is compared with another. Raise minibatchSize, "
                "or set millpond.promptsPerStep."
            )
        length = max(SETTINGS["max_length"].default, 2 * shared.sampler.max_output_tokens)
        options = {key: (path, self.value(path) or 0) for key, path in _OPTIONS.items()}
        own = with_options(self._own_options(notify), options, f"{self.dataset_at}.maxExamples", at)
        wall_time = min(self.resource_limits.wall_time_ms, shared.budgets.wall_time_ms)
        return {
            "schemaVersion": OWN_RECIPE,
            "method": self.method,
            "parameterization": self.parameterization,
            "baseModel": shared.policy_model.model_dump(),
            "dataset": {
                "validationSplit": shared.evaluation_split,
                "maxExamples": rows.max_examples,
                "selectionSeed": rows.selection_seed,
                "maxSequenceLength": min(length, MAX_TOKENS),
                "maxInputTokens": shared.budgets.max_input_tokens,
            },
            "lora": without_dropout(self.lora, notify) if self.lora else {},
            "optimizer": {
                "learningRate": self.policy_learning_rate,
                "epochs": MAX_EPOCHS,  # so that the budgets decide
                "maxSteps": steps,
                "batchSize": self._prompts,
                "seed": shared.seed,
            },
            "resourceLimits": self.resource_limits.model_dump() | {"wallTimeMs": wall_time},
            "millpond": CONSTANT_RATE | own,
        }

    @property
    def _prompts(self) -> int:
        """Returns the prompts in a step, which by default fill one minibatch."""
        enough = -(-self.policy_optimization.optimizer.minibatch_size // self.millpond.group_size)
        return self.millpond.prompts_per_step or min(enough, _MAX_PROMPTS)

    @property
    def _replies(self) -> int:
        return self._prompts * self.millpond.group_size

    def _step_limits(self) -> dict[str, int]:
        """Returns the most steps that each budget allows, even if every reply uses all its room."""
        shared, replies = self.policy_optimization, self._replies
        budgets, room = shared.budgets, shared.sampler.max_output_tokens
        return {
            f"{BUDGETS}.maxOptimizerSteps": budgets.max_optimizer_steps,
            f"{BUDGETS}.maxRollouts": budgets.max_rollouts // replies,
            f"{BUDGETS}.maxEnvironmentExecutions": budgets.max_environment_executions // replies,
            f"{BUDGETS}.maxOutputTokens": budgets.max_output_tokens // (replies * room),
        }
