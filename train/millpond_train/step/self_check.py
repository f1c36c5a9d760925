"""What a GPU kernel needs to try itself against plain torch, before it is trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The relative error that rounding can explain.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.02}


def noise(shape: Sequence[int], like: Tensor, seed: int) -> Tensor:
    """From a generator of its own, so that dropout's is left alone."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


def require_close(
    name: str, found: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]
) -> None:
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        found, expected = [found], [expected]
    for ours, theirs in zip(found, expected, strict=True):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error <= _TOLERANCE[ours.dtype]:
            raise ArithmeticError(f"{name.strip('_')} is off by {error:.2g} of its size")
