"""The plan: everything that defines a run's result, and nothing that only affects its speed."""

import math
from datetime import date
from typing import Annotated, Any, Literal

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.sources import SourceCounts
from millpond_platform.packing.divergence import Divergence
from millpond_platform.spec.base_models import is_on_hub, job_of
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.graders import Grader, GraderSummary
from millpond_platform.spec.methods import DISTILLING, METHODS, MethodName, MethodOptions
from millpond_platform.spec.recipe import BaseModelPin, Dataset, Lora, Optimizer, Parameterization
from millpond_platform.spec.run_options import AdapterMode, OptimizerOptions
from millpond_platform.spec.schedule import Schedule
from millpond_platform.spec.targets import BUCKET_HEAD, SCORE_HEAD, Quantised, Ranks
from millpond_platform.spec.teacher import Teacher
from millpond_platform.spec.vocabulary import AddedToken, Vocabulary


class TokenCounts(Document):
    sha256: str
    rows: int
    examples: int
    tokens: int
    trained_tokens: int
    longest_example: int
    longest_lesson: int = omitted_at(0)  # of a self-teacher's prompts, with the room for advice
    sha256_without_tasks: Annotated[str | None, UNLESS_USED] = None  # where only graders use them

    @property
    def rows_sha256(self) -> str:
        """Identifies what a loss is measured on, which a run's graders do not change."""
        return self.sha256_without_tasks or self.sha256


class Parent(Document):
    """The adapter that a stage starts from."""

    sha256: str
    mode: AdapterMode
    rank: int
    target_modules: tuple[str, ...]
    expert_rank: Annotated[int, UNLESS_USED] = 0


class Experts(Document):
    """A mixture's experts, which are quantised with the rest, and adapted if they are a target.

    A stored plan without this leaves its model's experts as they are.
    """

    count: int  # in a block
    rank: int  # that the stage trains, for each expert


