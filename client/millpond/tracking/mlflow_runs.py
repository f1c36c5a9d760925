"""Logs runs to MLflow."""

import os
from typing import TYPE_CHECKING

from millpond.tracking.updates import TrackedRun, Update
from millpond_platform.common.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RUN_TAG = "millpond.run"
_MAX_TEXT_LENGTH = 500
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}


class MlflowRuns:
    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # its own could create a run twice
        try:
            from mlflow import MlflowClient, MlflowException
        except ImportError:
            raise InputError("MLflow is not installed. Run: pip install mlflow-skinny") from None
        self._connect = MlflowClient
        self._ids: dict[str, str] = {}  # MLflow's own for each run
        self._held: dict[str, set[tuple[str, int]]] = {}  # each run's metrics and their steps
        try:
            self._connect()
        except Exception as error:  # a database that is down is reported once there is a run
            if isinstance(error, MlflowException) and error.error_code == "INVALID_PARAMETER_VALUE":
                raise InputError(
                    "MLFLOW_TRACKING_URI is not an address that MLflow takes. Give one such as "
                    "http://localhost:5000."
                ) from None

    def open(self, run: TrackedRun) -> str:
        from mlflow.entities import Param

        client, name = self._connect(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "millpond"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run.id}'")
        tags = {_RUN_TAG: run.id}
        own = earlier[-1] if earlier else client.create_run(experiment, None, tags, run.name)
        settings = [
            Param(key, str(value)[:_MAX_TEXT_LENGTH])
            for key, value in run.settings.items()
            if key not in own.data.params  # which MLflow never lets change
        ]
        run_id = self._ids[run.id] = str(own.info.run_id)
        client.log_batch(run_id, params=settings, synchronous=True)
        client.update_run(run_id, "RUNNING")
        if client.tracking_uri.startswith("http"):
            return f"{client.tracking_uri.rstrip('/')}/#/experiments/{experiment}/runs/{run_id}"
        return f"run {run_id}"

    def add(self, update: Update) -> None:
        from mlflow.entities import Metric, RunTag

        client, run_id = self._connect(), self._ids[update.run.id]
        # It is put back only on success, since a request that fails may still have been stored.
        held = self._held.pop(run_id, None) or _metrics_in(client, run_id)
        metrics = []
        for step, at, values in update.points:
            new = {key: value for key, value in values.items() if (key, step) not in held}
            metrics += [Metric(key, value, int(1000 * at), step) for key, value in new.items()]
            held.update((key, step) for key in new)
        tags = [RunTag(key, str(one)[:_MAX_TEXT_LENGTH]) for key, one in update.facts.items()]
        client.log_batch(run_id, metrics, tags=tags, synchronous=True)
        if update.ending:
            client.set_terminated(run_id, _STATUSES[update.ending])
        self._held[run_id] = held

    def close(self) -> None:
        """Does nothing, since a run that has not ended is still running."""


def _metrics_in(client: "MlflowClient", run_id: str) -> set[tuple[str, int]]:
    keys = client.get_run(run_id).data.metrics
    return {(key, one.step) for key in keys for one in client.get_metric_history(run_id, key)}
