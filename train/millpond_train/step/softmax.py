"""The softmax of a chunk of logits, in eager torch or as two compiled kernels.

Both return the log-probability of one id in each row. If asked, they leave in the logits' place the
gradient of minus that, but for the rule's scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from millpond_platform.packing.fast_paths import SOFTMAX_ROWS
from millpond_train.step import compiling
from millpond_train.step.kernel_check import noise, require_close

# The compiler tunes the kernels to this. With fewer rows than a GPU can run at once, it would split
# each row among several kernels.
_CHECKED_ROWS = 512
_COMPARED_ROWS = 16
# So that a few ids hold most of the probability, and a soft cap bends their logits.
_CHECKED_SPREAD = 4


@dataclass(frozen=True)
class LogitRule:
    """What an architecture does to its head's output: scale it, then cap it softly."""

    scale: float
    softcap: float | None

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float = 1) -> "LogitRule":
        text = config.get_text_config()
        multiplier = getattr(text, "logit_scale", None) or 1.0
        divisor = getattr(text, "logits_scaling", None) or 1.0
        softcap = getattr(text, "final_logit_softcapping", None)
        return cls(multiplier / divisor, softcap).at(temperature)

    def at(self, temperature: float) -> "LogitRule":
        # Dividing a capped logit is the same as dividing both the logit and the cap.
        return LogitRule(self.scale / temperature, self.softcap and self.softcap / temperature)

    def of_logits(self, logits: Tensor) -> Tensor:
        """Does as `apply`, in a way that autograd can follow."""
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.softcap is None else (scaled / self.softcap).tanh() * self.softcap

    def apply(self, logits: Tensor) -> Tensor | None:
        """Changes the logits in place, and returns the slope of the soft cap where there is one."""
        if self.scale != 1:
            logits *= self.scale
        if self.softcap is None:
            return None
        cap_slope = logits.div_(self.softcap).tanh_().square().neg_().add_(1)
        logits *= self.softcap
        return cap_slope


# Takes the logits, a column of ids, the head's bias, the rule, and whether to leave the gradient.
Softmax = Callable[[Tensor, Tensor, Tensor | None, LogitRule, bool], Tensor]


def eager_softmax(
    logits: Tensor, ids: Tensor, bias: Tensor | None, rule: LogitRule, needs_gradient: bool
) -> Tensor:
    def of_piece(rows: Tensor, wanted: Tensor) -> Tensor:
        wide = rows.float()
        if bias is not None:
            wide += bias
        cap_slope = rule.apply(wide)
        log_probs = torch.log_softmax(wide, 1, out=wide).gather(1, wanted)
        if needs_gradient:
            # In fp32, since what is left of a likely token's probability would not survive bf16.
            wide.exp_().scatter_(1, wanted, wide.gather(1, wanted) - 1)
            rows.copy_(wide if cap_slope is None else wide.mul_(cap_slope))
        return log_probs

    size = SOFTMAX_ROWS[logits.device.type]
    return torch.cat([*map(of_piece, logits.split(size), ids.split(size))])


def compiled_softmax(
    logits: Tensor, ids: Tensor, bias: Tensor | None, rule: LogitRule, needs_gradient: bool
) -> Tensor:
    """Makes nothing else of the chunk's size: one kernel reads it, and one writes over it."""
    compiled = _checked(logits.shape[1], logits.dtype, logits.device, bias is not None, rule)
    # For a single row, torch would build anew.
    softmax = eager_softmax if len(logits) == 1 else compiled
    return softmax(logits, ids, bias, rule, needs_gradient)


def _scores(logits: Tensor, bias: Tensor | None, rule: LogitRule) -> tuple[Tensor, Tensor | None]:
    scores = logits.to(torch.float32, copy=True)
    if bias is not None:
        scores += bias
    return scores, rule.apply(scores)


def _read(
    logits: Tensor, ids: Tensor, bias: Tensor | None, rule: LogitRule
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities of the ids, and each row's log-sum-exp."""
    scores, _ = _scores(logits, bias, rule)
    highest = scores.amax(1, keepdim=True)
    log_sums = (scores - highest).exp().sum(1, keepdim=True).log()
    return scores.gather(1, ids) - highest - log_sums, highest + log_sums


def _write_gradient(
    logits: Tensor,
    ids: Tensor,
    log_probs: Tensor,
    log_sums: Tensor,
    bias: Tensor | None,
    rule: LogitRule,
) -> None:
    scores, cap_slope = _scores(logits, bias, rule)
    is_wanted = torch.arange(logits.shape[1], device=logits.device) == ids
    gradient = torch.where(is_wanted, log_probs.expm1(), (scores - log_sums).exp())
    logits.copy_(gradient if cap_slope is None else gradient * cap_slope)


@cache
def _checked(
    vocabulary: int, dtype: torch.dtype, device: torch.device, has_bias: bool, rule: LogitRule
) -> Softmax:
    """Builds both kernels for any number of rows, and compares them with the eager function."""
    read, write_gradient = compiling.build(_read), compiling.build(_write_gradient)

    def softmax(
        logits: Tensor, ids: Tensor, bias: Tensor | None, rule: LogitRule, needs_gradient: bool
    ) -> Tensor:
        logits, ids, bias = map(compiling.with_any_length, (logits, ids, bias))
        log_probs, log_sums = map(compiling.with_any_length, read(logits, ids, bias, rule))
        if needs_gradient:
            write_gradient(logits, ids, log_probs, log_sums, bias, rule)
        return cast(Tensor, log_probs)

    like = torch.empty(0, dtype=dtype, device=device)
    logits = noise((_CHECKED_ROWS, vocabulary), like, 0).mul_(_CHECKED_SPREAD / rule.scale)
    bias = noise((vocabulary,), like, 1).div_(rule.scale) if has_bias else None
    ids = torch.linspace(0, vocabulary - 1, _CHECKED_ROWS, device=device).long()[:, None]
    some = slice(None, None, _CHECKED_ROWS // _COMPARED_ROWS)
    gradient = logits[some].clone()
    log_probs = eager_softmax(gradient, ids[some], bias, rule, needs_gradient=True)
    found = softmax(logits, ids, bias, rule, needs_gradient=True)
    require_close("the compiled softmax", [found[some], logits[some]], [log_probs, gradient])
    return softmax
