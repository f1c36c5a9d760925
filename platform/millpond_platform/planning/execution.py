"""Chooses the fastest Execution that fits in memory."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from millpond_platform.common.errors import CapacityError, RecipeError
from millpond_platform.common.messages import joined, say
from millpond_platform.common.units import GIB
from millpond_platform.data.tokens import Tokens
from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.fast_paths import GPU_PATHS, FastPath, usable
from millpond_platform.planning.choices import Choices, positions_depend_on_batch
from millpond_platform.planning.fallbacks import length_flags
from millpond_platform.planning.memory import grader_bytes
from millpond_platform.spec.execution import STEP_VERSION, Device, Execution, Hardware, Precision
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import ResourceLimits
from millpond_platform.spec.run_options import RunOptions


def choose_execution(
    plan: Plan,
    tokens: Tokens,
    shape: ModelShape,
    hardware: Hardware,
    options: RunOptions,
    limits: ResourceLimits,
    notify: Callable[[str], None],
) -> Execution:
    """Returns the fastest Execution that fits in memory and grants what the user asked for."""
    if plan.quantize:
        _require_nf4(options)
    precision = _precision(options, hardware, notify)
    plainest = Execution(
        device=hardware.device,
        workers=options.workers,
        zero=2,
        precision=precision,
        threads=max(1, min(limits.cpu_threads, hardware.cores // options.workers)),
        token_budget=1,
        activation_checkpointing=False,
        fast_paths=_fast_paths(plan, shape, options, hardware.device, precision, notify),
        predicted_peak_bytes=0,
        logits_cost=shape.costs.logits,
        key_cost=shape.costs.key,
        step_version=STEP_VERSION,
    )
    choices = Choices(plan, tokens, shape, options, plainest)
    room = allowed = hardware.room(options.workers)
    if hardware.device == "cpu":
        allowed = min(room, limits.memory_bytes / options.workers)
    possible = list(choices.each(offload=bool(options.offload)))
    may_offload = options.offload is None and plan.is_full and hardware.device == "cuda"
    if may_offload and _smallest(possible).predicted_peak_bytes > room:
        possible += choices.each(offload=True)
    if not (fitting := [one for one in possible if one.predicted_peak_bytes <= room]):
        raise _too_large(choices, hardware, _smallest(possible))
    fitting = _within_the_host(choices, hardware, fitting)
    # The user's own limit is enforced on what is measured; a prediction only steers under it.
    within = [one for one in fitting if one.predicted_peak_bytes <= allowed]
    chosen = choices.fastest(within) if within else _smallest(fitting)
    chosen = choices.with_more_cache(chosen, allowed)
    if chosen.offload and hardware.device == "cuda":
        notify(_of_offloading(_host_bytes(choices, chosen), hardware, limits))
    return chosen


def _smallest(executions: list[Execution]) -> Execution:
    return min(executions, key=lambda one: one.predicted_peak_bytes)


def _host_bytes(choices: Choices, execution: Execution) -> int:
    return choices.memory_of(execution).host_bytes(zero=execution.zero, offload=execution.offload)


def _within_the_host(
    choices: Choices, hardware: Hardware, executions: list[Execution]
) -> list[Execution]:
    """Leaves out those that a GPU's host is known to be too small for, and refuses if all are."""
    room = hardware.host_room
    if room is None or not (choices.plan.is_full or choices.options.offload):
        return executions
    needed = [_host_bytes(choices, one) for one in executions]
    if min(needed) <= room:
        return [one for one, size in zip(executions, needed, strict=True) if size <= room]
    fixes: list[str] = ["a host with more memory"]
    if choices.options.offload:
        fixes.append(say("leaving out {--offload}"))
    if choices.plan.is_full:
        fixes.append(say("LoRA in place of {--full}"))
    raise CapacityError(
        say(
            "This run needs about {needed:.1f} GiB of the host's memory, to {purpose}, and the "
            "host of {device} has {room:.1f} GiB for it. Try {fixes} or a smaller model.",
            needed=min(needed) / GIB,
            purpose="hold the optimizer" if executions[0].offload else "write the model",
            device=hardware.name,
            room=room / GIB,
            fixes=joined(", ", fixes),
        )
    )


