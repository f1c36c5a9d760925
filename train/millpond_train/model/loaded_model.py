"""Loads a pinned base model, for training, chat or merging, and puts adapters on it."""

import hashlib
import uuid
import warnings
import weakref
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, PeftModel, TaskType
from peft.tuners.lora import ParamWrapper
from safetensors import SafetensorError
from safetensors.torch import load

from millpond_platform.chat.inference import Prompter
from millpond_platform.common.errors import CapacityError, FolderError, ModelError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.units import GIB
from millpond_platform.models import layout
from millpond_platform.models.architecture import read_shape
from millpond_platform.models.files import find_model, find_pinned
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.runs import adapter_files
from millpond_platform.runs.adapter_files import only_lora, with_published_names
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.published import PublishedAdapter, read_published
from millpond_platform.runs.tensor_files import Weights
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import BaseModelPin
from millpond_platform.spec.targets import HEADS, Quantised, is_lora
from millpond_train.model.loading import load_base
from millpond_train.model.vocabulary import put_in
from millpond_train.step import experts, nf4
from millpond_train.step.lora import add_adapter, add_parent, load_adapter, lora_config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SHARE_OF_FREE_MEMORY = 0.85  # the rest is for activations, and for whatever else runs here


@dataclass(frozen=True, eq=False)
class TrainedAdapter:
    plan: Plan
    template: str  # empty for a model that has none
    weights: dict[str, torch.Tensor]

    @classmethod
    def at(cls, location: str) -> "TrainedAdapter":
        """Reads the adapter from a run's folder, a downloaded one, or its own."""
        if not isinstance(adapter := read_published(location), PublishedAdapter):
            raise FolderError(f"{location} holds a fully tuned model. Give an adapter.")
        return cls.of(adapter)

    @classmethod
    def of(cls, adapter: PublishedAdapter) -> "TrainedAdapter":
        return cls(adapter.plan, adapter.template, load(adapter.weights))

    @classmethod
    def at_checkpoint(cls, folder: RunFolder, name: str) -> "TrainedAdapter":
        """Returns the adapter that the run would have published, had it ended there."""
        plan = folder.run().plan
        if not (checkpoint := folder.checkpoints(plan).find(name)):
            raise FolderError(f"The checkpoint {name} is gone or damaged. Choose a later one.")
        content = adapter_files.adapter_file(plan, checkpoint.weights(), folder.parent(plan))
        return cls(plan, folder.template(plan), load(content))

    def with_base_at(self, name: str) -> "TrainedAdapter":
        """Points the adapter at a base model that has moved. Its files must be the pinned ones."""
        return TrainedAdapter(self.plan.with_base_named(name), self.template, self.weights)

    @property
    def base_key(self) -> tuple[object, ...]:
        """A key that is equal for the adapters that can share one base model."""
        plan = self.plan
        key = plan.base_model.id, plan.base_model.revision, plan.quantised
        return (*key, self.replacements) if plan.vocabulary else key

    @cached_property
    def replacements(self) -> str | None:
        """Identifies what the adapter puts in place of the base's own weights, if anything."""
        if not self.plan.vocabulary:
            return None
        digest = hashlib.sha256(self.plan.vocabulary.to_json())
        for name in sorted(self.weights.keys() - only_lora(self.weights).keys()):
            digest.update(self.weights[name].numpy().data)
        return digest.hexdigest()

    def prompter(self) -> Prompter:
        return Prompter(self.plan, self.template)

    def load(self, device: torch.device, dtype: torch.dtype) -> "LoadedModel":
        """Loads the base model, on which any adapter with the same key can be attached."""
        return LoadedModel(self.plan, device, dtype)


def native_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_properties(device).major >= 8
    else:
        has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.bfloat16 if has_bf16 else torch.float32


