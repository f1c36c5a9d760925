"""A distillation's teacher: another model, or the student with other weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from millpond_platform.common.errors import ModelError
from millpond_platform.packing.forest import Example, MicroBatch
from millpond_platform.planning.passes import pack_for, teachers_execution
from millpond_platform.planning.teaching_memory import taught_tokens
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan
from millpond_train.engine import deepspeed_internals
from millpond_train.step.batch import Batch, on_device
from millpond_train.step.divergence import Teaching
from millpond_train.step.loss import ChunkedHead
from millpond_train.step.model import StepModel
from millpond_train.step.passes import outputs_of
from millpond_train.step.probe import LOSS_TOLERANCE, drop_wrong_paths

# Gives a teacher's model, with any adapter under the name that a trained one has.
LoadTeacher = Callable[[torch.device, torch.dtype], Any]

_CHECKED_TOKENS = 16


@dataclass(frozen=True)
class Teacher:
    """Every method is a collective."""

    plan: Plan
    model: StepModel
    forward: Callable[..., Tensor]
    device: torch.device
    swapped_in: Callable[[], AbstractContextManager[None]] = nullcontext

    @classmethod
    def of_its_own(
        cls,
        load: LoadTeacher,
        plan: Plan,
        execution: Execution,
        dtype: torch.dtype,
        device: torch.device,
        agreed: Callable[[str | None], str | None],
    ) -> "Teacher":
        """Loads another model, of which each worker holds the whole."""
        loaded = load(device, dtype).requires_grad_(False)
        model = StepModel(loaded, teachers_execution(plan, execution).fast_paths).eval()
        model.base.enable_input_require_grads()  # for the probe, which also goes backward
        drop_wrong_paths(model, model, device, agreed)
        model.base.disable_input_require_grads()
        return cls(plan, model, model, device)

    def teaching(
        self, examples: Sequence[Example], execution: Execution, before_pass: Callable[[], None]
    ) -> Teaching:
        """Reads the examples, and returns what gives its logits at each trained token."""
        with self.swapped_in():
            states = self._outputs(examples, execution, before_pass, wants_states=True)
            weight, bias = self._head(states)
        return Teaching(states, weight, bias, self.model.logit_rule, self.plan.divergence)

    def tried_on(self, batches: Sequence[MicroBatch], zero: int) -> Teaching:
        """Takes the memory of `teaching` in a step whose replies are all at the limit, alone."""
        base = self.model.base
        size = taught_tokens(self.plan), base.get_output_embeddings().in_features
        states = torch.zeros(size, dtype=base.dtype, device=self.device)
        with self.model.eval().fast_products(), torch.no_grad():
            for batch in on_device(batches, self.device):
                self.model(batch, wants_states=True)
        torch.cat([states, states])  # as they are joined, and put in order
        weight, bias = self._head(states)
        if zero == 3 and not self.plan.teacher:  # in a trial, its shards pass for whole weights
            weight = weight.clone()
        return Teaching(states, weight, bias, self.model.logit_rule, self.plan.divergence)

    def require_a_plain_head(self, execution: Execution) -> None:
        """Refuses a model whose logits cannot be made from its last hidden states."""
        tokens = np.arange(_CHECKED_TOKENS, dtype=np.int32)
        examples = [Example(tokens, tokens > 0)]
        with self.model.using(()):  # for both, or the fast paths' rounding would count as a fault
            taught = self.teaching(examples, execution, lambda: None)
            with self.swapped_in():
                expected = self._outputs(examples, execution, lambda: None, wants_states=False)
        found = taught.rule.of_logits(taught.logits(taught.states).float()).log_softmax(1)
        gap = (found.diagonal(1) - expected).abs().mean()
        if not gap <= LOSS_TOLERANCE[self.model.base.dtype]:
            raise ModelError(
                "The teacher's architecture makes its logits in a way that Millpond cannot repeat "
                "from its hidden states. Use a model of another family."
            )

    def _outputs(
        self,
        examples: Sequence[Example],
        execution: Execution,
        before_pass: Callable[[], None],
        *,
        wants_states: bool,
    ) -> Tensor:
        # A student's head may have spare rows that the teacher's lacks, and may have sampled one.
        last = self.model.base.get_input_embeddings().num_embeddings - 1
        known = [Example(np.minimum(one.tokens, last), one.trained) for one in examples]
        own = execution.model_copy(update={"fast_paths": tuple(self.model.fast_paths)})
        forward = partial(self.forward, wants_states=wants_states)

        def checked(batch: Batch) -> Tensor:
            before_pass()
            return forward(batch)

        count = sum(one.trained_count for one in examples)
        with self.model.eval().fast_products():
            outputs = outputs_of(checked, pack_for(own, known)[dist.get_rank()], count, self.device)
        dist.all_reduce(outputs)
        return outputs

    @torch.no_grad()
    def _head(self, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the head's weight and bias, as a copy if they will not stay as they are."""
        head = self.model.base.get_output_embeddings()
        own = [*head.parameters()]
        is_whole = not any(map(deepspeed_internals.is_sharded, own))
        is_plain = isinstance(head, ChunkedHead) and len(own) == 1 + (head.bias is not None)
        if is_whole and is_plain:
            kept = torch.clone if head.weight.requires_grad else torch.detach
            return kept(head.weight), None if head.bias is None else kept(head.bias)
        # With an adapter, trained rows or shards it is still affine, so one call tells all of it.
        width = states.shape[1]
        columns = head(torch.eye(width + 1, width, dtype=states.dtype, device=states.device))
        return columns[:-1].sub_(columns[-1]).T, columns[-1]
