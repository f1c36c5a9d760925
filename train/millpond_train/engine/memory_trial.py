"""Tries the largest micro-batches and its cache before step 1, and steps down until they fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from millpond_platform.common.errors import TooLargeError
from millpond_platform.common.messages import say
from millpond_platform.data.tokens import Tokens
from millpond_platform.planning.fallbacks import (
    leaner_stage,
    length_flags,
    memory_fallbacks,
    with_smaller_cache,
)
from millpond_platform.planning.memory import grader_bytes
from millpond_platform.planning.sizing import largest_passes, steps_to_try
from millpond_platform.runs.folder import Run
from millpond_platform.spec.execution import Execution

if TYPE_CHECKING:
    from millpond_train.engine.engine import DeepSpeedEngine

# On a CPU, running out of memory raises nothing: the system ends the process.
TRIED_ON = {"cuda"}


def fit_to_memory(
    engine: "DeepSpeedEngine", run: Run, tokens: Tokens, notify: Callable[[str], None]
) -> None:
    """Leaves the engine with the fastest Execution that fits on every worker, as a collective."""
    # A reward model is loaded later, by a process of its own.
    beside = grader_bytes(run.settings, engine.execution) * (engine.rank == 0)
    if run.settings.trains:
        _fit_passes(engine, run, tokens, beside, notify)
    if engine.execution.cache_tokens:
        _fit_cache(engine, run, beside, notify)


def _fit_cache(
    engine: "DeepSpeedEngine", run: Run, beside: int, notify: Callable[[str], None]
) -> None:
    planned = engine.execution.cache_tokens
    while not engine.has_room_for([], beside + engine.execution.sampling_bytes):
        smaller = with_smaller_cache(run.model_copy(update={"execution": engine.execution}))
        if not smaller:
            message = (
                "The keys and values of one reply and its prompt, {tokens:,} tokens, do not fit "
                "in memory. Stop whatever else is using the GPU, lower {length}, or use a larger "
                "GPU."
            )
            tokens = engine.execution.cache_tokens
            raise TooLargeError(say(message, tokens=tokens, length=length_flags(run.plan)))
        engine.step_down(smaller)
    if (kept := engine.execution.cache_tokens) < planned:
        notify(
            f"The sampler's cache of {planned:,} tokens did not fit in memory, so the run goes on "
            f"with {kept:,}. It may take longer than the estimate said."
        )


def _fit_passes(
    engine: "DeepSpeedEngine", run: Run, tokens: Tokens, beside: int, notify: Callable[[str], None]
) -> None:
    steps, planned = steps_to_try(run.plan, tokens), engine.execution
    failed: object = None
    for execution in memory_fallbacks(run.model_copy(update={"execution": planned})):
        passes = largest_passes(run.plan, tokens, steps, execution)
        shown = []
        if run.plan.distills:
            shown = largest_passes(run.plan, tokens, steps, execution, of_teacher=True)
        trial = execution.activation_checkpointing, [one.tokens.shape for one in (*passes, *shown)]
        if trial == failed:  # a budget that no pass came near
            continue
        engine.step_down(execution)
        if engine.has_room_for(passes, beside, shown):
            if failed:
                notify(
                    f"The largest micro-batch did not fit in memory with {_described(planned)}, "
                    f"so the run goes on with {_described(execution)}. It may take longer than "
                    "the estimate said."
                )
            return
        failed = trial
    raise TooLargeError(
        say(
            "The longest example, of {tokens:,} tokens, does not fit in memory even with "
            "{leanest}. Stop whatever else is using the GPU, lower {length}, or use a "
            "larger GPU.{in_full}",
            tokens=run.plan.longest_example,
            length=length_flags(run.plan),
            leanest=_described(engine.execution),
            in_full=_advice_in_full(run) if run.plan.is_full else "",
        )
    )


def _advice_in_full(run: Run) -> str:
    """Names the next way to hold less. A running engine cannot change to it."""
    way = say("LoRA in place of {--full}")
    if leaner := leaner_stage(run):
        is_sharded_more = leaner.zero != run.execution.zero
        way = say("{--zero} {zero}" if is_sharded_more else "{--offload}", zero=leaner.zero)
    return say(" Or keep less of the optimizer on the GPU, with {way}.", way=way)


def _described(execution: Execution) -> str:
    recomputing = " and activation checkpointing" if execution.activation_checkpointing else ""
    return f"a budget of {execution.token_budget:,} tokens{recomputing}"
