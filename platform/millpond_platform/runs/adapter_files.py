"""Reads a parent adapter, and joins it with the adapter that was trained on top of it.

The parent is kept with its scaling folded into B, so that B @ A is all that it adds to a weight.
"""

import json
import math
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt
from safetensors import SafetensorError
from safetensors.numpy import save

from millpond_platform.common.documents import Document
from millpond_platform.common.errors import ParentError
from millpond_platform.common.hashes import sha256
from millpond_platform.common.messages import say
from millpond_platform.models.shape import ModelShape
from millpond_platform.results.adapter import (
    BUCKET_HEAD_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG,
    PLAN_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    VALUE_HEAD_FILE,
    WEIGHTS_FILE,
    Folder,
    targets_of,
    unreadable_parent,
)
from millpond_platform.runs.replaced_weights import NOTHING_REPLACED, Replaced, read_replaced
from millpond_platform.runs.tensor_files import Weights, load_in_fp32
from millpond_platform.spec.plan import Parent, Plan
from millpond_platform.spec.recipe import MAX_RANK, Lora, Recipe
from millpond_platform.spec.run_options import AdapterMode
from millpond_platform.spec.targets import (
    BUCKET_HEAD,
    DOWN,
    EXPERTS,
    HEADS,
    INNER_LAYER,
    PEFT_PREFIX,
    UP,
    VALUE_HEAD,
    Ranks,
    is_lora,
    is_of_experts,
    is_target,
    layer_of,
)

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
_NOT_PLAIN = ("use_dora", "alora_invocation_tokens")

_TEXT_ONLY_DECODER = "model"
_Value = TypeVar("_Value")


class Setup(Document):
    """How an adapter was prompted and trained, as far as its folder says."""

    template: str | None
    template_hash: str | None
    variables: dict[str, Any]
    stop_ids: tuple[NonNegativeInt, ...]
    quantize: Literal["nf4"] | None


class TunedBase(NamedTuple):
    """A fully tuned model, which takes the place of the model that a recipe names."""

    name: str
    location: str
    revision: str


class Adapter(NamedTuple):
    weights: Weights  # empty if the parent is a whole model
    rank: int
    expert_rank: int
    base_revision: str | None
    setup: Setup
    heads: Weights  # of a reward model
    base: TunedBase | None = None
    replaced: Replaced = NOTHING_REPLACED
    value_head: Weights | None = None  # PPO's

    @property
    def targets(self) -> tuple[str, ...]:
        return targets_of(self.weights)


def read_folder(folder: Folder) -> Adapter:
    def content_of(name: str) -> bytes | None:
        if not folder.exists(name):
            return None
        with folder.open(name) as file:
            return file.read()

    return _read(content_of)


def read_archive(path: Path) -> Adapter:
    def member(name: str) -> bytes | None:
        with tarfile.open(path, "r:") as archive, suppress(KeyError):
            entry = archive.getmember(f"adapter/{name}")
            file = archive.extractfile(entry) if entry.isfile() else None
            return file.read() if file else None
        return None

    return _read(member)


def as_parent(
    adapter: Adapter, recipe: Recipe, shape: ModelShape, base_revision: str, replaced: Weights
) -> tuple[Parent | None, bytes | None]:
    """Returns the plan's record of a parent and its weights, if training can start from it.

    `replaced` is what the run takes from it for the base's own weights.
    """
    if adapter.base_revision not in (None, base_revision):
        raise ParentError(
            f"The parent was trained on revision {adapter.base_revision} of its model, and this "
            f"stage's is {base_revision}. Give the parent's model and revision."
        )
    if recipe.method == "reward_model":
        adapter = _without_layer(adapter, shape.head.name)  # which its scores do not pass through
    weights = with_published_names(adapter.weights, shape.decoder)
    _check_shapes(weights, Ranks(adapter.rank, adapter.expert_rank), shape)
    heads = adapter.heads | ((recipe.method == "ppo" and adapter.value_head) or {})
    _check_heads(heads, recipe, shape)
    mode: AdapterMode = "sequential_merge"  # full tuning adds the parent to the model's weights
    if not weights:
        if recipe.millpond.adapter_mode:
            message = "The parent is a whole model, and has no adapter. Leave {--adapter-mode} out."
            raise ParentError(say(message))
        if not heads:
            return None, None
        mode = mode if recipe.is_full else "shared"  # in which no ranks are frozen
    elif not recipe.is_full:
        mode = recipe.millpond.adapter_mode or "residual_append"
        if not recipe.millpond.evaluate:  # whose new ranks stay at zero, and are never published
            _check_mode(adapter, mode, recipe.lora)
    content = save(weights | heads | replaced)
    parent = Parent(
        sha256=sha256(content),
        mode=mode,
        rank=adapter.rank,
        target_modules=adapter.targets,
        expert_rank=adapter.expert_rank if EXPERTS in adapter.targets else 0,
    )
    return parent, content


