"""Millpond's own settings, which a recipe holds under its `millpond` key."""

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictStr, field_validator, model_validator

from millpond_platform.common.documents import (
    UNLESS_USED,
    Contract,
    Integer,
    Number,
    Ref,
    Wire,
)
from millpond_platform.common.sources import Side, UploadedSource
from millpond_platform.spec.evaluation_request import EvaluationRequest
from millpond_platform.spec.flags import Flag, omitted_at
from millpond_platform.spec.graders import MAX_GRADERS, Grader
from millpond_platform.spec.methods import SAMPLING, MethodOptions
from millpond_platform.spec.scorer import ScorerRequest

AdapterMode = Literal["residual_append", "shared", "sequential_merge"]
_Steps = Annotated[Integer, Field(ge=1)]
_Beta = Annotated[Number, Field(ge=0, lt=1)]

QUALIFY_GROUPS, MAX_QUALIFY_GROUPS = 8, 256
_REPLYING = ("sft", "dpo", "kto", *SAMPLING)

_reading = partial(Flag, group="data", shapes_result=False)
_training = partial(Flag, group="training")
_optimizer = partial(Flag, group="optimizer")
_lora = partial(Flag, group="lora", needs_lora=True)
_evaluation = partial(Flag, group="evaluation", shapes_result=False)
_hardware = partial(Flag, group="hardware", shapes_result=False)


class MoreUploads(Wire):
    """Further uploads to read, since a submission's source names only one for each split."""

    train: tuple[Ref, ...] = ()
    held_out: tuple[Ref, ...] = ()
    kept_out: Annotated[tuple[Ref, ...], UNLESS_USED] = ()  # neither trained on nor scored


class OptimizerOptions(Contract):
    """The settings of AdamW and its schedule for which the protocol has no key."""

    lr_schedule: Annotated[
        Literal["linear", "cosine", "constant"],
        _optimizer("Learning rate schedule", "How the learning rate decays after warm-up."),
    ] = omitted_at("linear")
    warmup_ratio: Annotated[
        Number,
        Field(ge=0, le=1),
        _optimizer("Warm-up ratio", "The share of the steps that warm up."),
    ] = omitted_at(0.03)
    weight_decay: Annotated[
        Number, Field(ge=0, le=1), _optimizer("Weight decay", "AdamW's decoupled weight decay.")
    ] = omitted_at(0.0)
    max_grad_norm: Annotated[
        Number,
        Field(ge=0),
        _optimizer("Max gradient norm", "Clips the gradient's norm; 0 turns clipping off."),
    ] = omitted_at(1.0)
    adam_beta1: Annotated[_Beta, _optimizer("Adam beta 1", "The first moment's decay.")] = (
        omitted_at(0.9)
    )
    adam_beta2: Annotated[_Beta, _optimizer("Adam beta 2", "The second moment's decay.")] = (
        omitted_at(0.999)
    )
    adam_epsilon: Annotated[
        Number,
        Field(ge=1e-20, le=1),  # it must not round to 0 in fp32
        _optimizer("Adam epsilon", "The term added to the denominator.", default_text="1e-8"),
    ] = omitted_at(1e-8)


