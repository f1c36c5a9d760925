"""What planning needs to know of an architecture: its layers, sizes and activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple, Self

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.packing.cutting import Costs
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.spec.targets import ALL_LINEAR, EXPERTS, Quantised, is_target

# Linear in name only: a router returns more than its product, and Mamba's kernels skip the layer.
_NOT_ADAPTABLE = ("router", "mixer.out_proj", "mamba.out_proj")
_EXPERT_WEIGHT_NAMES = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}


class Conditions(NamedTuple):
    """The settings that a pass's memory depends on, beside the model."""

    device: str
    value_bytes: int
    fast_paths: frozenset[FastPath]
    targets: tuple[str, ...]
    longest_example: int
    is_full: bool = False  # so every weight is trained


class Attention(NamedTuple):
    """One use of attention. The widths are of all heads together."""

    heads: int
    queries: int
    keys: int
    values: int
    outputs: int
    is_plain: bool = True  # without a window, a soft cap or sinks


class DeltaLayer(NamedTuple):
    """A delta rule layer that can follow a forest. The sizes are one head's."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    lead_in: int  # the earlier tokens that its convolution sees

    @classmethod
    def of(cls, layer: Any) -> Self:
        heads = layer.num_v_heads, layer.num_k_heads
        return cls(*heads, layer.head_k_dim, layer.head_v_dim, layer.conv_kernel_size - 1)

    @property
    def channels(self) -> int:
        """Counts the values of a token's queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def state_values(self) -> int:
        return self.heads * self.key_size * self.value_size

    def bytes_by_products(self, tokens: int, value_bytes: int) -> int:
        """Sizes what `step/delta_rule.py` holds for one leg, at its backward pass's peak."""
        slots = tokens + self.lead_in
        rows = (2 * self.key_size + self.value_size) * (4 * value_bytes + 2)
        return self.heads * slots * (rows + 60 * slots) + 9 * self.state_values


class Block(NamedTuple):
    """The memory of one kind of block, in bytes per token."""

    repeats: int
    kept: float  # from its forward pass until its backward pass
    peak: float  # while it runs: that, what comes and goes, and all that is outside the blocks
    attention: tuple[Attention, ...]


class Activations(NamedTuple):
    """A pass's memory, without logits, attention's padding and scores, or LoRA's thin products."""

    blocks: tuple[Block, ...]
    outside: float  # kept before the first block and after the last, such as per-layer embeddings


def is_router(layer_name: str) -> bool:
    """Says whether a linear layer is, or lies in, one that chooses a mixture's experts."""
    return not {"router", "gate"}.isdisjoint(layer_name.split("."))


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    def matches(self, *targets: str) -> bool:
        return is_target(self.name, targets)

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class ExpertWeight:
    """One weight of each of a block's experts. The sizes are one expert's."""

    layer: str
    name: str
    inputs: int
    outputs: int
    count: int
    active: int  # how many experts a token goes through

    @property
    def weights(self) -> int:
        return self.count * self.inputs * self.outputs


