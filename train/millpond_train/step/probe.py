"""Tries each fast path on the loaded model, since no list of architectures stays complete."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor

from millpond_platform.packing.fast_paths import FastPath, usable
from millpond_platform.packing.forest import Example, pack
from millpond_train.step.model import StepModel
from millpond_train.step.passes import Forward, add_gradients, outputs_of
from millpond_train.step.token_rows import ids_with_rows

# What rounding can explain: the mean gap between per-token losses, and the gradients' relative one.
LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_GRADIENT_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.4}
# Too small for the examples below, which then get a stem.
_BUDGET_FOR_A_STEM = 20
# Shorter than each of them.
_SHORT_WINDOW = 6
_PLACES_OF_TRAINED_ROWS = (4, 9, 2)  # among their tokens: two at forks, and one in the stem
_WINDOW_NAMES = ("sliding_window", "attention_chunk_size")
# Of what the adapter adds to a layer's output, for inputs of size 1.
_ADAPTER_SIZE = 0.05
_MOST_ROWS_KEPT_WHOLE = 16  # of a gradient, whose product would be too few numbers to compare
_ENDINGS = ("weight", "bias")  # one kind, since a key's bias may have only noise for a gradient

Gathered = Callable[[list[Tensor]], AbstractContextManager[object]]


class _Outcome(NamedTuple):
    outputs: Tensor
    gradients: dict[str, Tensor]  # by kind of weight, such as q_proj.lora_A, over all blocks


def drop_wrong_paths(
    model: StepModel,
    forward: Forward,
    device: torch.device,
    agreed: Callable[[str | None], str | None] = lambda fault: fault,
    *,
    backward: Callable[[Tensor], object] = Tensor.backward,
    gathered: Gathered = lambda weights: nullcontext(),
) -> dict[FastPath, str]:
    """Switches off the paths that fail or disagree with the plain model, and gives the reasons.

    Within `gathered`, weights that are sharded are whole and can be changed.
    """
    wanted = [path for path in FastPath if path in model.fast_paths]
    if not wanted:
        return {}
    vocabulary = model.base.get_input_embeddings().num_embeddings
    examples = _forking_examples(vocabulary, ids_with_rows(model))
    count = sum(example.trained_count for example in examples)

    def outcome(paths: list[FastPath]) -> _Outcome:
        model.use(paths)
        forest, stems = FastPath.FOREST in paths, FastPath.SHARED_STEM in paths
        budget = _BUDGET_FOR_A_STEM if stems else 1024
        [batches] = pack(examples, budget=budget, forest=forest, stems=stems)
        # First as evaluation runs them, which is when the GPU's kernels check themselves.
        outputs = outputs_of(forward, batches, count, device)
        weights = np.full(outputs.shape, 1 / count)
        passes = partial(add_gradients, forward, batches, weights, device, backward)
        return _Outcome(outputs, _gradients_of(model, passes))

    def outcomes(paths: list[FastPath]) -> list[_Outcome]:
        """Runs with the model's windows and with short ones, since the two take other routes."""
        found = [outcome(paths)]
        with short_windows(model) as has_any:
            if has_any:
                found.append(outcome(paths))
        return found

    def fault(paths: list[FastPath]) -> str | None:
        try:
            found = outcomes(paths)
        except torch.OutOfMemoryError:
            raise  # it may be this worker's alone, and all must come to the same verdict
        except ArithmeticError as error:
            return f"it disagrees with plain torch ({error})"
        except Exception as error:  # a compiler that is missing or fails raises many kinds
            first_line = str(error).strip().partition("\n")[0][:300]
            return f"it cannot run here ({type(error).__name__}: {first_line})"
        return next(filter(None, map(partial(_difference, model), found, plain)), None)

    dropped: dict[FastPath, str] = {}
    with _random_adapter(model, gathered):
        plain = outcomes([])
        if agreed(fault(wanted)):
            kept: list[FastPath] = []
            for path in wanted:
                if path not in usable([*kept, path]):
                    dropped[path] = "it builds on one that is off"
                elif reason := agreed(fault([*kept, path])):
                    dropped[path] = reason
                else:
                    kept.append(path)
    model.use([path for path in wanted if path not in dropped])
    return dropped