def published_config(model: Any, plan: Plan) -> LoraConfig:
    """Describes the adapter that a plan publishes. `model` has no adapter, and may be empty."""
    lora = plan.published
    config = lora_config(
        model,
        rank=lora.rank,
        alpha=lora.alpha,
        targets=lora.target_modules,
        expert_rank=plan.expert_rank,
        rslora=plan.publishes_rslora,
    )
    config.inference_mode = True
    if plan.heads:
        config.task_type, config.modules_to_save = TaskType.SEQ_CLS, ["score"]
    return config


class SharedBase:
    """One copy of a pinned model, which trained adapters can share."""

    def __init__(
        self,
        pin: BaseModelPin,
        quantised: Quantised,
        device: torch.device,
        dtype: torch.dtype,
        folder: Path | None = None,
        *,
        is_sharded: bool = False,
        towers: bool = False,
    ) -> None:
        """Loads the model from `folder`, or else fetches the pinned files if it would fit."""
        if not nf4.import_bitsandbytes() and quantised.linears:
            raise ModelError(
                "A base model in 4 bits (nf4) needs bitsandbytes. Install it with "
                "`pip install '.[nf4]'`."
            )
        if not folder:
            require_room(pin.id, find_model(pin.id, pin.revision).folder, quantised, device, dtype)
            folder = find_pinned(pin)[0].folder
        self.name, self.folder = pin.id, folder
        try:
            self.base, missing = load_base(
                folder,
                dtype,
                None if is_sharded else device,
                quantised=quantised,
                towers=towers,
            )
        except ImportError as error:
            raise self._error("{model} cannot be loaded here ({error}).", error=error) from None
        except (OSError, SafetensorError) as error:
            message = "The weights of {model} cannot be read ({error}). Fetch them again."
            raise self._error(message, error=error) from None
        if missing and not towers:
            raise self._error(
                "{model} has no weights for {names}, which would be left random. Give {--model} a "
                "whole causal language model.",
                names=", ".join(missing[:3]),
            )
        self.decoder = layout.name_in(self.base, self.base.get_decoder())
        self._adapted: PeftModel | None = None
        self._replacements: str | None = None
        self._names: weakref.WeakKeyDictionary[TrainedAdapter, str] = weakref.WeakKeyDictionary()

    def attach(self, adapter: TrainedAdapter) -> str:
        """Returns the adapter's name on the model, where it stays while anything refers to it."""
        return self._names.get(adapter) or self._attach(adapter)

    def activate(self, adapter: TrainedAdapter) -> PeftModel:
        """Returns the model, with this adapter as its only active one until the next call."""
        name = self.attach(adapter)
        assert self._adapted is not None
        experts.set_grouped(self._adapted, True)
        self._adapted.set_adapter(name)
        return self._adapted

    @cached_property
    def _layout(self) -> Any:
        """An empty copy of the model, which stays without adapters."""
        return layout.empty_model(self.base.config)

    def _error(self, template: str, **values: object) -> ModelError:
        return ModelError(say(template, model=self.name, **values))

    def _attach(self, adapter: TrainedAdapter) -> str:
        name, config = uuid.uuid4().hex, published_config(self._layout, adapter.plan)
        weights = with_published_names(adapter.weights, self.decoder)
        if self._adapted is None:
            put_in(self.base, adapter.plan.vocabulary, weights)
            self._replacements = adapter.replacements
        elif adapter.replacements != self._replacements:
            raise self._error("Adapters with different embeddings cannot share a copy of {model}.")
        if adapter.plan.vocabulary:
            weights = {n: one for n, one in weights.items() if is_lora(n) or n in HEADS}
        try:
            with (
                warnings.catch_warnings(action="ignore"),  # PEFT warns of what it corrects itself
                nf4.showing_whole_shapes(self.base),
            ):
                if self._adapted is None:
                    self._adapted = PeftModel(self.base, config, name)
                else:
                    self._adapted.add_adapter(name, config)
                load_adapter(self._adapted, name, weights)
        except (ValueError, RuntimeError) as error:
            raise self._error(
                "The adapter does not fit {model} ({error!s:.200}). Use the model that it was "
                "trained on.",
                error=error,
            ) from None
        for layer in self.base.modules():
            # PEFT widens adapters to fp32, but the experts' grouped products take only one type.
            if isinstance(layer, ParamWrapper):
                for side in (layer.lora_A, layer.lora_B):
                    side.to(self.base.dtype)
        self._adapted.eval()
        self._adapted.set_adapter(name)
        self._names[adapter] = name
        # An adapter goes once nothing refers to it, so never from under a reply that is using it.
        for unused in self._adapted.peft_config.keys() - set(self._names.values()):
            self._adapted.delete_adapter(unused)
        return name


