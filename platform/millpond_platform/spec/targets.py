"""Which weights are adapted or quantised, and at what rank. The step uses it: no pydantic."""

from collections.abc import Iterable
from typing import NamedTuple

ALL_LINEAR = "all-linear"
EXPERTS = "experts"  # as a target, all of the stacked weights of a mixture of experts

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
# After a matrix's name: its trained rows, as PEFT calls them, and in a run's parent, their ids.
TOKEN_ROWS, TOKEN_IDS = ".token_adapter.trainable_tokens_delta", ".token_ids"
PEFT_PREFIX = "base_model.model."
INNER_LAYER = ".base_layer"  # PEFT wraps the experts once for each weight, the first one innermost
# A reward model's heads, with their outputs. The first has the name that PEFT gives it in a file.
SCORE_HEAD, BUCKET_HEAD = f"{PEFT_PREFIX}score.weight", "bucket_head.weight"
VALUE_HEAD = "value_head.weight"  # PPO's
HEADS = {SCORE_HEAD: 1, BUCKET_HEAD: 3, VALUE_HEAD: 1}


class Quantised(NamedTuple):
    """Which of the text decoder's weights are held in 4 bits."""

    linears: bool = False
    experts: bool = False


WHOLE, NF4 = Quantised(), Quantised(linears=True, experts=True)


class Ranks(NamedTuple):
    linear: int
    expert: int

    def of(self, name: str) -> int:
        return self.expert if is_of_experts(name) else self.linear


def layer_of(name: str) -> str:
    """Returns the name of the model's layer that a weight adapts."""
    return (
        name.removeprefix(PEFT_PREFIX).removesuffix(DOWN).removesuffix(UP).removesuffix(INNER_LAYER)
    )


def is_lora(name: str) -> bool:
    return name.endswith((DOWN, UP))


def is_target(layer: str, targets: Iterable[str]) -> bool:
    """Returns whether a layer's name ends with one of the targets, which is how PEFT matches."""
    return any(f".{layer}".endswith(f".{target}") for target in targets)


def is_of_experts(name: str) -> bool:
    return layer_of(name).endswith(f".{EXPERTS}")