def _without_layer(adapter: Adapter, layer: str) -> Adapter:
    kept = {name: one for name, one in adapter.weights.items() if layer_of(name) != layer}
    return adapter._replace(weights=kept)


def _check_heads(heads: Weights, recipe: Recipe, shape: ModelShape) -> None:
    if heads.keys() - {VALUE_HEAD} and recipe.method != "reward_model":
        raise ParentError(
            say(
                "The parent is a reward model, which scores replies and cannot write them. Give "
                "{--method} reward_model, or another parent."
            )
        )
    if any(one.shape != (HEADS[name], shape.head.inputs) for name, one in heads.items()):
        raise ParentError("The parent's head does not give one score for this model's replies.")


def _check_mode(adapter: Adapter, mode: AdapterMode, lora: Lora) -> None:
    if mode != "residual_append" and lora.rank != adapter.rank:
        message = "The mode {mode} keeps the parent's rank. Give {--rank} {rank}."
        raise ParentError(say(message, mode=mode, rank=adapter.rank))
    if mode != "shared" and adapter.rank + lora.rank > MAX_RANK:
        message = (
            "The parent's rank of {old} and the new {new} add up to over {most}. Lower {--rank} "
            "under residual_append, or use {--adapter-mode} shared."
        )
        raise ParentError(say(message, old=adapter.rank, new=lora.rank, most=MAX_RANK))
    layers = map(layer_of, adapter.weights)
    if mode == "shared" and not all(is_target(layer, lora.target_modules) for layer in layers):
        message = "The mode shared trains the parent's layers. Give {--target-modules} {targets}."
        raise ParentError(say(message, targets=",".join(adapter.targets)))


def only_lora(weights: Mapping[str, _Value]) -> dict[str, _Value]:
    return {name: one for name, one in weights.items() if is_lora(name)}


def adapter_file(plan: Plan, own: Weights, parent: Weights) -> bytes:
    """Returns the weights file to publish, from the trained weights and any frozen parent."""
    apart = (BUCKET_HEAD, VALUE_HEAD)  # PEFT has no place for them
    others = {name: one for name, one in own.items() if not is_lora(name) and name not in apart}
    if (vocabulary := plan.vocabulary) and vocabulary.tied_head and vocabulary.trains_whole_head:
        shared = own[f"{PEFT_PREFIX}{vocabulary.matrices[0]}.weight"]
        others[f"{PEFT_PREFIX}{vocabulary.tied_head}.weight"] = shared  # PEFT looks for both
    own = only_lora(own)
    if plan.frozen_ranks.linear:
        parent = with_published_names(only_lora(parent), decoder_in(own))
        sides = [(parent, plan.frozen_ranks), (scaled(own, plan.scaling), plan.own_ranks)]
        own = _joined(sides, plan.experts.count if plan.experts else 1)
    return save(own | others, metadata={"format": "pt"})


def _read(content_of: Callable[[str], bytes | None]) -> Adapter:
    def document(name: str) -> Any:
        return json.loads(content_of(name) or b"{}")

    try:
        config, plan = document(CONFIG_FILE), document(PLAN_FILE) or {}
        weights = load_in_fp32(content_of(WEIGHTS_FILE) or b"")
        for head in filter(None, map(content_of, (BUCKET_HEAD_FILE, VALUE_HEAD_FILE))):
            weights |= load_in_fp32(head)
        others = {n: one for n, one in weights.items() if not is_lora(n) and n not in HEADS}
        replaced = read_replaced(others, config, plan, document)
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
        expert_rank = _expert_rank(config)
        alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
        revision = plan["baseModel"]["revision"] if plan else None
        weights = scaled(weights, alpha / rank)
    except (*_MALFORMED, OSError, SafetensorError, tarfile.TarError) as error:
        raise unreadable_parent(error) from None
    for key in filter(config.get, _NOT_PLAIN):
        raise ParentError(f"The parent uses {key}. Only a plain LoRA can be continued.")
    if not only_lora(weights) or not all(np.isfinite(one).all() for one in weights.values()):
        raise ParentError("The parent's weights are missing or not finite. Choose another.")
    heads = {name: weights[name] for name in HEADS if name in weights}
    values = {VALUE_HEAD: heads.pop(VALUE_HEAD)} if VALUE_HEAD in heads else None
    setup, lora = _read_setup(content_of, plan), only_lora(weights)
    return Adapter(lora, rank, expert_rank, revision, setup, heads, None, replaced, values)


