"""The sections of `openpond.rftRecipe.v1`, and the block that PPO's recipe shares with it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from millpond_platform.common.documents import Amount, Hash, Integer, Number, Positive, Ref, Wire
from millpond_platform.spec.protocol_recipes import MAX_TOKENS, LooseHash, StrictModel
from millpond_platform.spec.recipe import MAX_RANK, Name, Revision

_Count = Annotated[Integer, Field(ge=1, le=100_000)]
_Budget = Annotated[Integer, Field(ge=1, le=1_000_000)]
_Epsilon = Annotated[Number, Field(gt=0, le=0.01)]
_Beta = Annotated[Number, Field(gt=0, lt=1)]
_KlWeight = Annotated[Number, Field(ge=0, le=1_000)]
_Strategy = Literal["stable_hash_top_n", "rft_easy_curriculum_v1"]
LossName = Literal["grpo", "dapo", "gspo-token"]


class Rank(Wire):
    rank: Annotated[Integer, Field(ge=1, le=MAX_RANK)]


class PromptDataset(Wire):
    train_split: Literal["train"]
    validation_split: Literal["validation", "frozen_eval"]
    max_prompt_tokens: Annotated[Integer, Field(ge=1, le=MAX_TOKENS)]
    max_examples: _Count = 1_000
    selection_strategy: _Strategy = "stable_hash_top_n"


class Sampler(Wire):
    temperature: Annotated[Number, Field(ge=0, le=2)]
    top_p: Annotated[Number, Field(gt=0, le=1)]
    max_output_tokens: Annotated[Integer, Field(ge=1, le=MAX_TOKENS)]
    max_turns: Annotated[Integer, Field(ge=1, le=1_000)]
    concurrency: Annotated[Integer, Field(ge=1, le=1_000)]


class RolloutSettings(Sampler):
    max_output_tokens: Annotated[Integer, Field(ge=1, le=8_192)]
    concurrency: Annotated[Integer, Field(ge=1, le=32)]
    group_size: Annotated[Integer, Field(ge=2, le=64)]
    seed: Integer


class AdamW(Wire):
    name: Literal["adamw"] = "adamw"
    weight_decay: Annotated[Number, Field(ge=0, le=1)] = 0
    beta1: _Beta = 0.9
    beta2: _Beta = 0.999
    epsilon: Annotated[_Epsilon, Field(ge=1e-20)] = 1e-8


class Update(Wire):
    clip_range: Annotated[Number, Field(gt=0, le=1)] = 0.2
    iterations: Annotated[Integer, Field(ge=2, le=16)] = 2
    microbatch_size: Annotated[Integer, Field(ge=1, le=64)] = 1
    gradient_accumulation_steps: Annotated[Integer, Field(ge=1, le=64)] = 1
    advantage_epsilon: _Epsilon = 1e-8
    adamw: AdamW = AdamW()


class PolicyOptimizer(Update):
    learning_rate: Annotated[Number, Field(gt=0)]
    max_steps: _Count


class Loss(Wire):
    method: LossName = "grpo"
    kl_beta: _KlWeight | None = None


class GraderNames(Wire):
    grader_id: Name
    grader_hash: LooseHash
    learned_preference: dict[str, Any] | None = None


class Reward(GraderNames):
    environment_id: Name
    environment_version: Revision
    tool_contract_hash: LooseHash


class Limits(Wire):
    wall_time_ms: Annotated[Integer, Field(ge=1, le=24 * 3600 * 1000)]
    max_rollouts: _Count
    max_payload_bytes: Annotated[Integer, Field(ge=1, le=10 << 20)]
    max_gpu_seconds: Annotated[Integer, Field(ge=1, le=21_600)] | None = None
    warmup_deadline_seconds: Annotated[Integer, Field(ge=1, le=3_600)] | None = None


class SourceArtifact(Wire):
    job_id: Name
    artifact_id: Name
    checkpoint_id: Name
    content_hash: Hash


class Continuation(Wire):
    schema_version: Literal["openpond.crossJobContinuationRequest.v1"]
    parent_artifact: Ref
    source_artifact: SourceArtifact
    optimizer_mode: Literal["continue", "reset"]


class _SharedDataset(Wire):
    taskset_id: Name
    taskset_hash: LooseHash
    split: Literal["train"]
    selection_strategy: _Strategy
    selection_seed: Integer
    max_examples: _Count


class _Environment(Wire):
    id: Name
    version: Revision
    tool_contract_hash: LooseHash


class _Kl(Wire):
    coefficient: _KlWeight | None
    reference_constraint: Literal["fixed_reference"]


class _Budgets(Wire):
    max_rollouts: _Budget
    max_environment_executions: _Budget
    max_optimizer_steps: _Budget
    max_input_tokens: Positive
    max_output_tokens: Positive
    wall_time_ms: Positive
    maximum_cost_usd: Amount | None


class _SharedOptimizer(Update):
    method: Literal["grpo"]
    group_size: Integer
    normalization: Literal["group_standardized"]
    loss: LossName


class SharedBlock(Wire):
    """`policyOptimization`, without the `optimizer` that is each method's own."""

    schema_version: Literal["openpond.policyOptimization.v1"]
    policy_model: StrictModel
    reference_model: StrictModel
    dataset: _SharedDataset
    sampler: Sampler
    environment: _Environment
    reward: GraderNames
    kl: _Kl
    budgets: _Budgets
    checkpoint_every_steps: Positive
    seed: Integer
    evaluation_split: Literal["frozen_eval"]


class GrpoBlock(SharedBlock):
    """It adds budgets, and the rest repeats the recipe."""

    optimizer: _SharedOptimizer


# Each path in the shared block, with the one in the recipe that it repeats.
REPEATED = {
    "policyModel": "baseModel",
    "referenceModel": "baseModel",
    "seed": "rollout.seed",
    "dataset.selectionSeed": "rollout.seed",
    "kl.coefficient": "loss.klBeta",
    "optimizer.loss": "loss.method",
    "optimizer.groupSize": "rollout.groupSize",
    "environment.id": "reward.environmentId",
    "environment.version": "reward.environmentVersion",
    "environment.toolContractHash": "reward.toolContractHash",
    **{f"dataset.{key}": f"dataset.{key}" for key in ("selectionStrategy", "maxExamples")},
    **{f"sampler.{one.alias}": f"rollout.{one.alias}" for one in Sampler.model_fields.values()},
    **{f"reward.{one.alias}": f"reward.{one.alias}" for one in GraderNames.model_fields.values()},
    **{f"optimizer.{one.alias}": f"optimizer.{one.alias}" for one in Update.model_fields.values()},
}
