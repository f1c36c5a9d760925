"""Times a run's passes on the CPU with the step's own code, on a few blocks of random weights.

Each block's time is taken apart from the rest, and counts for the blocks of its kind that are
left out. The first and the last stand only for themselves, since they skip some work.
"""

import copy
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from millpond_platform.common.units import GIB
from millpond_platform.models import layout
from millpond_platform.packing.samples import SampleRequest
from millpond_platform.planning.rehearsal import (
    COPIED_BYTES,
    DECODING_PASSES,
    Rehearsal,
    Round,
    Times,
)
from millpond_train.engine.flat_weights import FlatWeights
from millpond_train.engine.sampling import sample_on_all_workers
from millpond_train.model.loaded_model import DTYPES
from millpond_train.step.lora import add_adapter
from millpond_train.step.model import StepModel
from millpond_train.step.passes import add_gradients, outputs_of

_MAX_VOCABULARY = 1 << 16  # the head's time grows in proportion to it
_MAX_WEIGHT_BYTES = 2 * GIB
_SECONDS_OF_TRAINING, _SECONDS_OF_FORWARD, _SECONDS_OF_COPYING = 1.0, 0.3, 0.1
_MAX_REPEATS = 7
# Of the time that a pass takes. A thread that ran for less has had to wait for other programs.
_MIN_SHARE_RUNNING = 0.75


class UntimedError(Exception):
    """Says why no times can be given."""


class Lap(NamedTuple):
    seconds: float  # that the whole model would have taken
    share_running: float