def _difference(model: StepModel, found: _Outcome, plain: _Outcome) -> str | None:
    gap = (found.outputs - plain.outputs).abs().mean().item()
    # A temperature below 1 magnifies the logits' rounding with the logits.
    if not gap <= LOSS_TOLERANCE[model.base.dtype] / min(model.temperature, 1):
        return f"its losses differ from the plain model's by {gap:.2g} a token"
    for kind, expected in plain.gradients.items():
        if kind not in found.gradients or found.gradients[kind].shape != expected.shape:
            return f"it leaves some of {kind} without a gradient"
        gap, size = float((found.gradients[kind] - expected).norm()), float(expected.norm())
        if not gap <= _GRADIENT_TOLERANCE[model.base.dtype] * size:
            return f"its gradients of {kind}, which should have size {size:.2g}, are {gap:.2g} off"
    return None


@contextmanager
def _random_adapter(model: StepModel, gathered: Gathered) -> Iterator[None]:
    """Gives each adapter a small, random B, and each reward head such weights.

    A new one is zero, which hides any fault in what it adds. A parent's may be so large that
    rounding looks like a fault.
    """
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, lora.LoraLayer)]
    adapters = [(layer, name) for layer in layers for name in layer.r]
    weights = [layer.lora_B[name].weight for layer, name in adapters]
    gains = [layer.scaling[name] * math.sqrt(layer.r[name]) for layer, name in adapters]
    weights += model.heads.parameters()
    heads: list[Any] = [*model.heads]
    gains += [head.gain * math.sqrt(head.in_features) for head in heads]
    generator = torch.Generator().manual_seed(0)
    with gathered(weights):
        before = [weight.detach().clone() for weight in weights]
        for weight, gain in zip(weights, gains, strict=True):
            weight.data.copy_(_ADAPTER_SIZE / gain * torch.randn(weight.shape, generator=generator))
    try:
        yield
    finally:
        with gathered(weights):
            for weight, saved in zip(weights, before, strict=True):
                weight.data.copy_(saved)


def _gradients_of(model: StepModel, passes: Callable[[], object]) -> dict[str, Tensor]:
    """Runs the passes, and returns their gradients by kind. An optimizer sees only zeros.

    A matrix is kept only as its product with a random vector, since it may be a whole model's.
    """
    weights, sums = model.trained_parameters(), dict[str, Tensor]()

    def take(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        kept = gradient
        if gradient.ndim > 1 and len(gradient) > _MOST_ROWS_KEPT_WHOLE:
            vector = torch.randn(gradient.shape[-1], generator=torch.Generator().manual_seed(0))
            kept = gradient @ vector.to(gradient)
        sums[name] = kept.float() + sums.get(name, 0)
        return torch.zeros_like(gradient)

    with ExitStack() as stack:
        stack.callback(model.zero_grad)
        for name, weight in weights.items():
            stack.enter_context(weight.register_hook(partial(take, name)))
        passes()
    parts = defaultdict(list)
    for name in sorted(sums):
        words = [word for word in name.split(".") if not word.isdecimal() and word not in _ENDINGS]
        parts[".".join(words[-2:])].append(sums.pop(name).flatten().cpu())
    return {kind: torch.cat(of_kind) for kind, of_kind in parts.items()}


@contextmanager
def short_windows(model: StepModel) -> Iterator[bool]:
    """Shortens the model's windows, so that a few tokens cross them. Yields whether it has any."""
    with ExitStack() as stack:
        for holder, name, size in (windows := _long_windows(model)):
            stack.callback(setattr, holder, name, size)
            setattr(holder, name, _SHORT_WINDOW)
        yield bool(windows)


def _long_windows(model: StepModel) -> list[tuple[Any, str, int]]:
    """Lists the windows that the examples would not cross, in the config and in the layers."""
    holders = [*model.base.modules(), model.base.config.get_text_config()]
    return [
        (holder, name, size)
        for holder in holders
        for name in _WINDOW_NAMES
        if isinstance(size := getattr(holder, name, None), int) and size > _SHORT_WINDOW
    ]


def _forking_examples(vocabulary: int, with_rows: list[int]) -> list[Example]:
    """Returns short examples that fork at several depths, and hold tokens with trained rows."""
    ids = np.random.default_rng(0).permutation(min(vocabulary, 1000)).tolist()
    for place, number in zip(_PLACES_OF_TRAINED_ROWS, with_rows, strict=False):
        ids[place] = number
    fresh = iter(ids)
    examples = []
    tokens = [next(fresh) for _ in range(4)]
    for shared in (4, 7, 9, 5, 4):
        tokens = tokens[:shared] + [next(fresh) for _ in range(5)]
        examples.append(Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= shared))
    return examples
