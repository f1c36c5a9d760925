"""The log-probabilities of the trained tokens, a chunk of logits at a time.

A method may choose the tokens' weights after it has seen these, so none is needed before the
backward pass. The softmax is taken for each place's first target. Where paths fork, another
target's result differs from that only by two logits, and its gradient by two rows of the head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS
from millpond_train.step.batch import Targets
from millpond_train.step.divergence import Teaching, chunked_divergences
from millpond_train.step.softmax import LogitRule, Softmax, eager_softmax


def plain_log_probs(logits: Tensor, targets: Targets, temperature: float = 1) -> Tensor:
    trained = logits.flatten(0, 1)[targets.places[targets.rows]].float()
    trained = trained if temperature == 1 else trained / temperature
    return -nn.functional.cross_entropy(trained, targets.ids, reduction="none")


class ChunkedHead(nn.Linear):
    """An output head that can give log-probabilities. ZeRO 3 gathers a weight only for its module.

    With `targets`, the input has a row for each of their places. `token_rows.py` may give it
    trained rows, whose logits take the place of the frozen weight's.
    """

    own_rows: Tensor
    own_ids: Tensor
    own_slots: Tensor  # each token's place among those rows, or -1

    def forward(
        self,
        input: Tensor,
        targets: Targets | None = None,
        rule: LogitRule | None = None,
        softmax: Softmax = eager_softmax,
        teaching: Teaching | None = None,
    ) -> Any:
        if teaching and rule:
            is_trained = any(one.requires_grad for one in self.parameters())
            hidden = input.to(self.weight.dtype)
            return chunked_divergences(
                hidden, self.forward, rule, teaching, is_head_trained=is_trained
            )
        own = input.to(self.weight.dtype) @ self.own_rows.T if hasattr(self, "own_rows") else None
        if targets is None or rule is None:
            logits = super().forward(input)
            if own is None:
                return logits
            own = own if self.bias is None else own + self.bias[self.own_ids]
            return logits.index_copy(-1, self.own_ids, own)
        hidden, loss = input.to(self.weight.dtype), _Loss(targets, rule, softmax)
        if self.weight.requires_grad:
            return _TrainedHead.apply(hidden, self.weight, self.bias, loss)
        if own is not None:
            loss = loss._replace(own_ids=self.own_ids, own_slots=self.own_slots)
        return _FrozenHead.apply(hidden, self.weight, self.bias, loss, own)


class _Loss(NamedTuple):
    targets: Targets
    rule: LogitRule
    softmax: Softmax
    own_ids: Any = None  # as the head has them, if it has trained rows
    own_slots: Any = None

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        use_gradient: Callable[[slice, Tensor], object] | None = None,
        of_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the targets' log-probabilities, and at forks the slopes of any soft cap.

        `use_gradient` gets each chunk of places, with what the softmax left of their logits.
        `of_rows` has the logits of any trained rows.
        """
        targets, rule, softmax, *_ = self
        most = LOGIT_CHUNK_ROWS[hidden.device.type]
        size = -(-len(hidden) // -(-len(hidden) // most))
        # Always the same size: buffers this large, if they varied, would leave holes in the heap.
        buffer = hidden.new_empty(most, len(weight))
        of_places, own_logits = [], []
        for start in range(0, len(hidden), size):
            places = slice(start, min(start + size, len(hidden)))
            logits = torch.mm(hidden[places], weight.T, out=buffer[: places.stop - start])
            if of_rows is not None:
                logits.index_copy_(1, self.own_ids, of_rows[places])
            if targets.forks is not None:
                own = slice(targets.starts[start], targets.starts[places.stop])
                own_logits.append(logits[targets.rows[own] - start, targets.ids[own]])
            ids = targets.first_ids[places, None]
            of_places.append(softmax(logits, ids, bias, rule, use_gradient is not None))
            if use_gradient:
                use_gradient(places, logits)
        log_probs = torch.cat(of_places).squeeze(1)[targets.rows]
        if targets.forks is None:
            return log_probs, None
        forked = torch.cat(own_logits)[targets.forks].float()
        if bias is not None:
            forked += bias[targets.ids[targets.forks]]
        slopes = rule.apply(forked)
        return log_probs.index_add_(0, targets.forks[0], forked[0] - forked[1]), slopes

    def differences(self, weight: Tensor, slopes: Tensor | None) -> Tensor | None:
        """Returns for each fork what its gradient has more than its place's first target's."""
        if self.targets.forks is None:
            return None
        ids = self.targets.ids[self.targets.forks]
        rows = weight[ids].float()
        if self.own_slots is not None:  # a trained row's share goes back through its own logit
            rows *= self.own_slots[ids, None] < 0
        others, firsts = rows if slopes is None else rows * slopes[..., None]
        difference: Tensor = others - firsts
        return difference

    def amounts(self, grad: Tensor) -> Tensor:
        """Returns for each place how much it takes of the gradient that the softmax leaves."""
        sums = grad.new_zeros(len(self.targets.places))
        return sums.index_add_(0, self.targets.rows, grad, alpha=-self.rule.scale)[:, None]

    def moved_at_forks(self, grad: Tensor, forks: Tensor, slopes: Tensor | None) -> Tensor:
        """Returns what each fork adds to the gradients of its own logit and its place's first."""
        own = grad[forks[0]] * self.rule.scale
        return torch.stack([own, -own]) * (1 if slopes is None else slopes)

    def rows_grad(self, grad: Tensor, left: Tensor, slopes: Tensor | None) -> Tensor:
        """Returns the gradient of the trained rows' logits, from what the softmax left of them."""
        total = left * self.amounts(grad)
        if (forks := self.targets.forks) is not None:
            slots = self.own_slots[self.targets.ids[forks]]
            moved = self.moved_at_forks(grad, forks, slopes) * (slots >= 0)
            at = self.targets.rows[forks[0]] * total.shape[1] + slots.clamp(min=0)
            total.view(-1).index_add_(0, at.flatten(), moved.flatten())
        return total.to(left.dtype)

    def hidden_grad(self, grad: Tensor, descent: Tensor, differences: Tensor | None) -> Tensor:
        total = descent * self.amounts(grad)
        if differences is not None and (forks := self.targets.forks) is not None:
            places, weights = self.targets.rows[forks[0]], grad[forks[0], None]
            total.index_add_(0, places, differences * weights, alpha=self.rule.scale)
        return total.to(descent.dtype)


class _FrozenHead(torch.autograd.Function):
    """Finds the gradient in the forward pass, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss: _Loss,
        of_rows: Tensor | None = None,
    ) -> Tensor:
        if not any(ctx.needs_input_grad):
            return loss.log_probs(hidden, weight, bias, None, of_rows)[0]
        descent = torch.empty_like(hidden)
        left = None if of_rows is None else torch.empty_like(of_rows)

        def use(places: slice, of_logits: Tensor) -> None:
            if left is not None:
                left[places] = of_logits.index_select(1, loss.own_ids)
                of_logits.index_fill_(1, loss.own_ids, 0)
            torch.mm(of_logits, weight, out=descent[places])

        log_probs, slopes = loss.log_probs(hidden, weight, bias, use, of_rows)
        ctx.save_for_backward(descent, loss.differences(weight, slopes), left, slopes)
        ctx.loss = loss
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (descent, differences, left, slopes), loss = ctx.saved_tensors, ctx.loss
        rows_grad = None if left is None else loss.rows_grad(grad, left, slopes)
        return loss.hidden_grad(grad, descent, differences), None, None, None, rows_grad


class _TrainedHead(torch.autograd.Function):
    """Computes the logits again for the backward pass, as the head's gradient needs the weights."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: _Loss
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.loss = loss
        return loss.log_probs(hidden, weight, bias)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), loss = ctx.saved_tensors, ctx.loss
        descent, weight_grad = torch.empty_like(hidden), torch.empty_like(weight)
        bias_grad = None if bias is None else torch.zeros_like(bias)
        amounts = loss.amounts(grad)

        def use(places: slice, of_logits: Tensor) -> None:
            torch.mm(of_logits, weight, out=descent[places])
            weighted = (hidden[places] * amounts[places]).to(hidden.dtype)
            weight_grad.addmm_(of_logits.T, weighted, beta=int(places.start > 0))
            if bias_grad is not None:
                bias_grad.addmv_(of_logits.T, amounts[places, 0].to(hidden.dtype))

        _, slopes = loss.log_probs(hidden, weight, bias, use)
        if (forks := loss.targets.forks) is not None:
            moved = loss.moved_at_forks(grad, forks, slopes)
            ids, inputs = loss.targets.ids[forks].flatten(), hidden[loss.targets.rows[forks[0]]]
            weight_grad.index_add_(0, ids, (moved[..., None] * inputs).flatten(0, 1).to(weight))
            if bias_grad is not None:
                bias_grad.index_add_(0, ids, moved.flatten().to(bias))
        hidden_grad = loss.hidden_grad(grad, descent, loss.differences(weight, slopes))
        return hidden_grad, weight_grad, bias_grad, None