class Stopwatch:
    """Counts a module's time, forward and backward, as many times as `counts` says."""

    def __init__(
        self, counts: dict[nn.Module, float], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._clock = clock
        self._count, self._seconds = 1.0, 0.0
        self._began = self._switched = clock()
        self._ran = time.thread_time()
        for module, count in counts.items():
            module.register_forward_pre_hook(partial(self._switch, count))
            module.register_forward_hook(partial(self._leave, count))

    def lap(self) -> Lap:
        """Returns the time since the last call."""
        self._switch(1)
        ran = time.thread_time()
        lap = Lap(self._seconds, (ran - self._ran) / max(self._switched - self._began, 1e-9))
        self._seconds, self._began, self._ran = 0, self._switched, ran
        return lap

    def _leave(self, count: float, _: nn.Module, __: object, output: Any) -> None:
        self._switch(1)
        hidden: Tensor = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:  # its backward pass lasts until that of the module before it
            hidden.register_hook(partial(self._switch, count))

    def _switch(self, count: float, *_: object) -> None:
        now = self._clock()
        self._seconds += self._count * (now - self._switched)
        self._count, self._switched = count, now


def rehearse(rehearsal: Rehearsal) -> Times:
    torch.set_num_threads(rehearsal.execution.threads)
    model, counts = shortened_model(rehearsal)
    watch, device = Stopwatch(counts), model.base.device
    vocabulary = model.base.get_input_embeddings().num_embeddings
    batches = [
        replace(one, tokens=one.tokens % vocabulary, targets=one.targets % vocabulary)
        for one in rehearsal.batches
    ]
    count = 1 + max(int(one.numbers.max(initial=0)) for one in batches)
    scores = (sum(map(len, model.heads.parameters())),) if model.heads else ()
    weights = np.full((count, *scores), 1 / count)
    backward: Callable[[Tensor], object] = Tensor.backward
    if not rehearsal.plan.is_full:
        backward = FlatWeights(model.trained_parameters().values()).add_gradient_of

    def train() -> None:
        add_gradients(model, batches, weights, device, backward)
        model.zero_grad()

    with model.fast_products():
        train()  # the first pass finds its memory, and builds the products' kernels
        training = _usual(_repeated(train, watch, _SECONDS_OF_TRAINING))
        evaluate = partial(outputs_of, model.eval(), batches, count, device)
        forward = _usual(_repeated(evaluate, watch, _SECONDS_OF_FORWARD))
    return Times(
        training=training,
        forward=forward,
        decoding=tuple(_usual(_decoded(model, rehearsal, one, watch)) for one in rehearsal.rounds),
        copying=_usual(_copied(watch)),
    )


def shortened_model(rehearsal: Rehearsal) -> tuple[StepModel, dict[nn.Module, float]]:
    """Returns the model's first blocks as they are trained, and what its parts stand for."""
    plan, execution = rehearsal.plan, rehearsal.execution
    whole, dtype = layout.read_config(rehearsal.folder), DTYPES[execution.precision]
    kinds = _kinds_of_blocks(layout.empty_model(whole))
    inner = kinds[1:-1]
    kept = min(len(kinds), 3 + max(map(inner.index, inner), default=0))
    config = _shortened(whole.get_text_config(), kept)
    size = layout.empty_model(config).num_parameters() * dtype.itemsize * (1 + plan.is_full)
    if not kinds or size > _MAX_WEIGHT_BYTES:
        raise UntimedError("Its blocks cannot be told apart, or are too large.")
    adapted = layout.auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
    if not plan.is_full:
        adapted = add_adapter(
            adapted,
            rank=plan.published.rank,
            alpha=plan.published.alpha,
            dropout=plan.own_lora.dropout,
            targets=plan.published.target_modules,
            seed=0,
            expert_rank=plan.expert_rank,
        )
        if plan.vocabulary and plan.vocabulary.trains_whole_head:
            adapted.get_output_embeddings().requires_grad_(True)
    model = StepModel(adapted, execution.fast_paths, plan.heads, plan.loss_temperature)
    if execution.activation_checkpointing:
        model.checkpoint_activations()
    wanted, present = Counter(inner), Counter(kinds[1 : kept - 1])
    counts: dict[nn.Module, float] = dict.fromkeys(model.blocks, 1)
    for block, kind in zip(model.blocks[1:-1], inner, strict=False):
        counts[block] = wanted[kind] / present[kind]
    head = model.base.get_output_embeddings()
    return model, counts | {head: whole.get_text_config().vocab_size / config.vocab_size}


def _kinds_of_blocks(model: Any) -> list[Hashable]:
    decoder = model.get_decoder()
    blocks = [one for one in decoder.modules() if isinstance(one, GradientCheckpointingLayer)]
    types = getattr(decoder.config, "layer_types", None) or [None] * len(blocks)
    return [
        (kind, *(weight.shape for weight in block.parameters()))
        for kind, block in zip(types, blocks, strict=True)
    ]


def _shortened(text: Any, blocks: int) -> Any:
    config = copy.deepcopy(text)
    for name, value in vars(text).items():
        if isinstance(value, list) and len(value) == text.num_hidden_layers:
            setattr(config, name, value[:blocks])
    config.num_hidden_layers, config.pad_token_id = blocks, None
    config.vocab_size = min(text.vocab_size, _MAX_VOCABULARY)
    return config


def _repeated(work: Callable[[], object], watch: Stopwatch, seconds: float) -> list[Lap]:
    laps: list[Lap] = []
    until = time.perf_counter() + seconds
    watch.lap()
    while not laps or (time.perf_counter() < until and len(laps) < _MAX_REPEATS):
        work()
        laps.append(watch.lap())
    return laps


def _decoded(model: StepModel, rehearsal: Rehearsal, round_: Round, watch: Stopwatch) -> list[Lap]:
    vocabulary = model.base.get_input_embeddings().num_embeddings
    temperature = rehearsal.plan.method_options.temperature * rehearsal.plan.samples
    requests = [
        SampleRequest(
            prompt % vocabulary, DECODING_PASSES + 1, (), temperature=temperature, seed=seed
        )
        for prompt in round_.prompts
        for seed in range(round_.members)
    ]
    alone, laps = rehearsal.execution.model_copy(update={"workers": 1}), []
    sample_on_all_workers(model, alone, requests, lambda: laps.append(watch.lap()), None)
    return laps[2 - DECODING_PASSES :]  # before those it read the prompts, and built kernels


def _copied(watch: Stopwatch) -> list[Lap]:
    source, target = torch.ones(2, COPIED_BYTES // 4)
    return _repeated(partial(torch.mul, source, 2, out=target), watch, _SECONDS_OF_COPYING)


def _usual(laps: list[Lap]) -> float:
    if not (quiet := [lap.seconds for lap in laps if lap.share_running >= _MIN_SHARE_RUNNING]):
        raise UntimedError("The machine is busy.")
    return median(quiet)
