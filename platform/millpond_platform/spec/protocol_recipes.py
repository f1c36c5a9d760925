"""Translates OpenPond's recipes for DPO and for a reward model into the layout of `Recipe`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from millpond_platform.common.documents import (
    Integer,
    Number,
    Wire,
    broken_rule,
    parse,
    trimmed,
)
from millpond_platform.common.errors import RecipeError, RequestError
from millpond_platform.spec.recipe import (
    OWN_RECIPE,
    BaseModelPin,
    Lora,
    Name,
    Optimizer,
    Parameterization,
    ResourceLimits,
    Revision,
)
from millpond_platform.spec.recipe_keys import LABELS

DPO_RECIPE: Final = "openpond.dpoRecipe.v1"
REWARD_RECIPE: Final = "openpond.rewardModelRecipe.v1"
MAX_EPOCHS = 100
MAX_TOKENS = 32_768
_SMOKE_STEPS, _SMOKE_USD = 100, 10

Json = dict[str, Any]
Notify = Callable[[str], None]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
LooseHash = Annotated[str, trimmed(256, least=8)]  # which may be a builder's placeholder
_Tokens = Annotated[Integer, Field(ge=1, le=MAX_TOKENS)]
_Count = Annotated[Integer, Field(ge=1, le=100_000)]
_Batch = Annotated[Integer, Field(ge=1, le=10_000)]
_Characters = Annotated[Integer, Field(ge=1, le=500_000)]
_Weight = Annotated[Number, Field(ge=0, le=1_000)]
_NO_OTHER_KEYS = ConfigDict(extra="forbid")


class StrictModel(BaseModelPin):
    model_config = _NO_OTHER_KEYS


class StrictLora(Lora):
    model_config = _NO_OTHER_KEYS


class _Optimizer(Optimizer):
    model_config = _NO_OTHER_KEYS


class StrictLimits(ResourceLimits):
    model_config = _NO_OTHER_KEYS


class _PairDataset(Wire):
    train_split: Literal["train"]
    validation_split: Literal["validation", "frozen_eval"]
    max_pairs: _Count
    max_prompt_tokens: _Tokens
    max_completion_tokens: _Tokens
    selection_strategy: Literal["stable_hash_top_n"]
    selection_seed: Integer


class _DpoLoss(Wire):
    variant: Literal["sigmoid"]
    beta: Annotated[Number, Field(gt=0, le=10)]
    label_smoothing: Annotated[Number, Field(ge=0, le=0.5)] = 0


class _ReferenceCache(Wire):
    """The client's own hashes. Nothing is keyed on them: each run scores its own reference."""

    cache_schema_version: Literal["openpond.dpoReferenceLogprobs.v1"]
    cache_key: LooseHash
    invalidation_hash: LooseHash


class DpoRecipe(Wire):
    schema_version: Literal["openpond.dpoRecipe.v1"]
    method: Literal["dpo"]
    parameterization: Parameterization
    policy_model: StrictModel
    reference_model: StrictModel
    dataset: _PairDataset
    lora: StrictLora | None = None
    loss: _DpoLoss
    optimizer: _Optimizer
    reference_logprobs: _ReferenceCache
    resource_limits: StrictLimits
    millpond: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if not self.lora and self.parameterization == "lora":
            raise broken_rule("lora", "is missing. Add it", "invalid_recipe")
        require_same_model(self.reference_model, self.policy_model, "referenceModel")
        return self

    def translated(self, at: str, notify: Notify) -> Json:
        pairs = self.dataset
        length = min(pairs.max_prompt_tokens + pairs.max_completion_tokens, MAX_TOKENS)
        options = {
            "beta": ("loss.beta", self.loss.beta),
            "labelSmoothing": ("loss.labelSmoothing", self.loss.label_smoothing),
        }
        return self.model_dump(mode="json", include=_SAME_IN_DPO) | {
            "schemaVersion": OWN_RECIPE,
            "baseModel": self.policy_model.model_dump(),
            "dataset": pairs.model_dump(exclude={"max_pairs"})
            | {"maxExamples": pairs.max_pairs, "maxSequenceLength": length},
            "lora": without_dropout(self.lora, notify) if self.lora else {},
            "millpond": with_options(self.millpond, options, "dataset.maxPairs", at),
        }


_SAME_IN_DPO = {"method", "parameterization", "optimizer", "resource_limits"}


class _Release(Wire):
    id: Name
    content_hash: LooseHash


class _ScoringModel(StrictModel):
    processor_revision: Revision


class _Input(Wire):
    kind: Literal["structured_text"]
    serialization: Literal[
        "scenario_input_and_candidate_json_v1", "visible_agent_trajectory_v1"
    ] = "scenario_input_and_candidate_json_v1"
    max_characters: _Characters = 32_000


class _Heads(Wire):
    scalar: Literal["pooled_hidden_state_linear"]
    bucket: Literal["none", "three_class"] = "three_class"


class _RewardLoss(Wire):
    ranking: Literal["bradley_terry"]
    ranking_weight: Annotated[_Weight, Field(gt=0)]
    bucket_weight: _Weight
    tie_weight: _Weight


