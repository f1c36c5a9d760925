"""The divergence from a teacher at each trained token, a chunk of logits at a time.

The teacher is known by its last hidden states and its head, so neither model's logits are kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from millpond_platform.packing.divergence import DIVERGENCE_ROWS, Divergence
from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS
from millpond_train.step.softmax import LogitRule

_LEAST_REST = 1e-7  # of the probability outside the top k, which rounding could make negative


@dataclass(frozen=True)
class Teaching:
    states: Tensor  # a row for each trained token
    weight: Tensor
    bias: Tensor | None
    rule: LogitRule
    divergence: Divergence

    def logits(self, states: Tensor) -> Tensor:
        return nn.functional.linear(states, self.weight, self.bias)

    def between(self, logits: Tensor, rule: LogitRule, teachers: Tensor) -> Tensor:
        """Returns a divergence for each row. Only tokens that both heads have are compared."""
        size, temperature = min(logits.shape[1], teachers.shape[1]), self.divergence.temperature
        student = rule.at(temperature).of_logits(logits[:, :size].float()).log_softmax(1)
        teacher = self.rule.at(temperature).of_logits(teachers[:, :size].float()).log_softmax(1)
        return _divergence(student, teacher, self.divergence)


def _divergence(student: Tensor, teacher: Tensor, kind: Divergence) -> Tensor:
    if 0 < kind.top_k < student.shape[1]:
        ids = (student if kind.is_students_top else teacher).topk(kind.top_k, 1).indices
        student, teacher = _with_the_rest(student, ids), _with_the_rest(teacher, ids)
    if (alpha := kind.alpha) in (0, 1):
        terms = _kl_terms(student, teacher) if alpha else _kl_terms(teacher, student)
    else:
        mixture = torch.logaddexp(teacher + math.log(alpha), student + math.log1p(-alpha))
        terms = _kl_terms(student, mixture).lerp(_kl_terms(teacher, mixture), alpha)
    return (terms.clamp(max=kind.cap) if kind.cap else terms).sum(1)


def _kl_terms(first: Tensor, second: Tensor) -> Tensor:
    return first.exp() * (first - second)


def _with_the_rest(log_probs: Tensor, ids: Tensor) -> Tensor:
    top = log_probs.gather(1, ids)
    rest = -top.logsumexp(1, keepdim=True).clamp(max=-_LEAST_REST).expm1()
    return torch.cat([top, rest.log()], 1)


def chunked_divergences(
    hidden: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    rule: LogitRule,
    teaching: Teaching,
    *,
    is_head_trained: bool,
) -> Tensor:
    def of_chunk(own: Tensor, states: Tensor) -> Tensor:
        found: Tensor = _OfLogits.apply(logits_of(own), teaching.logits(states), rule, teaching)
        return found

    def with_gradient(own: Tensor, states: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return of_chunk(own, states)
        if is_head_trained:  # whose gradient needs the weights, and so the logits a second time
            again: Tensor = checkpoint(of_chunk, own, states, use_reentrant=False)
            return again
        values = of_chunk(leaf := own.detach().requires_grad_(), states)
        [slopes] = torch.autograd.grad(values.sum(), leaf)
        return values.detach() + ((own - own.detach()) * slopes).sum(1)

    size = LOGIT_CHUNK_ROWS[hidden.device.type]
    return torch.cat([*map(with_gradient, hidden.split(size), teaching.states.split(size))])


class _OfLogits(torch.autograd.Function):
    """Finds the gradient in the forward pass, a few rows at a time, and keeps nothing else."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, teachers: Tensor, rule: LogitRule, teaching: Teaching
    ) -> Tensor:
        size, is_needed = DIVERGENCE_ROWS[logits.device.type], ctx.needs_input_grad[0]
        slopes, values = torch.empty_like(logits if is_needed else logits[:, :0]), []
        pieces = (one.split(size) for one in (logits.detach(), teachers, slopes))
        for own, taught, of_piece in zip(*pieces, strict=True):
            # Or an enclosing checkpoint would take this inner graph's tensors for its own.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
                found = teaching.between(
                    leaf := own.detach().requires_grad_(is_needed), rule, taught
                )
                if is_needed:
                    [gradient] = torch.autograd.grad(found.sum(), leaf)
            if is_needed:
                of_piece.copy_(gradient)
            values.append(found.detach())
        ctx.save_for_backward(slopes)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [slopes] = ctx.saved_tensors
        return slopes * grad[:, None].to(slopes.dtype), None, None, None


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()