class RunOptions(OptimizerOptions, MethodOptions):
    """Millpond's own settings, under the recipe's `millpond` key. None means "choose for me"."""

    model_config = ConfigDict(extra="forbid")

    teacher: Annotated[
        Annotated[StrictStr, Field(min_length=1, max_length=4_096)] | None,
        Flag(
            "Teacher",
            "OPD: the model to learn from, or a job or a run that tuned it.",
            group="method",
            methods=("opd",),
            metavar="MODEL_OR_JOB",
            form="main",
        ),
    ] = omitted_at(None)
    reply_tokens: Annotated[
        Annotated[Integer, Field(ge=1, le=32_768)] | None,
        Flag(
            "Expected reply length",
            "The mean tokens in a sampled reply, which only the estimate uses.",
            group="method",
            methods=SAMPLING,
            default_text="as in your past jobs, or half the limit",
            shapes_result=False,
        ),
    ] = omitted_at(None)
    rslora: Annotated[
        StrictBool, _lora("rsLoRA", "Scale the adapter by alpha / sqrt(rank) instead.")
    ] = omitted_at(False)
    train_embeddings: Annotated[
        StrictBool, _lora("Train embeddings", "Train all of the input embeddings too.")
    ] = omitted_at(False)
    train_head: Annotated[
        StrictBool, _lora("Train head", "Train all of the output head too.", methods=_REPLYING)
    ] = omitted_at(False)
    add_tokens: Annotated[
        tuple[Annotated[StrictStr, Field(max_length=200)], ...],
        Field(max_length=10_000),
        Flag(
            "Added tokens",
            "Tokens to add to the tokenizer, whose rows are trained.",
            group="data",
            default_text="none",
            metavar="A,B",
        ),
    ] = omitted_at(())
    adapter_mode: Annotated[
        AdapterMode | None,
        _lora(
            "Adapter mode",
            "How training continues from a parent adapter.",
            default_text="residual_append",
            shapes_result=False,
        ),
    ] = None
    workers: Annotated[
        Integer,
        Field(ge=1, le=2),
        _hardware("Workers", "The number of GPUs, or of CPU processes.", metavar="1|2"),
    ] = 1
    zero: Annotated[
        Annotated[Integer, Field(ge=1, le=3)] | None,
        _hardware(
            "ZeRO stage",
            "DeepSpeed's ZeRO stage.",
            default_text="chosen by memory",
            metavar="1|2|3",
        ),
    ] = None
    offload: Annotated[
        StrictBool | None,
        _hardware(
            "Offload",
            "Keep the optimizer in the host's memory.",
            default_text="only if nothing else fits",
        ),
    ] = omitted_at(None)
    precision: Annotated[
        Literal["auto", "bf16", "fp32"], _hardware("Precision", "The precision to train in.")
    ] = "auto"
    quantize: Annotated[
        Literal["nf4", "none"] | None,  # "none" overrides a parent's
        _hardware(
            "Quantisation",
            "nf4 holds the base model in 4 bits (QLoRA). A parent adapter's is inherited.",
            default_text="none",
            shapes_result=True,
            needs_lora=True,
        ),
    ] = None
    token_budget: Annotated[Integer, Field(ge=1, le=1_048_576)] | None = None
    activation_checkpointing: StrictBool | None = None
    reference: Annotated[StrictBool, _hardware("Reference", "Switch every fast path off.")] = False
    deterministic: Annotated[
        StrictBool,
        _hardware("Deterministic", "On a GPU, use only kernels that are bit-exact."),
    ] = False
    checkpoint_every: Annotated[
        _Steps | None,
        _training(
            "Steps between checkpoints",
            "How often to save a checkpoint.",
            default_text="every five minutes",
            metavar="STEPS",
            shapes_result=False,
        ),
    ] = None
    eval_every: Annotated[
        _Steps | None,
        _evaluation(
            "Steps between evaluations",
            "How often to take the validation loss.",
            default_text="every epoch",
            metavar="STEPS",
        ),
    ] = omitted_at(None)
    samples: Annotated[
        Integer,
        Field(ge=0, le=1_000),
        _evaluation(
            "Replies to compare",
            "Held-out replies to score, before and after.",
            form="main",
            methods=_REPLYING,
        ),
    ] = 0
    publish: Annotated[
        Literal["last", "best"] | None,
        _evaluation(
            "Step to publish",
            "The last step, or the best by validation loss.",
            default_text="last, or best with early stopping",
            form="main",
        ),
    ] = omitted_at(None)
    early_stopping: Annotated[
        Annotated[Integer, Field(ge=1, le=1_000)] | None,
        _evaluation(
            "Early stopping",
            "Stop after this many validations in a row without improvement.",
            default_text="never",
            shapes_result=True,
        ),
    ] = omitted_at(None)
    early_stopping_delta: Annotated[
        Number,
        Field(ge=0),
        _evaluation("Least improvement", "Early stopping ignores a smaller improvement than this."),
    ] = omitted_at(0.0)
    answer_regex: Annotated[
        Annotated[StrictStr, Field(min_length=1, max_length=1_000)] | None,
        _evaluation(
            "Answer pattern",
            "A regular expression that picks out the answer to score.",
            metavar="PATTERN",
            methods=_REPLYING,
            shapes_result=True,
        ),
    ] = omitted_at(None)
    template_kwargs: Annotated[
        dict[str, Any],
        _reading("Template variables", "The chat template's variables.", metavar="JSON"),
    ] = Field(default_factory=dict)
    chat_template: Annotated[
        Annotated[StrictStr, Field(min_length=1)] | None,
        _reading(
            "Chat template",
            "A Jinja file, or a model whose chat template to use.",
            default_text="the model's own",
            metavar="FILE_OR_MODEL",
        ),
    ] = None
    prompt_column: Annotated[
        StrictStr | tuple[StrictStr, ...] | None,
        _reading(
            "Prompt column",
            "The column of the user's turn. Several are joined.",
            default_text="found by name",
        ),
    ] = None
    completion_column: Annotated[
        StrictStr | None,
        _reading("Reply column", "The column of the reply.", default_text="found by name"),
    ] = None
    encoding: Annotated[
        StrictStr | None,
        _reading("Encoding", "The encoding of text files, such as cp1252.", default_text="UTF-8"),
    ] = None
    skip_bad_rows: Annotated[
        StrictBool,
        _reading("Leave out bad rows", "Train without the rows that cannot be used."),
    ] = False
    more_uploads: MoreUploads | None = None
    sources: dict[Side, tuple[UploadedSource, ...]] | None = omitted_at(None)  # among the uploads
    scorer: ScorerRequest | None = omitted_at(None)  # only the service sets it
    graders: Annotated[tuple[Grader, ...], Field(max_length=MAX_GRADERS)] = omitted_at(())
    # Makes the run a qualification, which samples and grades this many groups and trains nothing.
    qualify_groups: Annotated[Integer, Field(ge=1, le=MAX_QUALIFY_GROUPS)] | None = omitted_at(None)
    evaluate: EvaluationRequest | None = omitted_at(None)

    @property
    def trains(self) -> bool:
        return not (self.qualify_groups or self.evaluate)

    @property
    def reply_limit(self) -> int | None:
        """Returns the most tokens in an evaluation's replies, if its user has chosen that."""
        return self.evaluate.max_new_tokens if self.evaluate else None

    @property
    def step_to_publish(self) -> Literal["last", "best"]:
        return self.publish or ("best" if self.early_stopping else "last")

    @property
    def needs_validations(self) -> bool:
        """Whether they decide the result, so that none may be skipped to save time."""
        return self.step_to_publish == "best" or bool(self.early_stopping)

    @property
    def optimizer_options(self) -> OptimizerOptions:
        return OptimizerOptions.model_validate(self.model_dump())

    @property
    def method_options(self) -> MethodOptions:
        return MethodOptions.model_validate(self.model_dump())

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        return [one.strip() for one in given.split(",")] if isinstance(given, str) else given

    @field_validator("add_tokens")
    @classmethod
    def _distinct_tokens(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(str.strip, given)):
            raise ValueError("has a token that is empty, or only white space")
        return tuple(dict.fromkeys(given))

    @field_validator("prompt_column", mode="before")
    @classmethod
    def _one_name_is_no_list(cls, given: Any) -> Any:
        """Stores one column as a string, so that it hashes alike however it was given."""
        names = given if isinstance(given, list | tuple) else [given]
        if given is not None and not all(isinstance(name, str) for name in names):
            raise ValueError("should be a column's name in quotes, or a list of such names")
        return names if len(names) > 1 else next(iter(names), None)

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        try:
            self.model_dump_json()
        except ValueError:
            raise ValueError("holds half of a surrogate pair, or is nested too deeply") from None
        return self
