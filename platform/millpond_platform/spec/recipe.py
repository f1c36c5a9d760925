"""The recipe, in which each setting of a run is declared once.

For LoRA SFT it is `openpond.sftRecipe.v1`. Any other run has the same layout, under a version of
Millpond's own. A field with a `Flag` is also a flag of the command line, a setting of the short
request and a field of the console's form: see `settings.py`.
"""

from functools import partial
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    field_serializer,
    model_validator,
)
from pydantic.alias_generators import to_snake

from millpond_platform.common.documents import (
    Contract,
    Integer,
    Number,
    broken_rule,
    trimmed,
)
from millpond_platform.spec.flags import Flag, omitted_at
from millpond_platform.spec.graders import Grader, PatternGrader
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.run_options import RunOptions
from millpond_platform.spec.targets import ALL_LINEAR

Name = Annotated[str, trimmed(240)]
Revision = Annotated[str, trimmed(256)]
Parameterization = Literal["lora", "full"]
_Tokens = Annotated[Integer, Field(ge=1, le=32_768)]

SFT_RECIPE: Final = "openpond.sftRecipe.v1"
OWN_RECIPE: Final = "millpond.recipe.v1"
MAX_EXAMPLES = 2_000_000  # as a recipe's maxExamples, it means every row
MAX_STEPS = 1_000_000
MAX_THREADS = 256
MAX_RANK = 256
_MAX_PROTOCOL_EXAMPLES = 100_000
_WITH_GRADERS = {"graders", "samples"}


_data = partial(Flag, group="data")
_training = partial(Flag, group="training")
_optimizer = partial(Flag, group="optimizer")
_lora = partial(Flag, group="lora", needs_lora=True)


class BaseModelPin(Contract):
    id: Annotated[
        Name,
        _data("Model", "The base model: a Hugging Face name, or a folder.", name="model"),
    ]
    revision: Revision
    tokenizer_revision: Revision
    chat_template_hash: Annotated[str, trimmed(256, least=8)]


class Dataset(Contract):
    train_split: Literal["train"]
    validation_split: Literal["validation", "frozen_eval"]
    completion_only: StrictBool
    max_sequence_length: Annotated[
        _Tokens,
        _data("Max length", "The most tokens in one example.", name="max_length", default=8_192),
    ]
    max_examples: Annotated[
        Integer,
        Field(ge=1, le=MAX_EXAMPLES),
        _data("Max rows", "The most rows to use, chosen by their hash.", default_text="all"),
    ] = MAX_EXAMPLES
    selection_strategy: Literal["stable_hash_top_n"] = "stable_hash_top_n"
    selection_seed: Integer = 17
    # Further limits on preference data, as the protocol's DPO recipe has them.
    max_prompt_tokens: _Tokens | None = omitted_at(None)
    max_completion_tokens: _Tokens | None = omitted_at(None)
    # A budget of the protocol's PPO recipe, for the prompts of all replies together.
    max_input_tokens: Annotated[Integer, Field(ge=1)] | None = omitted_at(None)


class Lora(Contract):
    rank: Annotated[
        Integer,
        Field(ge=1, le=MAX_RANK),
        _lora("LoRA rank", "The rank, which sets the adapter's size.", default=16, form="main"),
    ]
    alpha: Annotated[
        Number,
        Field(gt=0, le=1_024),
        _lora("LoRA alpha", "Scales the adapter by alpha / rank.", default_text="twice the rank"),
    ]
    dropout: Annotated[
        Number,
        Field(ge=0, le=1),
        _lora("LoRA dropout", "The dropout on the adapter's input.", default=0),
    ]
    target_modules: Annotated[
        tuple[Name, ...],
        Field(min_length=1, max_length=100),
        _lora(
            "Target modules",
            "The layers to adapt.",
            default=(ALL_LINEAR,),
            default_text="every linear layer but the head",
            metavar="A,B",
        ),
    ]


class Optimizer(Contract):
    learning_rate: Annotated[
        Number,
        Field(gt=0),
        _optimizer(
            "Learning rate",
            "The peak learning rate.",
            name="lr",
            default_text="2e-4 for SFT and SDFT, 1e-5 for DPO and KTO, 2e-5 for GRPO, PPO and "
            "OPSD, else 1e-4, and a tenth of that with full tuning",
            form="main",
        ),
    ]
    epochs: Annotated[
        Number,
        Field(gt=0, le=100),
        _training(
            "Epochs",
            "Passes over the data; may be a fraction.",
            default_text="3 for SFT, 1 for the other methods",
            form="main",
        ),
    ]
    max_steps: Annotated[
        Integer,
        Field(ge=1, le=MAX_STEPS),
        _training(
            "Max steps",
            "The most optimizer steps to take.",
            default=MAX_STEPS,
            default_text="no limit",
        ),
    ]
    batch_size: Annotated[
        Integer,
        Field(ge=1, le=10_000),
        _training(
            "Batch size", "Rows, pairs or prompts per step, over all GPUs.", default=8, form="main"
        ),
    ]
    gradient_accumulation_steps: Annotated[
        Integer,
        Field(ge=1, le=10_000),
        _training(
            "Gradient accumulation", "Multiplies the rows per step.", name="grad_accum", default=1
        ),
    ]
    seed: Annotated[
        Integer, _training("Seed", "Seeds the row order, initial weights and dropout.", default=17)
    ]

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps


