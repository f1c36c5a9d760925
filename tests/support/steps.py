"""One step's loss and gradients, by the fast paths and by plain transformers + PEFT."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import pytest
import torch

from millpond_platform.models.architecture import read_shape
from millpond_platform.models.layout import branching_layers
from millpond_platform.packing.fast_paths import GPU_PATHS, FastPath
from millpond_platform.packing.forest import Example, pack
from millpond_platform.spec.targets import NF4, WHOLE
from millpond_train.model.loading import load_base
from millpond_train.step.lora import add_adapter
from millpond_train.step.passes import add_gradients
from support.models import build_model
from support.oracle import log_probs, mean_loss

LLAMA_PATHS = frozenset(FastPath) - GPU_PATHS
COMMON_PATHS = LLAMA_PATHS - {FastPath.FUSED_BLOCK}


class Gradients(dict):
    """By weight. Those of a bf16 model say so, and may have the same in fp32 beside them."""

    is_rounded = False
    exact = None


class Outcome(NamedTuple):
    loss: float
    gradients: Gradients


def load_whole(folder, device, architecture, dtype=torch.float32, nf4=False, **changes):
    model = build_model(architecture, **changes)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):  # their first values hide faults
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return load_base(folder, dtype, device, quantised=NF4 if nf4 else WHOLE)[0]


def load_adapted(
    folder,
    device,
    architecture,
    dropout=0.0,
    targets=("all-linear",),
    nf4=False,
    dtype=torch.float32,
    **changes,
):
    base = load_whole(folder, device, architecture, dtype, nf4, **changes)
    shape = read_shape(architecture, folder)
    adapted = add_adapter(
        base,
        rank=4,
        alpha=6,
        dropout=dropout,
        targets=shape.resolve_targets(targets),
        seed=1,
        expert_rank=shape.expert_rank(4),
    )
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return adapted.to(device).eval()


def with_long_memory(model):
    """A new delta rule layer forgets within a few tokens, which would hide a wrong state."""
    for layer in branching_layers(model):
        layer.A_log.data.fill_(-3)
    return model


def forking_examples():
    """They fork at several depths; one repeats, one is another's start, one shares nothing."""
    random = np.random.default_rng(0)

    def more(start, count):
        return np.concatenate([start, random.integers(500, size=count)]).astype(np.int32)

    trunk = more([], 12)
    bough = more(trunk, 9)
    twig = more(bough, 6)
    rows = [twig, twig, bough, more(bough, 4), more(trunk, 3), more(trunk[:2], 20), more([], 7)]
    examples = []
    for tokens in rows:
        trained = random.random(len(tokens)) < 0.6
        trained[0], trained[-1] = False, True
        examples.append(Example(tokens, trained))
    return examples


def examples_under_one_prefix():
    """Too many for a budget of 24, so they get a stem."""
    return [example for example in forking_examples() if len(example.tokens) > 14][:-1]


def any_loss(examples):
    """Random weights for the trained tokens, and the plain model's loss under them."""
    count = sum(example.trained_count for example in examples)
    weights = np.random.default_rng(0).uniform(-1, 3, count) / count

    def weighted(model, examples):
        found = torch.cat([log_probs(model, example) for example in examples])
        return -found @ torch.tensor(weights).to(found)

    return weights, weighted


def gradients(model):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = Gradients({name: p.grad.float() for name, p in trained.items()})
    found.is_rounded = any(p.dtype == torch.bfloat16 for p in trained.values())
    model.zero_grad()
    return found


def plain(adapted, examples, loss_of=mean_loss):
    assert not any("forward" in vars(layer) for layer in adapted.modules())
    loss = loss_of(adapted, examples)
    loss.backward()
    found = gradients(adapted)
    if found.is_rounded:
        found.exact = plain(_in_fp32(adapted), examples, loss_of).gradients
    return Outcome(loss.item(), found)


def _in_fp32(adapted):
    copy = deepcopy(adapted).float()
    for layer in copy.modules():
        if hasattr(layer, "compute_dtype"):  # a 4-bit one
            layer.compute_dtype = torch.float32
    return copy


def fast(model, examples, device, budget=4096, weights=None):
    trained = sum(example.trained_count for example in examples)
    forest, stems = (path in model.fast_paths for path in (FastPath.FOREST, FastPath.SHARED_STEM))
    [batches] = pack(examples, budget=budget, forest=forest, stems=stems)
    weights = np.full(trained, 1 / trained) if weights is None else weights
    found = add_gradients(model, batches, weights, device).double().cpu().numpy()
    return Outcome(-(weights * found).sum(), gradients(model.adapted))


def assert_same(actual, expected):
    """In bf16, each gradient must be about as near to fp32's as the plain model's own is."""
    (loss, found), (plain_loss, wanted) = actual, expected
    assert all(gradient.abs().max() > 0 for gradient in wanted.values())
    if not wanted.is_rounded:
        assert loss == pytest.approx(plain_loss, rel=1e-5)
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)
        return
    assert loss == pytest.approx(plain_loss, rel=5e-3)
    assert found.keys() == wanted.keys()
    for name, exact in (wanted.exact or wanted).items():
        rounding = (wanted[name] - exact).norm()
        assert (found[name] - exact).norm() <= 2 * rounding + 0.08 * exact.norm(), name