class LoadedModel(SharedBase):
    """A plan's base model. An adapter trained under nf4 gets the 4-bit one, which it learnt on."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        dtype: torch.dtype,
        folder: Path | None = None,
        **loading: bool,
    ) -> None:
        super().__init__(plan.base_model, plan.quantised, device, dtype, folder, **loading)
        self._plan = plan

    def twin(self, plan: Plan) -> "LoadedModel":
        """Returns this model for another plan. The two share the weights' values, and no more."""
        weights = [*self.base.parameters()]
        scales = [getattr(weight, "quant_state", None) for weight in weights]
        shared = {id(one): copy(one) for one in weights} | {id(one): one for one in scales}
        twin = copy(self)
        twin.base, twin._plan = deepcopy(self.base, shared), plan
        return twin

    def trained_whole(self) -> Any:
        """Returns the model, with the weights frozen that its outputs do not depend on."""
        head = [] if self._plan.heads else [self.base.get_output_embeddings()]
        parts = [self.base.get_decoder(), self.base.get_input_embeddings(), *head]
        used = {weight for part in parts for weight in part.parameters()}
        for weight in set(self.base.parameters()) - used:
            weight.requires_grad_(False)
        return self.base

    def add_trainable_adapter(self, frozen_parent: Weights | None = None) -> PeftModel:
        """Returns the model with the plan's new adapter, and with any frozen parent beside it."""
        plan = self._plan
        try:
            adapted = add_adapter(
                self.base,
                rank=plan.own_lora.rank,
                alpha=plan.own_lora.alpha,
                dropout=plan.own_lora.dropout,
                targets=plan.own_lora.target_modules,
                seed=derived_seed("adapter", plan.optimizer.seed),
                expert_rank=plan.own_ranks.expert,
                rslora=plan.rslora,
            )
        except ValueError as error:
            message = (
                "PEFT cannot adapt this model with these settings ({error}). Start a new run with "
                "other {--target-modules} or no {--dropout}."
            )
            raise RecipeError(say(message, error=error)) from None
        if plan.parent and frozen_parent:
            config = lora_config(
                self._layout,
                rank=plan.parent.rank,
                alpha=plan.parent.rank,  # its scaling is already in its weights
                targets=plan.parent.target_modules,
                expert_rank=plan.parent.expert_rank or plan.own_ranks.expert,
            )
            weights = with_published_names(frozen_parent, self.decoder)
            add_parent(adapted, config, {name: torch.tensor(one) for name, one in weights.items()})
        return adapted


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def require_room(
    name: str, folder: Path, quantised: Quantised, device: torch.device, dtype: torch.dtype
) -> None:
    """Refuses a model that would not fit, since running out would take the service down too."""
    shape = read_shape(name, folder)
    packed = shape.quantised_weights(quantised)
    needed = packed / 2 + (shape.parameters - packed) * dtype.itemsize
    free = free_memory(device)
    if needed > free * _SHARE_OF_FREE_MEMORY:
        raise CapacityError(
            f"{name} needs {needed / _SHARE_OF_FREE_MEMORY / GIB:,.1f} GiB of "
            f"{device.type.upper()} memory, and {free / GIB:,.1f} GiB is free. Load it on a "
            "larger machine."
        )