class Plan(Document):
    # Plain LoRA SFT is v1. Anything else is v2, which a release that would train it as SFT refuses.
    format: Literal["millpond.plan.v1", "millpond.plan.v2"] = "millpond.plan.v1"
    method: MethodName = omitted_at("sft")
    method_options: MethodOptions = omitted_at(MethodOptions())
    parameterization: Parameterization = omitted_at("lora")
    base_model: BaseModelPin
    template_kwargs: dict[str, Any]
    template_date: date | None  # the day that a template which prints the date was given
    stop_token_ids: tuple[int, ...]
    dataset: Dataset
    train: TokenCounts
    held_out: TokenCounts
    lora: Lora | None  # None in full tuning
    optimizer: Optimizer
    optimizer_options: OptimizerOptions = omitted_at(OptimizerOptions())
    rslora: bool = omitted_at(False)
    quantize: Annotated[Literal["nf4"] | None, UNLESS_USED] = None
    parent: Annotated[Parent | None, UNLESS_USED] = None
    experts: Annotated[Experts | None, UNLESS_USED] = None
    vocabulary: Annotated[Vocabulary | None, UNLESS_USED] = None
    teacher: Annotated[Teacher | None, UNLESS_USED] = None
    graders: tuple[Grader, ...] = omitted_at(())  # where their rewards train
    graded_by: tuple[GraderSummary, ...] = omitted_at(())  # in their place, once it is published
    scores_texts: bool = omitted_at(False)  # a reward model that learns without a chat template
    # A record only, which the hash leaves out: the tokens' own hashes cover the mix.
    sources: tuple[SourceCounts, ...] = omitted_at(())

    @property
    def is_full(self) -> bool:
        return self.parameterization == "full"

    @property
    def published_folder(self) -> str:
        return "model" if self.is_full else "adapter"

    @property
    def has_reference(self) -> bool:
        return METHODS[self.method].has_reference

    @property
    def samples(self) -> bool:
        return METHODS[self.method].samples

    @property
    def is_graded(self) -> bool:
        """Whether it learns from rewards, and so has a held-out reward in place of a loss."""
        return METHODS[self.method].is_graded

    @property
    def teaches_itself(self) -> bool:
        return METHODS[self.method].teaches_itself

    @property
    def distills(self) -> bool:
        return self.method in DISTILLING

    @property
    def replies_per_step(self) -> int:
        prompts = min(self.optimizer.rows_per_step, self.schedule.rows_seen)
        return prompts * self.method_options.group_size

    @property
    def divergence(self) -> Divergence:
        options, is_sdpo = self.method_options, self.method == "sdpo"
        cap, temperature = options.divergence_cap, options.temperature
        return Divergence(options.divergence, options.top_k, is_sdpo, cap, temperature)

    @property
    def loss_temperature(self) -> float:
        """Returns that of the log-probabilities. A distillation uses them only to measure."""
        return 1.0 if self.distills else self.method_options.temperature

    @property
    def value_gain(self) -> float:
        """Returns how much faster than the policy PPO's value head learns, or 0 without one."""
        return (self.method == "ppo") * self.method_options.value_lr / self.optimizer.learning_rate

    @property
    def reply_room(self) -> int:
        """Returns the most tokens that sampling adds to a row."""
        return self.method_options.max_new_tokens if self.samples else 0

    @property
    def longest_example(self) -> int:
        """Returns the most tokens in an example that is trained, with any reply to its prompt."""
        return self.train.longest_example + self.reply_room

    @property
    def heads(self) -> tuple[str, ...]:
        """Returns the names of a reward model's heads. Any other model has none."""
        if self.method != "reward_model":
            return ()
        return (SCORE_HEAD, BUCKET_HEAD) if self.method_options.bucket_weight else (SCORE_HEAD,)

    @property
    def added_tokens(self) -> tuple[AddedToken, ...]:
        return self.vocabulary.tokens if self.vocabulary else ()

    @property
    def peft_settings(self) -> dict[str, Any]:
        """Returns what adapter_config.json says of the weights that the adapter replaces."""
        score = ("score",) if self.heads else ()
        return self.vocabulary.peft_settings(score) if self.vocabulary else {}

    @property
    def own_lora(self) -> Lora:
        """Returns the adapter that this run trains. Full tuning has none to ask for."""
        assert self.lora is not None
        return self.lora

    @property
    def target_modules(self) -> tuple[str, ...]:
        """Returns the layers that any adapter is on, with a frozen parent's."""
        return self.published.target_modules if self.lora else ()

    @property
    def scaling(self) -> float:
        """Returns the factor on the output of the ranks that this run trains."""
        lora = self.own_lora
        return lora.alpha / (math.sqrt(lora.rank) if self.rslora else lora.rank)

    @property
    def own_ranks(self) -> Ranks:
        return Ranks(self.lora.rank if self.lora else 0, self.experts.rank if self.experts else 0)

    @property
    def frozen_ranks(self) -> Ranks:
        if self.is_full or not self.parent or self.parent.mode == "shared":
            return Ranks(0, 0)
        return Ranks(self.parent.rank, self.parent.expert_rank)

    @property
    def expert_rank(self) -> int:
        """Returns each expert's rank in the published adapter, with a frozen parent's."""
        return self.own_ranks.expert + self.frozen_ranks.expert

    @property
    def quantised(self) -> Quantised:
        return Quantised(linears=bool(self.quantize), experts=bool(self.quantize and self.experts))

    @property
    def published(self) -> Lora:
        """Returns the whole adapter. Joined to a frozen parent, its weights hold both scalings."""
        lora, parent = self.own_lora, self.parent
        if not parent or parent.mode == "shared":
            return lora
        rank, targets = parent.rank + lora.rank, {*parent.target_modules, *lora.target_modules}
        return lora.model_copy(
            update={"rank": rank, "alpha": float(rank), "target_modules": tuple(sorted(targets))}
        )

    @property
    def publishes_rslora(self) -> bool:
        """Whether the published adapter is scaled by `alpha / sqrt(rank)`."""
        return self.rslora and not self.frozen_ranks.linear

    @property
    def is_on_hub(self) -> bool:
        return is_on_hub(self.base_model)

    @property
    def base_job(self) -> str | None:
        """Returns the fully tuned job whose model is the base, if the base is such a model."""
        return job_of(self.base_model)

    def with_base_named(self, name: str) -> "Plan":
        """Returns the plan for the same pinned files under another name, or in another folder."""
        pin = self.base_model.model_copy(update={"id": name})
        return self.model_copy(update={"base_model": pin})

    def for_publication(self) -> "Plan":
        summaries = self.graded_by or tuple(map(GraderSummary.of, self.graders))
        teacher = self.teacher and self.teacher.for_publication()
        return self.model_copy(update={"graders": (), "graded_by": summaries, "teacher": teacher})

    @property
    def sha256(self) -> str:
        return canonical_hash(self.model_dump(mode="json", exclude={"sources"}))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.train.rows, self.optimizer, self.optimizer_options)
