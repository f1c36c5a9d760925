"""The training methods by name, with the settings of their losses and their own defaults."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from millpond_platform.common.documents import Contract, Integer, Number
from millpond_platform.spec.flags import Flag, omitted_at

MethodName = Literal[
    "sft", "dpo", "kto", "reward_model", "grpo", "ppo", "opd", "opsd", "sdft", "sdpo"
]
DpoLoss = Literal["sigmoid", "sigmoid_norm", "ipo", "hinge"]
GrpoLoss = Literal["grpo", "dapo", "dr_grpo", "cispo", "gspo"]

_Weight = Annotated[Number, Field(ge=0, le=1_000)]
_dpo = partial(Flag, group="method", methods=("dpo",))
_kto = partial(Flag, group="method", methods=("kto",))
_reward = partial(Flag, group="method", methods=("reward_model",))
DISTILLING = ("opd", "opsd", "sdft", "sdpo")
SAMPLING = ("grpo", "ppo", *DISTILLING)
_grpo = partial(Flag, group="method", methods=("grpo",))
_ppo = partial(Flag, group="method", methods=("ppo",))
_policy = partial(Flag, group="method", methods=("grpo", "ppo"))
_sampling = partial(Flag, group="method", methods=SAMPLING)
_distilling = partial(Flag, group="method", methods=DISTILLING)
_Share = Annotated[Number, Field(ge=0, le=1)]
_Clip = Annotated[Number, Field(gt=0, le=1)]
# How far a token's ratio may fall and rise, where that is not 0.2 each way.
_CLIPS: dict[GrpoLoss, tuple[float, float]] = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}


class MethodInfo(NamedTuple):
    title: str
    row: str  # what one row of its data is called
    lora_learning_rate: float
    full_learning_rate: float
    epochs: int
    has_reference: bool = False  # its loss compares the policy with the model at step 0
    samples: bool = False  # it learns from replies that the policy generates
    is_graded: bool = False  # by their rewards, so it needs a grader
    teaches_itself: bool = False  # from a prompt that only its teacher is shown
    defaults: Mapping[str, float] = {}  # its paper's, by their keys under `millpond`

    @property
    def held_out_loss(self) -> str | None:
        """Says what that loss is, where the name of the method does not tell."""
        if not self.samples or self.is_graded:
            return None
        if self.teaches_itself:
            return "the cross-entropy of the expected replies"
        return "the divergence from the teacher, on sampled replies"

    def learning_rate(self, *, is_full: bool) -> float:
        return self.full_learning_rate if is_full else self.lora_learning_rate


def _samples(title: str, lora_rate: float, full_rate: float, **more: Any) -> MethodInfo:
    return MethodInfo(title, "prompt", lora_rate, full_rate, epochs=1, samples=True, **more)


METHODS: dict[MethodName, MethodInfo] = {
    "sft": MethodInfo("SFT", "row", 2e-4, 2e-5, epochs=3),
    "dpo": MethodInfo("DPO", "pair", 1e-5, 1e-6, epochs=1, has_reference=True),
    "kto": MethodInfo("KTO", "row", 1e-5, 1e-6, epochs=1, has_reference=True),
    "reward_model": MethodInfo("Reward model", "row", 1e-4, 1e-5, epochs=1),
    "grpo": MethodInfo("GRPO", "prompt", 2e-5, 2e-6, epochs=1, samples=True, is_graded=True),
    "ppo": _samples(
        "PPO", 2e-5, 2e-6, is_graded=True, defaults={"groupSize": 1, "iterations": 2, "kl": 0.05}
    ),
    "opd": _samples("OPD", 1e-4, 1e-5, defaults={"groupSize": 1}),
    "opsd": _samples(
        "OPSD",
        2e-5,
        2e-6,
        teaches_itself=True,
        defaults={
            "groupSize": 1,
            "maxNewTokens": 1_024,
            "temperature": 1.1,
            "divergence": 0,
            "divergenceCap": 0.05,
        },
    ),
    "sdft": _samples(
        "SDFT",
        2e-4,
        2e-5,
        teaches_itself=True,
        defaults={"groupSize": 1, "divergence": 0, "teacherRate": 0.01},
    ),
    "sdpo": _samples(
        "SDPO",
        1e-4,
        1e-5,
        is_graded=True,
        teaches_itself=True,
        defaults={"divergence": 0.5, "topK": 100, "teacherRate": 0.05},
    ),
}


def training_title(method: MethodName, *, is_full: bool) -> str:
    """Returns a short name for a list of runs, such as `DPO` or `SFT, full`."""
    return METHODS[method].title + ", full" * is_full


class MethodOptions(Contract):
    """The settings of the methods' losses. Each applies only to the methods that it names."""

    beta: Annotated[
        Number,
        Field(gt=0, le=10),
        Flag(
            "Beta",
            "DPO and KTO: a higher value keeps the model closer to where it started.",
            group="method",
            methods=("dpo", "kto"),
            form="main",
        ),
    ] = omitted_at(0.1)
    dpo_loss: Annotated[DpoLoss, _dpo("DPO loss", "DPO: the loss of a pair.")] = omitted_at(
        "sigmoid"
    )
    label_smoothing: Annotated[
        Number,
        Field(ge=0, le=0.5),
        _dpo("Label smoothing", "DPO: the share of pairs that may be the wrong way round."),
    ] = omitted_at(0.0)
    sft_weight: Annotated[
        _Weight, _dpo("SFT weight", "DPO: adds this much of the chosen replies' cross-entropy.")
    ] = omitted_at(0.0)
    desirable_weight: Annotated[
        _Weight, Field(gt=0), _kto("Desirable weight", "KTO: the weight of a row labelled true.")
    ] = omitted_at(1.0)
    undesirable_weight: Annotated[
        _Weight, Field(gt=0), _kto("Undesirable weight", "KTO: the weight of a row labelled false.")
    ] = omitted_at(1.0)
    center_rewards: Annotated[
        _Weight,
        _reward("Center rewards", "Reward model: pulls a pair's scores towards a sum of 0."),
    ] = omitted_at(0.0)
    tie_weight: Annotated[
        _Weight, _reward("Tie weight", "Reward model: the weight of a tie, where a pair's is 1.")
    ] = omitted_at(0.1)
    # The other terms of the protocol's reward model.
    ranking_weight: Annotated[_Weight, Field(gt=0)] = omitted_at(1.0)
    bucket_weight: _Weight = omitted_at(0.0)

    group_size: Annotated[
        Integer,
        Field(ge=1, le=128),
        _sampling(
            "Group size",
            "The replies to sample for each prompt.",
            default_text="8 for GRPO and SDPO, else 1",
            form="main",
        ),
    ] = omitted_at(8)
    max_new_tokens: Annotated[
        Integer,
        Field(ge=1, le=32_768),
        _sampling(
            "Max new tokens",
            "The most tokens in a sampled reply.",
            default_text="512, or 1,024 for OPSD",
            form="main",
        ),
    ] = omitted_at(512)
    temperature: Annotated[
        Number,
        Field(ge=0.01, le=2),
        _sampling(
            "Temperature",
            "The sampling temperature. At 0, no reply would differ.",
            default_text="1, or 1.1 for OPSD",
        ),
    ] = omitted_at(1.0)
    top_p: Annotated[
        Number,
        Field(gt=0, le=1),
        _sampling("Top p", "Samples from the likeliest tokens, up to this much probability."),
    ] = omitted_at(1.0)
    kl: Annotated[
        _Weight,
        _policy(
            "KL weight",
            "GRPO and PPO: a penalty for moving away from the model at step 0.",
            default_text="0, or 0.05 for PPO",
        ),
    ] = omitted_at(0.0)
    grpo_loss: Annotated[
        GrpoLoss, _grpo("GRPO loss", "GRPO: how the tokens' losses are clipped and averaged.")
    ] = omitted_at("dapo")
    iterations: Annotated[
        Integer,
        Field(ge=1, le=100),
        _policy(
            "Iterations",
            "GRPO and PPO: how often each step's replies are trained.",
            default_text="1, or 2 for PPO",
        ),
    ] = omitted_at(1)
    clip_range: Annotated[
        _Clip | None,
        _policy(
            "Clip range",
            "GRPO and PPO: how far further iterations may change a token's probability.",
            default_text="the loss's own",
        ),
    ] = omitted_at(None)
    advantage_epsilon: Annotated[Number, Field(gt=0, le=0.01)] = omitted_at(1e-8)

    gamma: Annotated[
        _Share, _ppo("Discount", "PPO: how much a later reward counts, for each token.")
    ] = omitted_at(1.0)
    gae_lambda: Annotated[
        _Share, _ppo("GAE lambda", "PPO: lower trusts the value head more. Use 1 for long replies.")
    ] = omitted_at(0.95)
    value_clip: Annotated[
        Number, Field(gt=0, le=10), _ppo("Value clip", "PPO: how far a step may move a value.")
    ] = omitted_at(0.2)
    value_weight: Annotated[
        Number,
        Field(ge=0, le=10),
        _ppo("Value weight", "PPO: the weight of the value head's loss."),
    ] = omitted_at(0.5)
    value_lr: Annotated[
        Number,
        Field(gt=0, le=1),
        _ppo(
            "Value learning rate", "PPO: the value head's peak learning rate.", default_text="1e-4"
        ),
    ] = omitted_at(1e-4)
    minibatch_size: Annotated[
        Annotated[Integer, Field(ge=1, le=100_000)] | None,
        _ppo("Minibatch size", "PPO: the replies in one update.", default_text="all of the step's"),
    ] = omitted_at(None)

    divergence: Annotated[
        _Share,
        _distilling(
            "Divergence",
            "Distillation: 0 is the forward KL, 1 the reverse, and between them a mixture.",
            default_text="1 for OPD, 0.5 for SDPO, else 0",
        ),
    ] = omitted_at(1.0)
    top_k: Annotated[
        Integer,
        Field(ge=0, le=10_000),
        _distilling(
            "Top k",
            "Distillation: compares only the likeliest tokens, and all others as one.",
            default_text="0, which is every token, or 100 for SDPO",
        ),
    ] = omitted_at(0)
    divergence_cap: Annotated[
        _Weight,
        _distilling(
            "Divergence cap",
            "Distillation: the most that one token of the vocabulary adds.",
            default_text="0, which is no cap, or 0.05 for OPSD",
        ),
    ] = omitted_at(0.0)
    teacher_rate: Annotated[
        _Share,
        Flag(
            "Teacher rate",
            "Self-distillation: how far the teacher moves to the student in each step.",
            group="method",
            methods=("opsd", "sdft", "sdpo"),
            default_text="0 for OPSD, 0.01 for SDFT, 0.05 for SDPO",
        ),
    ] = omitted_at(0.0)
    success_reward: Annotated[
        Number,
        Flag(
            "Success reward",
            "SDPO: the least reward of a reply that the teacher may be shown.",
            group="method",
            methods=("sdpo",),
        ),
    ] = omitted_at(0.5)

    @property
    def divergence_name(self) -> str:
        return {0.0: "forward KL", 1.0: "reverse KL"}.get(self.divergence, "Jensen-Shannon")

    def ratio_bounds(self, method: MethodName) -> tuple[float, float]:
        down, up = _CLIPS.get(self.grpo_loss, (0.2, 0.2)) if method == "grpo" else (0.2, 0.2)
        return 1 - (self.clip_range or down), 1 + (self.clip_range or up)
