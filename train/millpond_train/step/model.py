"""The module that is trained: a model, with any adapter and any reward heads."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from millpond_platform.models.fused_blocks import uses_gelu
from millpond_platform.models.layout import other_media
from millpond_platform.packing.fast_paths import FastPath, usable
from millpond_platform.spec.targets import HEADS, TOKEN_ROWS, VALUE_HEAD
from millpond_train.step import kernels
from millpond_train.step.attention import FOREST_ATTENTION
from millpond_train.step.batch import Batch, Continuation, Forest, Targets, send
from millpond_train.step.block import BlockPass, fused_block
from millpond_train.step.cpu_products import fast_products
from millpond_train.step.divergence import Teaching
from millpond_train.step.gpu_attention import ForestKernel
from millpond_train.step.hybrid_kernels import set_hybrid_kernels
from millpond_train.step.lora import set_fused
from millpond_train.step.loss import ChunkedHead, plain_log_probs
from millpond_train.step.projection import ADAPTER
from millpond_train.step.recurrence import Recurrence
from millpond_train.step.softmax import LogitRule, compiled_softmax, eager_softmax
from millpond_train.step.token_rows import OWN_ROWS


class RewardHead(nn.Linear):
    """A head that starts at zero, and scores in fp32: in bf16, close scores would tie."""

    gain = 1.0

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input.float(), self.weight.float())


class ValueHead(RewardHead):
    """PPO's head. Its weight counts `gain` times, so Adam moves it as at a rate of its own."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.float()
        return nn.functional.linear(input.float(), weight + (self.gain - 1) * weight.detach())


