"""A shared prefix's keys and values, made in one pass and attended to in those that follow."""

import torch
from torch import Tensor, nn


class Stem:
    """The followers see detached copies. What they add to those is passed back in one go."""

    def __init__(self) -> None:
        self._held: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def hold(self, attention: nn.Module, key: Tensor, value: Tensor) -> None:
        if attention in self._held and not torch.is_grad_enabled():  # as in the probe
            raise TypeError("one layer attends more than once")
        if attention not in self._held:  # activation checkpointing runs a block twice
            self._held[attention] = [
                # In fp32, like every other sum of gradients over micro-batches.
                (made, made.detach().float().requires_grad_(made.requires_grad))
                for made in (key, value)
            ]

    def put_before(self, attention: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        (_, keys), (_, values) = self._held[attention]
        return torch.cat([keys.to(key.dtype), key], 2), torch.cat([values.to(key.dtype), value], 2)

    def with_followers(self, own_loss: Tensor) -> Tensor:
        """A number whose gradient is that of the stem's loss and its followers' together."""
        for pairs in self._held.values():
            for made, lent in pairs:
                if lent.grad is not None:
                    own_loss = own_loss + (made * lent.grad).sum()
        return own_loss