class ResourceLimits(Contract):
    cpu_threads: Annotated[Integer, Field(ge=1, le=MAX_THREADS)]
    memory_bytes: Annotated[Integer, Field(ge=1)]
    wall_time_ms: Annotated[Integer, Field(ge=1)]
    max_gpu_seconds: Annotated[Integer, Field(ge=1)] | None = omitted_at(None)  # over all GPUs

    def on(self, gpus: int) -> Self:
        """Returns the limits with the time that this many GPUs may be held."""
        allowed = self.max_gpu_seconds * 1000 // gpus if self.max_gpu_seconds else self.wall_time_ms
        return self.model_copy(update={"wall_time_ms": min(allowed, self.wall_time_ms)})


class Recipe(Contract):
    schema_version: Literal["openpond.sftRecipe.v1", "millpond.recipe.v1"]
    method: Annotated[
        MethodName,
        _data(
            "Method",
            "How the model learns: from replies (sft, sdft), preferences (dpo, kto, reward_model), "
            "a grader (grpo, ppo, sdpo), another model (opd), or solutions (opsd).",
            default="sft",
            metavar="METHOD",
            form="main",
        ),
    ]
    parameterization: Annotated[
        Parameterization,
        Flag(
            "Full tuning",
            "Train all of the model's weights, and no adapter.",
            group="method",
            name="full",
            default=False,
            switch=("lora", "full"),
            form="main",
        ),
    ]
    base_model: BaseModelPin
    dataset: Dataset
    lora: Lora  # unused in full tuning
    optimizer: Optimizer
    resource_limits: ResourceLimits
    millpond: RunOptions = Field(default_factory=RunOptions)

    @property
    def is_full(self) -> bool:
        return self.parameterization == "full"

    @property
    def graders(self) -> tuple[Grader, ...]:
        """Returns what gives a reply its reward. Where rewards train, the answer pattern counts."""
        pattern = METHODS[self.method].is_graded and self.millpond.answer_regex
        matching = [PatternGrader(name="answer", pattern=pattern)] if pattern else []
        return (*self.millpond.graders, *matching)

    @field_serializer("millpond", mode="wrap")
    def _keep_choices(self, own: RunOptions, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return dump(own) | self._chosen_by_method()  # a return type would hide it from OpenAPI

    def _chosen_by_method(self) -> dict[str, Any]:
        """Returns the settings that must be written out, or the method's defaults would return."""
        info = METHODS[self.method]
        keys = (*info.defaults, *["samples"] * info.samples)
        return {key: getattr(self.millpond, to_snake(key)) for key in keys}

    def for_submission(self) -> dict[str, Any]:
        """Returns the JSON of a `ProtocolRecipe` that means the same."""
        document = self.model_dump(mode="json")
        document["millpond"] = self.millpond.model_dump(mode="json", exclude_defaults=True)
        document["millpond"] |= self._chosen_by_method()
        if self.graders:  # with their kinds, and with a 0 that is then no longer the default
            document["millpond"] |= self.millpond.model_dump(mode="json", include=_WITH_GRADERS)
        if self.dataset.max_examples > _MAX_PROTOCOL_EXAMPLES:
            document["millpond"]["maxExamples"] = document["dataset"].pop("maxExamples")
        return document


class ProtocolDataset(Dataset):
    max_examples: Annotated[Integer, Field(ge=1, le=_MAX_PROTOCOL_EXAMPLES)] = 1_000


class ProtocolRunOptions(RunOptions):
    """Adds a row limit, since the protocol's own can be neither "every row" nor over 100,000."""

    max_examples: Annotated[Integer, Field(ge=1, le=MAX_EXAMPLES)] | None = None


class ProtocolRecipe(Recipe):
    """A recipe from OpenPond's routes, with that protocol's default and bound on the rows."""

    dataset: ProtocolDataset
    millpond: ProtocolRunOptions = Field(default_factory=ProtocolRunOptions)

    @model_validator(mode="after")
    def _has_one_row_limit(self) -> Self:
        if self.millpond.max_examples and "max_examples" in self.dataset.model_fields_set:
            rule = "takes the place of dataset.maxExamples. Give only one of them"
            raise broken_rule("millpond.maxExamples", rule, "invalid_recipe")
        return self

    def to_run(self) -> Recipe:
        document = self.model_dump()
        if rows := document["millpond"].pop("maxExamples"):
            document["dataset"]["maxExamples"] = rows
        return Recipe.model_validate(document)