@dataclass(frozen=True)
class ModelShape:
    parameters: int  # without vision and audio towers, which training does not load
    largest_weight: int  # its parameters
    layers: int
    linears: tuple[Linear, ...]  # of the text decoder, without the head
    head: Linear
    head_is_tied: bool
    longest_sequence: int | None
    forest_obstacle: str | None
    # Past this length, some models encode positions according to the longest row of the batch.
    fixed_rope_length: int | None
    activations: Callable[[Conditions], Activations] = field(compare=False, repr=False)
    caps_logits: bool = False  # softly, which takes more memory at the loss
    has_fusable_blocks: bool = False
    experts: tuple[ExpertWeight, ...] = ()
    decoder: str = "model"  # the text decoder's name in the published class
    stored_format: str | None = None  # of files that are unpacked on loading, such as mxfp4
    has_delta_rule: bool = False  # as Qwen3.5's hybrid layers do
    state_values: int = 0  # that recurrent and convolutional layers hold for each reply
    delta_layers: tuple[DeltaLayer, ...] = ()
    embedding: str = "model.embed_tokens"
    has_layer_embeddings: bool = False  # a second table with a row for each token, as in Gemma 4
    norms: tuple[tuple[str, int], ...] = ()  # the names and sizes of their weights
    teacher: "ModelShape | None" = None  # of the other model that a run holds beside this one

    @property
    def shared_keys_obstacle(self) -> str | None:
        """Says why the sampler cannot decode on its shared cache, which holds only keys."""
        if self.delta_layers:
            return "its recurrent layers carry a state for each reply"
        return self.forest_obstacle

    @property
    def linear_weights(self) -> int:
        return sum(linear.weights for linear in self.linears)

    @property
    def expert_weights(self) -> int:
        return sum(one.weights for one in self.experts)

    @property
    def active_weights(self) -> int:
        """Counts the weights in the blocks that one token is multiplied by."""
        routed = sum(one.active * one.inputs * one.outputs for one in self.experts)
        return self.linear_weights + routed

    def quantised_weights(self, quantised: Quantised) -> int:
        """Counts the weights that are held in 4 bits. The experts' routers never are."""
        routers = sum(linear.weights for linear in self.linears if is_router(linear.name))
        experts = self.expert_weights - routers
        return self.linear_weights * quantised.linears + experts * quantised.experts

    def expert_rank(self, rank: int) -> int:
        """Returns each expert's rank, so that those which a token goes through have `rank` in all.

        At the whole rank, the adapter of Qwen3-30B-A3B and its optimizer would take 22 GB.
        """
        return max(1, rank // self.experts[0].active) if self.experts else 0

    @property
    def attention_width(self) -> int:
        """Sums the width of all heads in all blocks. A block's may exceed the hidden size."""
        mixed = sum(linear.inputs for linear in self.linears if linear.matches("o_proj"))
        return mixed or self.head.inputs * self.layers

    @property
    def costs(self) -> Costs:
        """Returns relative costs by multiplications. Attention's run at about half the speed."""
        linear = 2 * self.active_weights or 1
        attention = 2 * 6 * self.attention_width
        return Costs(logits=2 * self.head.weights / linear, key=attention / linear)

    def adapter_parameters(self, rank: int, targets: Sequence[str], expert_rank: int = 0) -> int:
        experts = self.experts if EXPERTS in targets else ()
        return sum(
            rank * (linear.inputs + linear.outputs) for linear in self.adapted_linears(targets)
        ) + sum(expert_rank * one.count * (one.inputs + one.outputs) for one in experts)

    def adapted_linears(self, targets: Sequence[str]) -> list[Linear]:
        return [one for one in (*self.linears, self.head) if one.matches(*targets)]

    def resolve_targets(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Expands `all-linear`, and refuses an unknown name, which PEFT would skip in silence."""
        linears = [one for one in self.linears if not one.matches(*_NOT_ADAPTABLE)]
        usual = (one for one in linears if not (self.experts and is_router(one.name)))
        valid = {linear.name.rpartition(".")[2] for linear in usual}
        targets = {*wanted}
        if self.experts:
            valid.add(EXPERTS)
            if names := self._names_of_the_experts(targets):
                targets = targets - (names - valid) | {EXPERTS}
        if ALL_LINEAR in targets:
            targets = (targets | valid) - {ALL_LINEAR}
        choices = say("Give {--target-modules} any of: {names}.", names=", ".join(sorted(valid)))
        for target in sorted(targets - valid):
            if self.head.matches(target) and self.head_is_tied:
                raise RecipeError(
                    f"The target module {target!r} shares its weight with the embeddings, so the "
                    f"adapter could not be merged. " + choices
                )
            if not any(linear.matches(target) for linear in (*linears, self.head)):
                guesses = get_close_matches(target, valid, n=1)
                if self.experts and target in _EXPERT_WEIGHT_NAMES:
                    guesses = [f"{EXPERTS}, whose weights are adapted together"]
                guess = f" Did you mean {guesses[0]}?" if guesses else ""
                raise RecipeError(f"The model has no linear layer {target!r}.{guess} " + choices)
        return tuple(sorted(targets))

    def _names_of_the_experts(self, targets: set[str]) -> set[str]:
        """Returns the targets that stand for the experts, as a dense model's list names them."""
        names = {one.name for one in self.experts}
        apart = names - {"gate_up_proj"} | {"gate_proj", "up_proj"}
        return targets & _EXPERT_WEIGHT_NAMES if names <= targets or apart <= targets else set()