def _read_setup(content_of: Callable[[str], bytes | None], plan: dict[str, Any]) -> Setup:
    """Reads the set-up from the plan or, for another trainer's adapter, the tokenizer files."""

    def value(file: str, key: str) -> Any:
        return json.loads(content_of(file) or b"{}").get(key)

    try:
        template: Any = (content_of(TEMPLATE_FILE) or b"").decode("utf-8-sig")
        template = template or value(TOKENIZER_CONFIG, "chat_template")
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}.get("default")
        stop_ids = plan.get("stopTokenIds") or value(GENERATION_CONFIG, "eos_token_id")
        setup = Setup(
            template=template or None,
            template_hash=plan["baseModel"].get("chatTemplateHash") if plan else None,
            variables=plan.get("templateKwargs", {}),
            stop_ids=(stop_ids,) if isinstance(stop_ids, int) else stop_ids or (),
            quantize=plan.get("quantize"),
        )
        setup.to_json()  # which refuses half of a character
    except (*_MALFORMED, OSError) as error:
        raise ParentError(
            f"The parent's chat template or stop tokens cannot be read ({type(error).__name__}). "
            f"Restore its {TEMPLATE_FILE}, {TOKENIZER_CONFIG}, {GENERATION_CONFIG} and "
            f"{PLAN_FILE}."
        ) from None
    return setup


def _expert_rank(config: dict[str, Any]) -> int:
    """Returns the experts' rank, which may differ if their scaling is the other layers'."""
    ranks, alphas = (config.get(key) or {} for key in ("rank_pattern", "alpha_pattern"))
    if not ranks and not alphas:
        return int(config["r"])
    rank, power = max(ranks.values(), default=0), 0.5 if config.get("use_rslora") else 1
    alpha = config["lora_alpha"] * (rank / config["r"]) ** power
    is_plain = all(
        name.startswith(f"{EXPERTS}.")
        and ranks.get(name) == rank
        and math.isclose(alphas.get(name, config["lora_alpha"]), alpha)
        for name in ranks | alphas
    )
    if not is_plain:
        key = "rank_pattern" if ranks else "alpha_pattern"
        raise ParentError(f"The parent uses {key}. Only a plain LoRA can be continued.")
    return int(rank)


def _check_shapes(weights: Weights, ranks: Ranks, shape: ModelShape) -> None:
    layers = set(map(layer_of, weights))
    sizes = _expected_sizes(shape, ranks)
    expected = {name: size for name, size in sizes.items() if layer_of(name) in layers}
    found = {name: one.shape for name, one in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            message = (
                "The parent's {name:.200} does not fit this model as a plain LoRA of rank {rank}. "
                "Give {--model} the one that the parent was trained on."
            )
            raise ParentError(say(message, name=name, rank=ranks.of(name)))


def by_rank(name: str, weight: Any, experts: int) -> Any:
    """Views a weight with three axes, of which the second is the rank."""
    count = experts if is_of_experts(name) else 1
    rows, columns = weight.shape
    if name.endswith(UP):
        return weight.reshape(rows, columns // count, count)
    return weight.reshape(count, rows // count, columns)


def scaled(weights: Weights, factor: float) -> Weights:
    return {name: one * factor if name.endswith(UP) else one for name, one in weights.items()}


def _joined(sides: Sequence[tuple[Weights, Ranks]], experts: int) -> Weights:
    """Joins adapters along the rank. A layer that one of them lacks counts as zeros."""

    def join(name: str, like: NDArray[np.float32]) -> NDArray[np.float32]:
        first, _, last = by_rank(name, like, experts).shape
        parts = [
            by_rank(name, side[name], experts)
            if name in side
            else np.zeros((first, ranks.of(name), last), np.float32)
            for side, ranks in sides
        ]
        return np.concatenate(parts, 1).reshape((first, -1) if name.endswith(UP) else (-1, last))

    layers = {name: one for side, _ in sides for name, one in side.items()}
    return {name: join(name, like) for name, like in layers.items()}


def _expected_sizes(shape: ModelShape, ranks: Ranks) -> dict[str, tuple[int, int]]:
    """Returns the size of every weight that an adapter for this model may have."""
    heads = () if shape.head_is_tied else (shape.head,)
    layers = [(one.name, one.inputs, one.outputs, ranks.linear) for one in (*shape.linears, *heads)]
    layers += [
        (one.layer + INNER_LAYER * (one.name != "down_proj"), one.inputs, one.outputs, rank)
        for one in shape.experts
        for rank in [ranks.expert * one.count]
    ]
    return {
        f"{PEFT_PREFIX}{name}{part}": size
        for name, inputs, outputs, rank in layers
        for part, size in [(DOWN, (rank, inputs)), (UP, (outputs, rank))]
    }


def with_published_names(weights: Mapping[str, _Value], decoder: str) -> dict[str, _Value]:
    """Renames the weights of an adapter that was made on a multimodal model's text-only class.

    `decoder` is the text decoder's name in the published class. A name may have a prefix.
    """
    old, new = (f"{PEFT_PREFIX}{name}.layers." for name in (_TEXT_ONLY_DECODER, decoder))
    return {name.replace(old, new, 1) if decoder else name: one for name, one in weights.items()}


def decoder_in(names: Iterable[str]) -> str:
    """Returns the text decoder's name, as an adapter's weights have it."""
    found = (layer_of(name).partition(".layers.") for name in names)
    return next((decoder for decoder, layers, _ in found if layers), _TEXT_ONLY_DECODER)
