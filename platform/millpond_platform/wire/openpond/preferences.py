"""Preference data as it is staged: a bundle's signals, and a reward model's groups."""

import json
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictStr, model_validator

from millpond_platform.common.documents import Contract, Hash, Id, Ref, Wire, between, broken_rule
from millpond_platform.spec.recipe import Name

_MOST_EXTRA_BYTES = 4_096
_Reply = Annotated[StrictStr, between(1, 200_000)]
_Commit = Annotated[StrictStr, Field(pattern="^[a-f0-9]{40}$")]


class PreferenceSignal(Contract):
    id: Id | None = None
    task_id: Id | None = None
    approved: StrictBool = True
    prompt: Annotated[StrictStr, between(1, 100_000)]
    chosen: _Reply
    rejected: _Reply

    @model_validator(mode="after")
    def _has_two_replies(self) -> Self:
        if self.approved and self.chosen.strip() == self.rejected.strip():
            rule = "is the same as chosen. Change it, or remove the signal"
            raise broken_rule("rejected", rule, "invalid_bundle")
        return self


class ReplySignal(Contract):
    """A demonstration, a correction or feedback, as far as a distillation reads it."""

    task_id: Id | None = None
    approved: StrictBool = True
    response: Annotated[StrictStr, between(0, 200_000)] | None = None
    corrected: Annotated[StrictStr, between(0, 200_000)] | None = None


class _Repeated(Wire):
    """A part that the `scorer` output repeats whole."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if len(json.dumps(self.model_extra)) > _MOST_EXTRA_BYTES:  # each job stores copies of it
            raise ValueError(f"has over {_MOST_EXTRA_BYTES:,} bytes of further fields. Remove some")
        return self


class StagedModel(_Repeated):
    source: Literal["huggingface"]
    repo_id: Name
    revision: _Commit
    config_hash: Hash
    tokenizer_hash: Hash


class StagedProcessor(_Repeated):
    repository: Name
    revision: _Commit
    config_hash: Hash


class Candidate(Contract):
    id: Id
    text: StrictStr
    bucket: Literal["love", "like", "reject"]


class Group(Contract):
    id: Id
    partition: Literal["reward_train", "reward_validation"]
    candidates: Annotated[list[Candidate], between(2, 4)]


class RewardPayload(Contract):
    """Its `recipe` is only a summary of the job's, and is not read."""

    schema_version: Literal["openpond.managedRlRewardModelTraining.v1"]
    preference_dataset_release: Ref
    base_model: StagedModel
    processor: StagedProcessor
    groups: Annotated[list[Group], between(1, 200_000)]
