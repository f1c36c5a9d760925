"""The Engine on DeepSpeed ZeRO: it loads the model, and makes its passes on all workers."""

import gc
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from itertools import chain, starmap
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from millpond_platform.methods.engine import WeighRow
from millpond_platform.models import layout
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.packing.forest import Example, Floats, Indices, MicroBatch
from millpond_platform.packing.samples import Sample, SampleRequest
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.planning.passes import pack_for, pack_rows_for
from millpond_platform.planning.zero_memory import is_flat_under
from millpond_platform.runs.tensor_files import Streamed, Weights
from millpond_platform.spec.execution import STEP_VERSION, Execution
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.schedule import AdamParams
from millpond_train.engine import deepspeed_internals, zero
from millpond_train.engine.faults import is_out_of_memory
from millpond_train.engine.optimizer import Optimizer
from millpond_train.engine.reference_weights import MovingAverage, ReferenceWeights
from millpond_train.engine.row_groups import RowGroup
from millpond_train.engine.sampling import IsOver, sample_on_all_workers
from millpond_train.engine.teacher import LoadTeacher, Teacher
from millpond_train.engine.trained_state import TrainedState
from millpond_train.engine.trial_passes import try_passes
from millpond_train.model.kept_base import KeptBase
from millpond_train.step.batch import Batch
from millpond_train.step.divergence import Teaching
from millpond_train.step.model import StepModel
from millpond_train.step.passes import WeighPass, add_weighed_gradients, outputs_of
from millpond_train.step.probe import drop_wrong_paths


