"""Reward functions, called as TRL's `GRPOTrainer` calls them, or as verl does."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from millpond_platform.common.errors import GraderError, RecipeError
from millpond_platform.common.tasks import Task
from millpond_platform.common.text import listed
from millpond_platform.grading.grades import Completion, Grade, Grader, Progress
from millpond_platform.spec.grader_modules import require_same_modules
from millpond_platform.spec.graders import FunctionGrader

_Function = Callable[..., Any]

# Where a row has no such column, a function that names one of these gets the expected reply.
_EXPECTED = ("expected", "answer", "solution", "ground_truth")
_READS_MESSAGES = re.compile(r"""["']content["']|\btrl\.rewards\b""")
_SCORES = ("score", "reward")  # where a dict has its reward
_MODULE = "millpond_reward"


def validate(spec: FunctionGrader) -> None:
    spec.require_function()


def needs_sandbox(spec: FunctionGrader) -> bool:
    return True


def build(spec: FunctionGrader, judge: object) -> Grader:
    validate(spec)
    module = sys.modules[_MODULE] = ModuleType(_MODULE)  # pickle and dataclasses look it up
    module.__file__ = spec.file
    if spec.path:
        require_same_modules(spec)
        sys.path.insert(0, str(Path(spec.path).parent))
    exec(compile(spec.source, spec.file, "exec", dont_inherit=True), vars(module))
    function = getattr(module, spec.function, None)
    if not callable(function) or inspect.isclass(function):
        raise RecipeError(f"{spec.function!r} is not a function. Name one that gives rewards.")
    if "solution_str" in inspect.signature(function).parameters:
        return VerlFunction(function)
    return TrlFunction(function, bool(_READS_MESSAGES.search(spec.source)))


class TrlFunction:
    def __init__(self, function: _Function, reads_messages: bool) -> None:
        self._function, self._reads_messages = function, reads_messages
        self._parameters = inspect.signature(function).parameters
        self.progress = Progress()

    def __call__(self, completions: Sequence[Completion]) -> list[Grade]:
        scores = _call(self._function, self._arguments(completions))
        if isinstance(scores, str | Mapping) or not hasattr(scores, "__iter__"):
            raise GraderError(f"It returned {scores!r:.60}. Return a list, with a reward a reply.")
        if len(scores := list(scores)) != len(completions):
            raise GraderError(
                f"It returned {len(scores)} rewards for a list of {len(completions)}. Return one "
                "for each reply."
            )
        return list(map(_grade_of, scores))

    def _arguments(self, completions: Sequence[Completion]) -> dict[str, Any]:
        tasks = [one.task for one in completions]
        names = dict.fromkeys(name for task in tasks for name in task.columns if name != "prompt")
        columns = {name: [task.columns.get(name) for task in tasks] for name in names}
        expected = [task.expected for task in tasks]
        is_known = any(each is not None for each in expected)
        stand_ins = {name: expected for name in _EXPECTED if is_known and name in self._parameters}
        prompts, replies = zip(*map(self._exchange, completions), strict=True)
        done, steps = self.progress
        return {
            **stand_ins,
            **columns,
            "prompts": list(prompts),
            "completions": list(replies),
            "completion_ids": [list(one.token_ids) for one in completions],
            "trainer_state": SimpleNamespace(global_step=done, max_steps=steps),
            "log_extra": _ignore,
            "log_metric": _ignore,
        }

    def _exchange(self, completion: Completion) -> tuple[Any, Any]:
        """Returns a prompt and its reply: both as strings, or both as lists of messages."""
        task = completion.task
        if isinstance(prompt := task.columns.get("prompt"), str):
            return prompt, completion.text
        # TRL reads no row without a `prompt`, so there the function's own habit decides.
        if not (self._reads_messages or _is_conversation(task)):
            return task.messages[-1].get("content"), completion.text
        return task.messages, [{"role": "assistant", "content": completion.text}]


class VerlFunction:
    def __init__(self, function: _Function) -> None:
        self._function = function

    def __call__(self, completions: Sequence[Completion]) -> list[Grade]:
        return [_grade_of(_call(self._function, self._arguments(one))) for one in completions]

    @staticmethod
    def _arguments(completion: Completion) -> dict[str, Any]:
        columns = completion.task.columns
        nested = columns.get("reward_model")
        holder = nested if isinstance(nested, dict) and "ground_truth" in nested else columns
        return {
            "data_source": columns.get("data_source"),
            "solution_str": completion.text,
            "ground_truth": holder.get("ground_truth", completion.task.expected),
            "extra_info": columns.get("extra_info") or {},
        }


def _is_conversation(task: Task) -> bool:
    return not task.columns or any(
        isinstance(value, list)
        and any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value)
        for value in task.columns.values()
    )


def _call(function: _Function, offered: dict[str, Any]) -> Any:
    """Calls a function with those of the arguments that it takes."""
    parameters = inspect.signature(function).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    missing = [one.name for one in named if one.default is one.empty and one.name not in offered]
    if missing:
        given = [name for name, value in offered.items() if value is not _ignore]
        raise GraderError(
            f"It takes {listed(missing)}, but is given only {', '.join(given)}. Rename the "
            "argument, or add that column to the data."
        )
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        offered = {each.name: offered[each.name] for each in named if each.name in offered}
    result = function(**offered)
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> Any:
    """Returns one loop for every call, since a function's clients stay bound to their first."""
    import asyncio

    return asyncio.new_event_loop()


def _grade_of(score: Any) -> Grade:
    parts, feedback = {}, None
    if isinstance(score, Mapping) and (key := next(filter(score.__contains__, _SCORES), None)):
        numbers = {str(name): _number(value) for name, value in score.items() if name != key}
        parts = {name: number for name, number in numbers.items() if number is not None}
        score, feedback = score[key], _as_text(score.get("feedback"))
    if score is None:
        return Grade(None)
    if (reward := _number(score)) is None:
        return Grade(None, error=f"It gave {score!r:.60}, which is not a number.")
    return Grade(reward, parts, passed={0.0: False, 1.0: True}.get(reward), feedback=feedback)


def _as_text(feedback: Any) -> str | None:
    if isinstance(feedback, list | tuple):  # such as a message for each failed test
        return "\n".join(map(str, feedback))
    if isinstance(feedback, bytes):  # as a subprocess gives its output
        return feedback.decode(errors="replace")
    return None if feedback is None or _number(feedback) is not None else str(feedback)


def _number(value: Any) -> float | None:
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value)
    return None


def _ignore(*arguments: Any, **named: Any) -> None:
    """Stands in for TRL's logging hooks."""
