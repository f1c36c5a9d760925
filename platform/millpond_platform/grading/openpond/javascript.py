"""Runs a JavaScript verifier in QuickJS, which has no files, network, timers or other modules."""

import json
import time
from typing import Any

from millpond_platform.common.errors import GraderError
from millpond_platform.grading.openpond.attempts import Attempt, Outcome
from millpond_platform.grading.openpond.definitions import Source
from millpond_platform.grading.replies import json_or_none

MAX_MEMORY_BYTES = 128 << 20
_MAX_FEEDBACK = 20_000

# The binding names every module "<input>", and an import finds the first: the verifier.
_CALLER = """
globalThis.console = Object.fromEntries(
  ["log", "info", "debug", "warn", "error"].map((name) => [name, () => {}]));
globalThis.structuredClone = (value) => JSON.parse(JSON.stringify(value));
((finish) => (name, argument) => {
  import("<input>").then(async (module) => {
    const verify = name ? module[name] : module.verify ?? module.default;
    if (typeof verify !== "function") throw new TypeError(`no export ${name || "verify"}`);
    finish({ result: argument ? await verify(JSON.parse(argument)) : null });
  }).catch((error) => finish({ error: error === null ? "out of memory" : String(error) }));
})((ending) => { globalThis.millpondEnding = JSON.stringify(ending); })
"""


class _VerifierError(Exception):
    pass


class Verifier:
    """Each reply gets a new engine, so that no score depends on the replies before it."""

    def __init__(self, source: Source, assets: dict[str, str]) -> None:
        self._source, self._assets = source, assets
        try:
            self._call("")
        except _VerifierError as error:
            raise GraderError(f"The verifier {source.id!r} cannot be loaded: {error}") from None

    def __call__(self, attempt: Attempt) -> Outcome:
        try:
            result = self._call(json.dumps(self._argument(attempt), default=str))
        except _VerifierError as error:
            return Outcome(None, error=f"the verifier failed: {error}")
        match result:
            case {"score": int() | float() as score, "passed": bool(passed)} if (
                not isinstance(score, bool)
                and 0 <= score <= 1
                and len(str(result.get("feedback"))) <= _MAX_FEEDBACK
            ):
                said = result.get("feedback")
                return Outcome(float(score), passed, None, said if isinstance(said, str) else None)
        wanted = "a score from 0 to 1, passed as a boolean, and feedback within 20,000 characters"
        return Outcome(None, error=f"the verifier must return {wanted}, not {result!r:.200}")

    def _argument(self, attempt: Attempt) -> dict[str, Any]:
        task, output = attempt.task, attempt.output
        context = self._assets.get(str(task.get("privilegedContextRef")), "")
        ending = {"output": output, "infrastructureError": None}
        return {
            "task": task,
            "attempt": {"taskId": task.get("id"), "artifactRefs": [], "runtimeEventRefs": []}
            | ending,
            "input": task.get("input"),
            "expectedOutput": task.get("expectedOutput"),
            "evaluatorContext": json_or_none(context),
            **ending,
        }

    def _call(self, argument: str) -> Any:
        """Loads the module, and calls its export unless the argument is empty."""
        import quickjs

        deadline = time.process_time() + self._source.timeout_ms / 1000
        late = _VerifierError(f"it ran for more than its timeoutMs, {self._source.timeout_ms}")
        context = quickjs.Context()
        context.set_memory_limit(MAX_MEMORY_BYTES)

        def in_time() -> Any:
            if (left := deadline - time.process_time()) <= 0:
                raise late
            context.set_time_limit(left)  # which holds for one call, by the same clock
            return context

        try:
            call = context.eval(_CALLER)
            in_time().module(self._source.text.removeprefix("\ufeff"))
            in_time()
            call(self._source.export_name or "", argument)
            while in_time().execute_pending_job():
                pass
            ending = context.get("millpondEnding")
        except (quickjs.JSException, ValueError, MemoryError) as error:
            in_time()
            raise _VerifierError(" ".join(str(error).split())[:300]) from None
        if not isinstance(ending, str) or not isinstance(ending := json_or_none(ending), dict):
            raise _VerifierError("it waits for a promise that never settles")
        if "error" in ending:
            raise _VerifierError(str(ending["error"])[:300])
        return ending.get("result")
