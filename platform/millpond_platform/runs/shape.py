"""What planning needs to know of an architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from millpond_platform.errors import RecipeError
from millpond_platform.runs.cutting import Costs

ALL_LINEAR = "all-linear"
# Linear in name only: a router returns more than its product, and Mamba's kernels skip the layer.
_NOT_ADAPTABLE = ("router", "mixer.out_proj", "mamba.out_proj")


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    def matches(self, target: str) -> bool:
        return f".{self.name}".endswith(f".{target}")

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    layers: int
    linears: tuple[Linear, ...]  # of the text decoder, without the head
    head: Linear
    head_is_tied: bool
    longest_sequence: int | None
    forest_obstacle: str | None
    # Past this length, some models encode positions according to the longest row of the batch.
    fixed_rope_length: int | None
    attention_heads: int = 0
    has_llama_blocks: bool = False

    @property
    def linear_weights(self) -> int:
        return sum(linear.weights for linear in self.linears)

    def total_width(self, *names: str) -> int:
        """The outputs of the linear layers with these names, over all blocks."""
        return sum(linear.outputs for linear in self.linears if any(map(linear.matches, names)))

    @property
    def attention_width(self) -> int:
        """Of all heads, over all blocks. In some models a block's exceeds the hidden size."""
        mixed = sum(linear.inputs for linear in self.linears if linear.matches("o_proj"))
        return mixed or self.head.inputs * self.layers

    @property
    def costs(self) -> Costs:
        """By multiplications, forward and backward. Attention's run at about half the speed."""
        linear = 2 * self.linear_weights or 1
        attention = 2 * 6 * self.attention_width
        return Costs(logits=2 * self.head.weights / linear, key=attention / linear)

    def adapter_parameters(self, rank: int, targets: Sequence[str]) -> int:
        return sum(
            rank * (linear.inputs + linear.outputs)
            for linear in (*self.linears, self.head)
            if any(map(linear.matches, targets))
        )

    def resolve_targets(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Checks each name as PEFT will match it; PEFT itself skips a misspelt one in silence."""
        linears = [one for one in self.linears if not any(map(one.matches, _NOT_ADAPTABLE))]
        valid = sorted({linear.name.rpartition(".")[2] for linear in linears})
        targets = sorted({*wanted, *valid} - {ALL_LINEAR} if ALL_LINEAR in wanted else {*wanted})
        choices = f"Give --target-modules any of: {', '.join(valid)}."
        for target in targets:
            if self.head.matches(target) and self.head_is_tied:
                raise RecipeError(
                    f"The target module {target!r} shares its weight with the embeddings, so the "
                    f"adapter could not be merged. {choices}"
                )
            if not any(linear.matches(target) for linear in (*linears, self.head)):
                guesses = get_close_matches(target, valid, n=1)
                guess = f" Did you mean {guesses[0]}?" if guesses else ""
                raise RecipeError(f"The model has no linear layer {target!r}.{guess} {choices}")
        return tuple(targets)
