"""The keyword arguments that the client's methods take."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypedDict

from millpond.graders import Graders, RewardModels, Rewards
from millpond.job_client import JobRef
from millpond.sources.arguments import Source
from millpond_platform.spec.job import Objective
from millpond_platform.spec.methods import DpoLoss, GrpoLoss, MethodName
from millpond_platform.spec.run_options import AdapterMode
from millpond_platform.wire.openai.files import File


class _Table(Protocol):
    """A DataFrame, a Dataset or an Arrow table."""

    @property
    def shape(self) -> tuple[int, ...]: ...


_OneSource = str | PathLike[str] | File | Source | _Table | Iterable[Mapping[str, Any]]
Data = _OneSource | Sequence[_OneSource]


class Options(TypedDict, total=False):
    """The flags of `millpond submit` as keywords."""

    model: str | PathLike[str]
    held_out: Data
    kept_out: Data  # files whose rows are neither trained on nor scored
    recipe: Mapping[str, Any] | str | PathLike[str]
    name: str
    max_seconds: int
    retention_days: int
    export_approved: bool
    gpu: str
    reuse: JobRef
    objective: Objective
    idempotency_key: str
    prompt_column: str | Sequence[str]
    completion_column: str
    encoding: str
    chat_template: str | PathLike[str]  # its text, its file, or a model that has it
    template_kwargs: Mapping[str, Any]
    skip_bad_rows: bool
    max_length: int
    max_examples: int
    method: MethodName
    full: bool
    beta: float
    dpo_loss: DpoLoss
    label_smoothing: float
    sft_weight: float
    desirable_weight: float
    undesirable_weight: float
    center_rewards: float
    tie_weight: float
    group_size: int
    max_new_tokens: int
    reply_tokens: int
    temperature: float
    top_p: float
    kl: float
    grpo_loss: GrpoLoss
    iterations: int
    clip_range: float
    gamma: float
    gae_lambda: float
    value_clip: float
    value_weight: float
    value_lr: float
    minibatch_size: int
    teacher: JobRef  # or a model's name
    divergence: float
    top_k: int
    divergence_cap: float
    teacher_rate: float
    success_reward: float
    epochs: float
    max_steps: int
    batch_size: int
    grad_accum: int
    lr: float
    lr_schedule: Literal["linear", "cosine", "constant"]
    warmup_ratio: float
    weight_decay: float
    max_grad_norm: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    target_modules: str | Sequence[str]
    add_tokens: str | Sequence[str]
    train_embeddings: bool
    train_head: bool
    seed: int
    workers: Literal[1, 2]
    zero: Literal[1, 2, 3]
    offload: bool
    precision: Literal["auto", "bf16", "fp32"]
    quantize: Literal["nf4", "none"]
    checkpoint_every: int
    eval_every: int
    publish: Literal["last", "best"]
    early_stopping: int
    early_stopping_delta: float
    samples: int
    answer_regex: str
    reward: Rewards  # FILE.py:FUNCTION, or the function itself
    grader: Graders  # a file, or what it would hold
    reward_model: RewardModels  # the job that trained it
    reference: bool
    deterministic: bool
    resume_from: JobRef | PathLike[str]
    adapter_mode: AdapterMode