def _of_offloading(host_bytes: int, hardware: Hardware, limits: ResourceLimits) -> str:
    note = (
        f"On {hardware.name} the optimizer is kept in the host's memory, so steps are slower, and "
        f"the run needs about {host_bytes / GIB:.1f} GiB there."
    )
    if host_bytes > limits.memory_bytes:
        note += " That is past resourceLimits.memoryBytes, which may end the run. Raise that limit."
    return note


def _too_large(choices: Choices, hardware: Hardware, smallest: Execution) -> CapacityError:
    plan, options, room = choices.plan, choices.options, hardware.room(smallest.workers)
    can_shard = hardware.device == "cuda" and smallest.workers == 1 and not plan.quantize
    message = say(
        "This run needs about {peak:.1f} GiB per worker, with a longest example of {tokens:,} "
        "tokens, and {device} has {room:.1f} GiB for each. Try a lower {length}{sharding}, a "
        "smaller model or more memory.",
        peak=smallest.predicted_peak_bytes / GIB,
        tokens=plan.longest_example,
        length=length_flags(plan),
        device=hardware.name,
        room=room / GIB,
        sharding=say(", {--workers} 2") if can_shard else "",
    )
    if graders := grader_bytes(options, smallest):
        message += f" Of that, {graders / GIB:.1f} GiB is for the reward model that grades."
    if teacher := choices.memory_of(smallest).teachers_weights():
        message += f" The teacher's weights take {teacher / GIB:.1f} GiB of that."
    if plan.is_full:
        if hardware.device == "cuda" and options.offload is False:
            message += say(" {--offload} would move most of that to the host.")
        return CapacityError(message + say(" LoRA needs far less: leave out {--full}."))
    if not plan.quantize:
        in_4_bits = replace(
            choices,
            plan=plan.model_copy(update={"quantize": "nf4"}),
            options=options.model_copy(update={"zero": 2}),
        )
        needed = _smallest([*in_4_bits.each(offload=smallest.offload)]).predicted_peak_bytes
        if needed <= room:
            message += f" It would fit in 4 bits, in about {needed / GIB:.1f} GiB: "
            message += say("add {--quantize} nf4.")
    return CapacityError(message)


def _require_nf4(options: RunOptions) -> None:
    if not find_spec("bitsandbytes"):
        fix = "Install it on every node, with `pip install '.[nf4]'` in Millpond's folder."
        raise RecipeError(say("{--quantize} nf4 needs bitsandbytes. ") + fix)
    if options.zero == 3:
        message = say("ZeRO 3 cannot shard a 4-bit model. Leave out {--zero} or {--quantize}.")
        raise RecipeError(message)


def _precision(options: RunOptions, hardware: Hardware, notify: Callable[[str], None]) -> Precision:
    if options.precision == "auto":
        return "bf16" if hardware.native_bf16 else "fp32"
    if options.precision == "bf16" and not hardware.native_bf16:
        if hardware.device == "cuda":
            raise CapacityError(hardware.name + say(" has no bf16. Use {--precision} fp32."))
        notify(hardware.name + say(" only emulates bf16; {--precision} fp32 would be faster."))
    return options.precision


def obstacles(shape: ModelShape) -> dict[FastPath, str]:
    """Returns the fast paths that an architecture always rules out, each with its reason."""
    reasons = {}
    if shape.forest_obstacle:
        reasons[FastPath.FOREST] = shape.forest_obstacle
    if not shape.has_fusable_blocks:
        reasons[FastPath.FUSED_BLOCK] = (
            "its blocks are not those of a dense Llama, Qwen3, Gemma or Phi"
        )
    return reasons


def _fast_paths(
    plan: Plan,
    shape: ModelShape,
    options: RunOptions,
    device: Device,
    precision: Precision,
    notify: Callable[[str], None],
) -> tuple[FastPath, ...]:
    if options.reference:
        return ()
    reasons = obstacles(shape)
    if positions_depend_on_batch(plan, shape):
        reasons[FastPath.FOREST] = "its positions depend on the longest example in a batch"
    if shape.head.matches(*plan.target_modules):
        reasons[FastPath.CHUNKED_LOSS] = "the output head is being trained"
    for path, reason in reasons.items():
        notify(f"The fast path {path} is off for this model: {reason}.")
    paths = {*FastPath} - {*reasons}
    if not shape.has_delta_rule:  # it has nothing to act on, which needs no note
        paths.remove(FastPath.HYBRID_KERNELS)
    return usable(paths if (device, precision) == ("cuda", "bf16") else paths - GPU_PATHS)