class DeepSpeedEngine:
    """Trains a plan's weights. Every method is a collective: all workers call it, in one order."""

    def __init__(
        self,
        folder: Path,
        plan: Plan,
        execution: Execution,
        parent: Weights,
        kept: KeptBase | None = None,
        load_teacher: LoadTeacher | None = None,
    ) -> None:
        self._seed, self.rank = plan.optimizer.seed, dist.get_rank()
        self._before_each_pass: Callable[[], None] = lambda: None
        self.heartbeat: Callable[[], None] = lambda: None  # called for each pass
        self._between_tokens: Callable[[], None] = lambda: None
        self.device = torch.device(execution.device)
        if execution.device == "cuda":  # the one that DeepSpeed will choose
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        zero.set_up_deepspeed()
        model = zero.load_model(folder, plan, execution, self.device, parent, kept)
        self.model = model.eval()
        probe = partial(drop_wrong_paths, device=self.device, agreed=_first_error_of_any_worker)
        if execution.zero < 3:
            # Before DeepSpeed, whose backward pass communicates: a kernel that fails to build on
            # one worker would leave the other waiting.
            whole = partial(probe, model.to(self.device), model)
            self.dropped_paths = kept.probe_once(plan, execution, whole) if kept else whole()
        trained = model.trained_parameters().values()
        # An adapter has its layer's precision, and a few models keep some layers in fp32.
        is_alike = all(one.itemsize == execution.value_bytes for one in trained)
        is_flat = is_flat_under(execution.zero, plan) and is_alike
        self._optimizer = Optimizer(model, trained, execution, flat=is_flat)
        if execution.zero == 3:  # only DeepSpeed can run a sharded model
            self.dropped_paths = probe(
                model,
                self._optimizer.forward,
                backward=self._optimizer.backward,
                gathered=partial(deepspeed.zero.GatheredParameters, modifier_rank=0),
            )
        found = {"step_version": STEP_VERSION, "environment": _environment(model, self.device)}
        self.execution = execution.without(self.dropped_paths).model_copy(update=found)
        self._state = TrainedState(model, self._optimizer, self.device)
        self._state.start_from(plan, parent)
        if plan.method_options.kl:
            self._reference = ReferenceWeights(self._optimizer)
        if rate := plan.method_options.teacher_rate:
            self._state.average = MovingAverage(self._optimizer, rate)
        if load_teacher or plan.teaches_itself:
            self._teacher = self._teacher_for(plan, load_teacher)
            self._teacher.require_a_plain_head(self.execution)

    def _teacher_for(self, plan: Plan, load: LoadTeacher | None) -> Teacher:
        if load:
            dtype, agreed = self.model.base.dtype, _first_error_of_any_worker
            return Teacher.of_its_own(load, plan, self.execution, dtype, self.device, agreed)
        weights = self._state.average or ReferenceWeights(self._optimizer)
        return Teacher(plan, self.model, self._optimizer.forward, self.device, weights.swapped_in)

    def release(self) -> None:
        self._optimizer.release()

    def begin_step(self, step: int) -> None:
        """Seeds dropout from the step's number, so that a resumed run draws the same masks."""
        torch.manual_seed(derived_seed("dropout", self._seed, step, self.rank))

    def forward(self, examples: Sequence[Example]) -> list[Floats]:
        return self._outputs(examples, pack_for(self.execution, examples)[self.rank])

    def forward_backward(
        self, examples: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        if [*map(len, weights)] != [example.trained_count for example in examples]:
            raise ValueError("Each example needs one weight for each of its trained tokens.")
        batches, flat = pack_for(self.execution, examples)[self.rank], np.concatenate(weights)
        return self._add_gradients(examples, batches, lambda numbers, _: flat[numbers])

    def forward_rows(self, rows: Sequence[Sequence[Example]]) -> list[list[Floats]]:
        whole, split = RowGroup.by_fit(rows, self.execution)
        outputs = split.by_row(self.forward(split.examples)) if split.rows else {}
        if whole.rows:
            outputs |= whole.by_row(self._outputs(whole.examples, self._passes_of(whole)))
        return [outputs[index] for index in range(len(rows))]

    def forward_backward_rows(
        self, rows: Sequence[Sequence[Example]], weigh: WeighRow
    ) -> list[list[Floats]]:
        whole, split = RowGroup.by_fit(rows, self.execution)
        outputs = split.by_row(self.forward(split.examples)) if split.rows else {}
        if split.rows:
            weights = chain.from_iterable(starmap(weigh, outputs.items()))
            self.forward_backward(split.examples, [*weights])
        if whole.rows:
            weigh_pass = partial(whole.weigh_pass, weigh)
            found = self._add_gradients(whole.examples, self._passes_of(whole), weigh_pass)
            outputs |= whole.by_row(found)
        return [outputs[index] for index in range(len(rows))]

    def divergences(self, examples: Sequence[Example], shown: Sequence[Example]) -> list[Floats]:
        teaching = self._teacher.teaching(shown, self.execution, self._check_pass)
        return self._outputs(examples, pack_for(self.execution, examples)[self.rank], teaching)

    def distill(
        self, examples: Sequence[Example], shown: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        teaching = self._teacher.teaching(shown, self.execution, self.heartbeat)
        batches, flat = pack_for(self.execution, examples)[self.rank], -np.concatenate(weights)
        return self._add_gradients(examples, batches, lambda numbers, _: flat[numbers], teaching)

    def optim_step(self, adam: AdamParams) -> float:
        norm = self._optimizer.step(adam)
        if self._state.average:
            self._state.average.follow()
        return norm

    def sample(
        self, requests: Sequence[SampleRequest], is_over: IsOver | None = None
    ) -> list[Sample]:
        check = self._between_tokens
        return sample_on_all_workers(self.model, self.execution, requests, check, is_over)

    def as_reference(self) -> AbstractContextManager[None]:
        return self._reference.swapped_in()

    @contextmanager
    def checking_tokens(self, check: Callable[[], None]) -> Iterator[None]:
        """Calls `check` between the tokens of `sample`. It may raise, if it does on all workers."""
        before, self._between_tokens = self._between_tokens, check
        try:
            yield
        finally:
            self._between_tokens = before

    @contextmanager
    def checking(self, check: Callable[[], None]) -> Iterator[None]:
        """Calls `check` before each pass of `forward`. It may raise, if it does on all workers."""
        before, self._before_each_pass = self._before_each_pass, check
        try:
            yield
        finally:
            self._before_each_pass = before

    def weights(self) -> Weights:
        return self._state.weights()

    def state(self) -> list[Streamed]:
        return self._state.tensors()

    def set_weights(self, weights: Weights) -> None:
        self._state.set_weights(weights)

    def restore(self, tensors_under: Callable[[str], Iterable[Streamed]], updates: int) -> None:
        self._state.restore(tensors_under, updates)

    @property
    def base_weight_bytes(self) -> int:
        frozen = (weight for weight in self.model.parameters() if not weight.requires_grad)
        return sum(map(deepspeed_internals.held_bytes, frozen))

    def step_down(self, execution: Execution) -> None:
        """Changes to an Execution that differs in its budgets, fast paths or checkpointing."""
        self.execution = execution
        self.model.use(execution.fast_paths)
        if execution.activation_checkpointing:
            self.model.checkpoint_activations()

    def has_room_for(
        self, batches: list[MicroBatch], more_bytes: int, shown: Sequence[MicroBatch] = ()
    ) -> bool:
        """Returns whether every worker can make these passes beside all that a step holds.

        Each makes them alone, so none waits for one that has run out. Nothing is changed.
        A teacher first reads `shown`.
        """
        fault = None
        teach = partial(self._teacher.tried_on, shown, self.execution.zero) if shown else None
        try:
            try_passes(
                self.model, self._optimizer, self.execution, batches, more_bytes, self.device, teach
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fault = "out of memory"
        gc.collect()  # what a pass that broke off still holds
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # NCCL finds its own memory
            torch.cuda.reset_peak_memory_stats(self.device)
        return not _first_error_of_any_worker(fault)

    def _passes_of(self, whole: RowGroup) -> list[MicroBatch]:
        return pack_rows_for(self.execution, [*whole.rows.values()])[self.rank]

    def _check_pass(self) -> None:
        self._before_each_pass()
        self.heartbeat()

    def _outputs(
        self,
        examples: Sequence[Example],
        batches: list[MicroBatch],
        teaching: Teaching | None = None,
    ) -> list[Floats]:
        def checked(batch: Batch) -> Tensor:
            self._check_pass()
            return self._optimizer.forward(batch, teaching)

        counts = [example.trained_count for example in examples]
        self.model.eval()
        with self.model.fast_products():
            outputs = outputs_of(checked, batches, sum(counts), self.device)
        return _of_all_workers(outputs, counts)

    def _add_gradients(
        self,
        examples: Sequence[Example],
        batches: list[MicroBatch],
        weigh: WeighPass,
        teaching: Teaching | None = None,
    ) -> list[Floats]:
        def scaled_up(numbers: Indices, outputs: Tensor) -> Floats:
            self.heartbeat()
            # DeepSpeed averages over the workers, and their shares must add up.
            return weigh(numbers, outputs) * self.execution.workers

        if not self.model.training:
            self.model.train()
        counts, optimizer = [example.trained_count for example in examples], self._optimizer
        forward = partial(optimizer.forward, teaching=teaching)
        with self.model.fast_products():
            outputs = add_weighed_gradients(
                forward, batches, sum(counts), scaled_up, self.device, optimizer.backward
            )
        return _of_all_workers(outputs, counts)


def _of_all_workers(outputs: Tensor, counts: list[int]) -> list[Floats]:
    """Adds up the workers' shares, and splits them by example. This waits for the device."""
    dist.all_reduce(outputs)
    return np.split(outputs.cpu().double().numpy(), np.cumsum(counts)[:-1])


def _first_error_of_any_worker(fault: str | None) -> str | None:
    """Returns the first error of any worker, so that all switch off the same fast paths."""
    faults: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(faults, fault)
    return next(filter(None, faults), None)


def _environment(model: StepModel, device: torch.device) -> dict[str, str]:
    """Returns what a step's bytes depend on, beyond the Execution's own settings."""
    versions = {name: version(name) for name in ("torch", "transformers", "peft", "deepspeed")}
    if FastPath.HYBRID_KERNELS in model.fast_paths and layout.delta_rules(model):
        versions |= {name: version(name) for name in ("fla-core", "triton")}
    if device.type == "cuda":
        return versions | {"processor": torch.cuda.get_device_name(device)}
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return versions | {"processor": f"{name} ({torch.backends.cpu.get_cpu_capability()})"}