class _RewardOptimizer(Wire):
    learning_rate: Annotated[Number, Field(gt=0)]
    max_steps: _Count
    checkpoint_every_steps: _Count
    batch_size: _Batch
    gradient_accumulation_steps: _Batch
    seed: Integer


class _RewardLimits(Wire):
    wall_time_ms: Annotated[Integer, Field(ge=1, le=24 * 3600 * 1000)]
    max_examples: _Count
    max_input_characters: _Characters = 32_000
    max_image_pixels: Annotated[Integer, Field(ge=1, le=10**8)] | None = None  # text has none
    maximum_spend_usd: Annotated[Number, Field(ge=0, le=100_000)]


class RewardRecipe(Wire):
    schema_version: Literal["openpond.rewardModelRecipe.v1"]
    method: Literal["reward_model"]
    parameterization: Literal["lora_with_scalar_head"]
    run_scope: Literal["human_preference", "synthetic_smoke"]
    base_model: _ScoringModel
    taskset_release: _Release
    preference_dataset_release: _Release
    processor_release: _Release
    input: _Input = _Input(kind="structured_text")
    lora: StrictLora
    heads: _Heads
    loss: _RewardLoss
    optimizer: _RewardOptimizer
    resource_limits: _RewardLimits
    millpond: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if self.base_model.processor_revision != self.base_model.tokenizer_revision:
            rule = "must equal baseModel.tokenizerRevision, since the processor is the tokenizer"
            raise broken_rule("baseModel.processorRevision", rule, "invalid_recipe")
        for field, given, most in [
            ("optimizer.maxSteps", self.optimizer.max_steps, _SMOKE_STEPS),
            ("resourceLimits.maximumSpendUsd", self.resource_limits.maximum_spend_usd, _SMOKE_USD),
        ]:
            if self.run_scope == "synthetic_smoke" and given > most:
                rule = f"may be at most {most} under the runScope synthetic_smoke. Lower it"
                raise broken_rule(field, rule, "invalid_recipe")
        return self

    def translated(self, at: str, notify: Notify) -> Json:
        loss, limits, has_buckets = self.loss, self.resource_limits, self.heads.bucket != "none"
        if loss.bucket_weight and not has_buckets:
            notify("loss.bucketWeight has no effect, since heads.bucket is none.")
        every = self.optimizer.checkpoint_every_steps
        options = {
            "rankingWeight": ("loss.rankingWeight", loss.ranking_weight),
            "tieWeight": ("loss.tieWeight", loss.tie_weight),
            "bucketWeight": ("loss.bucketWeight", loss.bucket_weight * has_buckets),
            "checkpointEvery": ("optimizer.checkpointEverySteps", every),
        }
        return {
            "schemaVersion": OWN_RECIPE,
            "method": self.method,
            "baseModel": self.base_model.model_dump(exclude={"processor_revision"}),
            "dataset": {"maxExamples": limits.max_examples, "maxSequenceLength": MAX_TOKENS},
            "lora": without_dropout(self.lora, notify),
            "optimizer": self.optimizer.model_dump(exclude={"checkpoint_every_steps"})
            | {"epochs": MAX_EPOCHS},  # so that maxSteps decides
            "resourceLimits": {"wallTimeMs": limits.wall_time_ms},
            "millpond": with_options(self.millpond, options, "resourceLimits.maxExamples", at),
        }


def read_recipe(kind: type[_Parsed], given: Json, at: str) -> _Parsed:
    try:
        return parse(kind, {key: given[key] for key in given if key not in LABELS})
    except RequestError as error:
        raise RecipeError(f"{at}: {error}").at(f"recipe.{error.field}") from None


def require_same_model(
    other: StrictModel,
    policy: StrictModel,
    field: str,
    reason: str = "The reference is always the model that training starts from",
) -> None:
    given, due = other.model_dump(), policy.model_dump()
    for key in ("tokenizerRevision", "chatTemplateHash", "id", "revision"):
        if given[key] != due[key]:
            rule = f"must equal policyModel.{key}, which is {due[key]!r}. {reason}"
            raise broken_rule(f"{field}.{key}", rule, "invalid_recipe")


def without_dropout(lora: Lora, notify: Notify) -> Json:
    if lora.dropout:
        notify(
            f"lora.dropout of {lora.dropout:g} is turned off, since it would make the scores that "
            "training compares random."
        )
    return lora.model_dump(mode="json") | {"dropout": 0}


def with_options(own: Json, options: Mapping[str, tuple[str, Any]], rows: str, at: str) -> Json:
    """Adds the recipe's settings, each given with its path, to those under `millpond`."""
    paths = {key: path for key, (path, _) in options.items()} | {"maxExamples": rows}
    for key in filter(own.__contains__, paths):
        message = f"{at}: millpond.{key} repeats {paths[key]}. Give it only there."
        raise RecipeError(message).at(f"recipe.millpond.{key}")
    return own | {key: value for key, (_, value) in options.items()}
