"""Says what a plan does to the model's weights."""

from collections.abc import Iterator

from millpond_platform.common.text import counted
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning.vocabulary_sizes import sizes_of
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.targets import EXPERTS


def describe_adaptation(plan: Plan, shape: ModelShape) -> list[str]:
    """Returns sentences on which weights the adapter reaches, and which are held in 4 bits."""
    if plan.is_full:
        all_of_them = f"All of the model's {_abbreviated(shape.parameters)} weights are trained."
        return [all_of_them, *_of_the_vocabulary(plan, shape)]
    lora, of_all = plan.own_lora, f"of the model's {_abbreviated(shape.parameters)} weights"
    layers = shape.adapted_linears(lora.target_modules)
    reached = sum(layer.weights for layer in layers)
    parts = [f"{counted(len(layers), 'linear layer')} at rank {lora.rank}"]
    has_experts = plan.experts and EXPERTS in lora.target_modules
    if plan.experts and has_experts:
        reached += shape.expert_weights
        each = f"each block's {plan.experts.count:,} experts at rank {plan.experts.rank}"
        parts = [*parts, each] if layers else [each]
    trained = shape.adapter_parameters(lora.rank, lora.target_modules, plan.own_ranks.expert)
    sentences = [
        f"LoRA adapts {_abbreviated(reached)} {of_all}, with {_abbreviated(trained)} trained "
        f"parameters: {', and '.join(parts)}."
    ]
    sentences += _of_the_vocabulary(plan, shape)
    if shape.experts and not has_experts:
        sentences.append(f"The experts are not adapted. To adapt them, add the target {EXPERTS}.")
    elif has_experts and lora.dropout:
        sentences.append("Dropout applies to the linear layers, and not to the experts.")
    if plan.quantize:
        kinds = "linear layers and experts" if plan.quantised.experts else "linear layers"
        packed = _abbreviated(shape.quantised_weights(plan.quantised))
        sentences.append(f"The {kinds} are quantised to 4 bits: {packed} {of_all}.")
    if shape.stored_format:
        sentences.append(
            f"The model's {shape.stored_format.upper()} files are unpacked on loading."
        )
    return sentences


def _of_the_vocabulary(plan: Plan, shape: ModelShape) -> Iterator[str]:
    if not (vocabulary := plan.vocabulary):
        return
    if not plan.is_full:
        trained = _abbreviated(sizes_of(plan, shape).trained)
        yield f"{trained} more parameters are trained: {vocabulary.trained_parts}."
    if vocabulary.grows:
        yield f"The vocabulary grows from {vocabulary.base_size:,} rows to {vocabulary.size:,}."
    if vocabulary.unties:
        yield "The parent has untied the head from the embeddings, so each has its own weights."


def _abbreviated(number: int) -> str:
    for size, unit in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return f"{number:,}"
