"""Trains a few rows of the embeddings and the head, beside matrices that stay as they are.

PEFT's own layer copies the whole matrix in every pass, and takes a gradient of that size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from millpond_train.step.loss import ChunkedHead

OWN_ROWS = ".own_rows"


class _EmbeddingWithRows(nn.Embedding):
    own_rows: Tensor
    own_ids: Tensor
    own_slots: Tensor

    def forward(self, input: Tensor) -> Tensor:
        slots = self.own_slots[input]
        own = nn.functional.embedding(slots.clamp(min=0), self.own_rows)
        return torch.where(slots[..., None] >= 0, own, super().forward(input))


def add_rows(layer: Any, ids: Sequence[int], rows: nn.Parameter) -> None:
    """Makes the embeddings or the head use `rows` for these tokens. Tied ones share them."""
    if isinstance(layer, nn.Embedding):
        # Beneath the model's own class, so that any scale of its own applies to these rows too.
        own = () if type(layer) is nn.Embedding else (type(layer),)
        layer.__class__ = type(type(layer).__name__, (*own, _EmbeddingWithRows), {})
        size = layer.num_embeddings
    else:
        assert type(layer) in (nn.Linear, ChunkedHead)
        layer.__class__, size = ChunkedHead, layer.out_features
    numbers, slots = torch.tensor(ids), torch.full((size,), -1)
    slots[numbers] = torch.arange(len(ids))
    layer.own_rows = rows
    layer.register_buffer("own_ids", numbers.to(rows.device), persistent=False)
    layer.register_buffer("own_slots", slots.to(rows.device), persistent=False)


def ids_with_rows(model: nn.Module) -> list[int]:
    held = (ids for name, ids in model.named_buffers() if name.endswith(".own_ids"))
    return next((ids.tolist() for ids in held), [])
