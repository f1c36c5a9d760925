"""Logs runs to Weights & Biases, whose own process uploads them and sits out an outage."""

import json
import os
from typing import TYPE_CHECKING

from millpond.tracking.updates import TrackedRun, Update
from millpond_platform.common.errors import InputError

if TYPE_CHECKING:
    from wandb import Run

# The charts' x-axis. W&B's own step only rises, and a score for step 0 comes at the end.
_STEP = "step"
# In a run's summary, the steps that it has, so that another command sends only the rest.
_SENT = "millpond_sent"
_KILLED = 255
_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": _KILLED}
_SECONDS_TO_OPEN = 30


class WandbRuns:
    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.pop("WANDB_SERVICE", None)  # a notebook's own runs are not ours to end
        try:
            from wandb import Settings, errors, login, setup
        except ImportError:
            raise InputError("W&B is not installed. Run: pip install wandb") from None
        # This machine's code, packages and load say nothing of the run, so none of it is sent.
        own = Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            init_timeout=_SECONDS_TO_OPEN,
            silent=True,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        try:
            settings = setup(own).settings
            is_online = settings.mode in ("online", "run", "shared")
            if is_online and not login(verify=False, prompt=False):
                raise InputError("W&B has no API key. Run `wandb login`, or set WANDB_API_KEY.")
        except (errors.AuthenticationError, errors.UsageError, ValueError) as error:
            raise InputError(f"W&B is not set up rightly. {error}") from None
        self._project = settings.project or "millpond"
        self._open: dict[str, Run] = {}
        self._sent: dict[str, dict[str, list[int]]] = {}

    def open(self, run: TrackedRun) -> str:
        import wandb

        try:
            own = wandb.init(
                project=self._project,
                id=run.id,
                name=run.name,
                config=run.settings,
                resume="allow",
                reinit="create_new",
            )
        except wandb.Error:  # after which W&B's process would refuse that id as being in use
            wandb.setup().ensure_service().inform_finish(run.id)
            raise
        own.define_metric(_STEP, hidden=True)
        own.define_metric("*", step_metric=_STEP)
        self._sent[run.id] = json.loads(own.summary.get(_SENT) or "{}")
        self._open[run.id] = own
        return own.settings.sync_dir if own.offline else own.url or f"run {own.id}"

    def add(self, update: Update) -> None:
        own, sent = self._open[update.run.id], self._sent[update.run.id]
        for step, _, values in update.points:
            if new := {key: value for key, value in values.items() if _take(sent, key, step)}:
                own.log(new | {_STEP: step})
        own.summary.update(update.facts | {_SENT: json.dumps(sent)})
        if update.ending:
            own.finish(_EXIT_CODES[update.ending])
            del self._open[update.run.id]

    def close(self) -> None:
        """Uploads the runs that have not ended. They show as killed until they are opened again."""
        for own in self._open.values():
            own.finish(_KILLED)


def _take(sent: dict[str, list[int]], key: str, step: int) -> bool:
    """Marks a point as sent, and returns whether it is new."""
    steps = sent.setdefault(key, [])
    if key.startswith("held_out/"):  # few, and an earlier step may be published and scored later
        is_new = step not in steps
        steps += [step] * is_new
    elif is_new := step > max(steps, default=-1):
        steps[:] = [step]
    return is_new
