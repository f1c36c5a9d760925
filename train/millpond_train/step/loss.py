"""Cross-entropy on the trained positions, a chunk of logits at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from millpond_platform.runs.fast_paths import LOGIT_CHUNK_ROWS
from millpond_train.step.batch import Targets

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Loss(NamedTuple):
    total: Tensor
    per_token: Tensor  # without a gradient, in the order of `Targets.ids`


@dataclass(frozen=True)
class LogitRule:
    """What an architecture does to its head's output: scale it, then cap it softly."""

    scale: float
    softcap: float | None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LogitRule":
        text = config.get_text_config()
        multiplier = getattr(text, "logit_scale", None) or 1.0
        divisor = getattr(text, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(text, "final_logit_softcapping", None))


def plain_loss(logits: Tensor, targets: Targets) -> Loss:
    trained = logits.flatten(0, 1)[targets.places[targets.rows]]
    losses = nn.functional.cross_entropy(trained.float(), targets.ids, reduction="none")
    return Loss(losses.sum(), losses.detach())


class ChunkedHead(nn.Linear):
    """An output head that can also give the loss. ZeRO 3 gathers a weight only for its module."""

    def forward(
        self, input: Tensor, targets: Targets | None = None, rule: LogitRule | None = None
    ) -> Any:
        if targets is None:
            return super().forward(input)
        hidden = input.flatten(0, 1).index_select(0, targets.places)
        return _ChunkedLoss.apply(hidden, self.weight, self.bias, targets, rule)


class _ChunkedLoss(torch.autograd.Function):
    """Makes the gradient in the same pass, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        rule: LogitRule,
    ) -> tuple[Tensor, Tensor]:
        chunks = -(-len(hidden) // LOGIT_CHUNK_ROWS[hidden.device.type])
        size = -(-len(hidden) // chunks)
        hidden_grad = torch.empty_like(hidden)
        losses = hidden.new_empty(len(targets.ids), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            end = min(start + size, len(hidden))
            pairs = slice(targets.starts[start], targets.starts[end])
            wanted = (targets.rows[pairs] - start, targets.ids[pairs])

            product = _head_product(hidden[start:end], weight, bias)
            logits = product.float()
            cap_slope = _apply_rule(logits, rule)
            logits -= logits.amax(1, keepdim=True)
            wanted_logits = logits[wanted]
            sums = logits.exp_().sum(1)
            losses[pairs] = sums.log()[wanted[0]] - wanted_logits

            if ctx.needs_input_grad[0]:
                grad = logits.mul_((targets.counts[start:end] / sums)[:, None])
                grad.index_put_(wanted, grad.new_full((), -1), accumulate=True)
                if cap_slope is not None:
                    grad *= cap_slope
                torch.mm(product.copy_(grad), weight, out=hidden_grad[start:end])
        ctx.save_for_backward(hidden_grad)
        ctx.scale = rule.scale
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad,) = ctx.saved_tensors
        scaled = hidden_grad.float() * (total_grad * ctx.scale)
        return scaled.to(hidden_grad.dtype), None, None, None, None


def _head_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if hidden.is_cpu and hidden.dtype == torch.float32 and _HAS_ONEDNN:
        # MKL, the default, runs a product this wide at little over half of oneDNN's speed.
        return cast(
            Tensor, torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
        )
    return nn.functional.linear(hidden, weight, bias)


def _apply_rule(logits: Tensor, rule: LogitRule) -> Tensor | None:
    """Works in place, and returns the slope of the soft cap where there is one."""
    if rule.scale != 1:
        logits *= rule.scale
    if rule.softcap is None:
        return None
    cap_slope = 1 - logits.div_(rule.softcap).tanh_().square()
    logits *= rule.softcap
    return cap_slope