class StepModel(nn.Module):
    """Takes a micro-batch and gives an output for each trained token, by the chosen fast paths.

    That is its log-probability at the temperature, or with `heads`, a row of their scores for the
    token before it. With a `value_gain`, it is a row of the log-probability and PPO's value.
    """

    def __init__(
        self,
        adapted: PeftModel | PreTrainedModel,
        fast_paths: Collection[FastPath],
        heads: Sequence[str] = (),
        temperature: float = 1,
        value_gain: float = 0,
    ) -> None:
        super().__init__()
        self.adapted, self._head_names = adapted, heads
        self._plain_attention = self.base.config.get_text_config()._attn_implementation
        self.logit_rule = LogitRule.of(self.base.config, temperature)
        self.temperature = temperature
        self._is_gelu = uses_gelu(self.base.config.get_text_config())
        head = self.base.get_output_embeddings()
        if type(head) is nn.Linear:
            head.__class__ = ChunkedHead
        like = {"dtype": self.base.dtype, "device": self.base.device}
        self.heads = nn.ModuleList(
            RewardHead(head.in_features, HEADS[name], bias=False, **like) for name in heads
        )
        self._has_values = bool(value_gain)
        if value_gain:
            values = ValueHead(head.in_features, 1, bias=False, **like)
            values.gain, self._head_names = value_gain, [VALUE_HEAD]
            self.heads.append(values)
        layers = self.base.get_decoder().modules()
        self.blocks = [one for one in layers if isinstance(one, GradientCheckpointingLayer)]
        self._checkpoints_activations = False
        self._recurrence = Recurrence(self.base)
        self.use(fast_paths)
        self.train()

    @property
    def base(self) -> Any:
        return (
            self.adapted.get_base_model() if isinstance(self.adapted, PeftModel) else self.adapted
        )

    def use(self, fast_paths: Collection[FastPath]) -> None:
        self.fast_paths = frozenset(usable(fast_paths))
        set_fused(self.adapted, FastPath.FUSED_LORA in fast_paths)
        set_hybrid_kernels(self.base, FastPath.HYBRID_KERNELS in self.fast_paths)
        # cuDNN's attention builds a plan for each new length, and nearly every length is new.
        torch.backends.cuda.enable_cudnn_sdp(not fast_paths)
        forest = FastPath.FOREST in fast_paths
        self._recurrence.use(forest=forest, kernel=FastPath.HYBRID_KERNELS in self.fast_paths)
        text = self.base.get_decoder() if other_media(self.base) else self.base
        text.set_attn_implementation(FOREST_ATTENTION if forest else self._plain_attention)
        for block in self.blocks:
            vars(block).pop("forward", None)
            if FastPath.FUSED_BLOCK in self.fast_paths:
                block.forward = partial(fused_block, block)
            if self._checkpoints_activations:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    @contextmanager
    def using(self, fast_paths: Collection[FastPath]) -> Iterator[None]:
        before = self.fast_paths
        self.use(fast_paths)
        try:
            yield
        finally:
            self.use(before)

    def fast_products(self) -> AbstractContextManager[None]:
        """Speeds up the passes within it, if they are in fp32 on a CPU where that is possible."""
        if not self.fast_paths or self.base.dtype != torch.float32:
            return nullcontext()
        return fast_products(self.base.device, torch.float32)

    def train(self, mode: bool = True) -> Self:
        """Switches LoRA's dropout on or off. The frozen model's own stays off."""
        super().train(False)
        self.training = mode
        for layer in self.modules():
            if isinstance(layer, lora.LoraLayer):
                layer.lora_dropout.train(mode)
        return self

    def checkpoint_activations(self) -> None:
        """Keeps only each block's input, and computes the block again for the backward pass."""
        self._checkpoints_activations = True
        self.use(self.fast_paths)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Returns the trained parameters. An adapter's have the names of a PEFT adapter file."""
        own = {
            name.replace(f".{ADAPTER}.", ".").replace(OWN_ROWS, TOKEN_ROWS): parameter
            for name, parameter in self.adapted.named_parameters()
            if parameter.requires_grad
        }
        return own | dict(zip(self._head_names, self.heads.parameters(), strict=True))

    def forward(
        self, batch: Batch, teaching: Teaching | None = None, *, wants_states: bool = False
    ) -> Tensor:
        """With `teaching`, an output is a divergence. `wants_states` gives what the head reads."""
        targets, paths = batch.targets, self.fast_paths
        if teaching:
            numbers = send(targets.numbers, batch.tokens.device)
            teaching = replace(teaching, states=teaching.states[numbers])
        wanted = targets.places if FastPath.CHUNKED_LOSS in paths else None
        inputs = self._inputs(batch.tokens, batch.forest, wanted)
        has_logits = not wants_states and (self._has_values or not self.heads)
        if has_logits and FastPath.CHUNKED_LOSS not in paths:
            return self._from_all_logits(inputs, targets, teaching)
        hidden: Tensor = _without_head(self.base)(**inputs).last_hidden_state.flatten(0, 1)
        if not {FastPath.FUSED_BLOCK, FastPath.CHUNKED_LOSS} <= paths:
            hidden = hidden.index_select(0, targets.places)
        if wants_states:
            return hidden[targets.rows]
        scores = [head(hidden)[targets.rows] for head in self.heads]
        if not has_logits:
            return torch.cat(scores, 1)
        softmax = compiled_softmax if FastPath.COMPILED_LOSS in paths else eager_softmax
        head, read = self.base.get_output_embeddings(), hidden[targets.rows] if teaching else hidden
        outputs: Tensor = head(read, targets, self.logit_rule, softmax, teaching)
        return torch.column_stack([outputs, *scores]) if scores else outputs

    def _from_all_logits(
        self, inputs: dict[str, Any], targets: Targets, teaching: Teaching | None
    ) -> Tensor:
        read: list[Tensor] = []
        head, places = self.base.get_output_embeddings(), targets.places[targets.rows]
        with head.register_forward_pre_hook(lambda _, given: read.append(given[0])):
            logits = self.base(**inputs).logits
        if teaching:
            teachers = teaching.logits(teaching.states)
            return teaching.between(logits.flatten(0, 1)[places], LogitRule(1, None), teachers)
        log_probs = plain_log_probs(logits, targets, self.temperature)
        values = [head(read[0].flatten(0, 1)[places]) for head in self.heads]
        return torch.column_stack([log_probs, *values]) if values else log_probs

    def logits(
        self, tokens: Tensor, forest: Forest | Continuation, places: Tensor | None = None
    ) -> Tensor:
        """Returns a row of the model's own logits for each of these places, or for every token."""
        inputs, base = self._inputs(tokens, forest, places), self.base
        is_selected = places is None or FastPath.FUSED_BLOCK in self.fast_paths
        if not is_selected and "logits_to_keep" in inspect.signature(base.forward).parameters:
            inputs["logits_to_keep"], is_selected = places, True
        logits: Tensor = base(**inputs).logits[0]
        return logits if is_selected else logits[places]

    def _inputs(
        self, tokens: Tensor, forest: Forest | Continuation | None, wanted: Tensor | None
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        paths = self.fast_paths
        if forest is None:
            return inputs
        if FastPath.KERNEL_ATTENTION in paths and isinstance(forest, Forest):
            forest = replace(forest, kernel=ForestKernel(forest))
        if FastPath.FUSED_BLOCK in paths:
            inputs["block_pass"] = BlockPass(
                kernels=kernels.compiled() if FastPath.COMPILED_BLOCK in paths else kernels.EAGER,
                is_gelu=self._is_gelu,
                last_block=self.blocks[-1],
                wanted_places=wanted,
            )
        return inputs | {
            "position_ids": forest.depths,
            "forest": forest,
            # Without a mask, transformers takes each jump in depth for a new sequence.
            "attention_mask": torch.ones_like(tokens),
            **self._recurrence.inputs(forest),
        }


def _without_head(model: Any) -> Any:
    """Returns the model without its head. For some, `base_model` is the whole model again."""
    parts = (part for part in model.children() if isinstance(part, PreTrainedModel))
    if (body := next(parts, None)) is None:
        return model.base_model
    return _without_head(body) if body.can_generate() else body
