"""Turns what the trainer reports into a job's progress, events and log."""

import math
from collections.abc import Callable

from millpond_platform.contracts.job import State
from millpond_platform.runs import events
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import AttemptRow

# The protocol sends all of a job's events in one reply, which may have 8 MiB.
_MOST_STEP_EVENTS = 10_000
_MOST_STEP_LOGS = 200


def record(
    journal: Journal, attempt: AttemptRow, event: events.Event, scrub: Callable[[str], str]
) -> None:
    job = journal.job
    match event:
        case events.Placed():
            _enter(journal, "Loading the model")
        case events.Note():
            journal.tell(event.kind or "note", scrub(event.text))
        case events.Started():
            attempt.step = event.from_step
            execution = event.execution
            start = f"Going on from step {event.from_step:,}" if event.from_step else "Starting"
            message = (
                f"{start}: {execution.workers} x {execution.device}, {execution.precision}, ZeRO "
                f"{execution.zero}, micro-batches of {execution.token_budget:,} tokens."
            )
            if job.state == State.PROVISIONING:
                journal.move(State.RUNNING, "Measuring the base model", message)
            else:
                journal.log(message)
        case events.Stepped():
            attempt.step = event.step
            _enter(journal, "Training" if event.step < job.steps_planned else "Evaluating")
            if event.step > job.steps_done:  # a retry does some steps again
                job.steps_done = event.step
                _record_step(journal, event)
        case events.Evaluated():
            point = {"metricId": "held_out_loss", "step": event.step, "value": event.loss}
            journal.tell("metric", f"Held-out loss at step {event.step:,}: {event.loss:.4f}", point)
        case events.Checkpointed() if job.event_count < _MOST_STEP_EVENTS:
            data = {"checkpointId": event.name, "step": event.step}
            journal.event("checkpoint", data, f"Saved step {event.step:,}.")
        case events.Published():
            _enter(journal, "Releasing the workers")


def _enter(journal: Journal, phase: str) -> None:
    if journal.job.state in (State.PROVISIONING, State.RUNNING):
        journal.job.phase = phase


def _record_step(journal: Journal, event: events.Stepped) -> None:
    steps = journal.job.steps_planned

    def is_among(most: int) -> bool:
        return event.step in (1, steps) or event.step % math.ceil(steps / most) == 0

    if is_among(_MOST_STEP_EVENTS):
        point = event.model_dump(exclude={"type", "peak_memory_bytes", "ended_at"})
        journal.event("metric", {"metricKind": "sft_step", "maxSteps": steps} | point)
    if is_among(_MOST_STEP_LOGS):
        speed = f"{event.tokens / event.seconds:,.0f} tokens/s"
        journal.log(f"Step {event.step:,}/{steps:,}  loss {event.loss:.4f}  {speed}")
