"""All that the reconciler asks of Ray: its hardware, its jobs, and what they have left behind."""

import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace

import ray
from ray.job_submission import JobSubmissionClient
from ray.util.state import list_actors, list_placement_groups

from millpond_platform.jobs.lifecycle import Observation, RayJob
from millpond_platform.pricing.offerings import Stock, local_stock
from millpond_platform.runs.execution import Hardware
from millpond_platform.settings import ServiceSettings
from millpond_platform.store.tables import JobRow

SECONDS_TO_END = 40  # the driver gives a step 30 to end and be saved
JOB_KEY = "millpondJobId"
_SECONDS_TO_PROBE = 300
_Filters = list[tuple[str, str, str | bool | int | float]]


class RayCluster:
    def __init__(self, settings: ServiceSettings, environment: Mapping[str, str]) -> None:
        self._settings = settings
        self._environment = {
            **environment,
            "MILLPOND_WORKER_WAIT_SECONDS": str(settings.worker_wait_seconds),
            "RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_END),
        }
        # By address: left to look for itself, the client may find another Ray on this machine.
        self._jobs = JobSubmissionClient(ray.get_runtime_context().gcs_address)
        self._session = ray.get_runtime_context().get_session_name()
        self._hardware: dict[str, Hardware] = {}

    def stock(self) -> Stock:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpus = [int(node["Resources"].get("GPU", 0)) for node in nodes]
        best = max(nodes, key=lambda node: [node["Resources"].get(k, 0) for k in ("GPU", "CPU")])
        return local_stock(self._hardware_of(best["NodeID"]), gpus, self._settings.hourly_usd)

    def observe(self, attempt_id: str | None) -> Observation:
        seen = Observation(self._session)
        if attempt_id is None:
            return seen
        try:
            job = self._jobs.get_job_info(attempt_id)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return seen
            raise
        if not job.status.is_terminal():
            return replace(seen, ray_job=RayJob.ACTIVE)
        is_clean = job.job_id is None or self._has_left_nothing(job.job_id)
        ended_at = job.end_time / 1000 if job.end_time else None
        return replace(seen, ray_job=RayJob.ENDED, ended_at=ended_at, is_clean=is_clean)

    def submit(self, attempt_id: str, job: JobRow, folder: str, attempt: int) -> None:
        command = [sys.executable, "-P", "-m", "millpond_train", folder, str(attempt)]
        self._jobs.submit_job(
            submission_id=attempt_id,
            entrypoint=f"exec {shlex.join(command)}",
            metadata={"name": job.name, "team": job.team, "user": job.user, JOB_KEY: job.id},
            runtime_env={"env_vars": self._environment},
        )

    def end(self, attempt_id: str) -> None:
        self._jobs.stop_job(attempt_id)

    def _has_left_nothing(self, ray_job_id: str) -> bool:
        address = self._jobs.get_address()
        actors: _Filters = [("job_id", "=", ray_job_id), ("state", "!=", "DEAD")]
        # The first run on a cluster makes this one, and the dashboard keeps it for all the rest.
        actors += [("class_name", "!=", "TrainStateActor")]
        groups: _Filters = [("creator_job_id", "=", ray_job_id), ("state", "!=", "REMOVED")]
        return not (
            list_actors(address, actors, raise_on_missing_output=False)
            or list_placement_groups(address, groups, raise_on_missing_output=False)
        )

    def _hardware_of(self, node: str) -> Hardware:
        if node not in self._hardware:
            # It takes no GPU, since jobs may hold them all, and yet must see them.
            task = ray.remote(
                num_cpus=0,
                max_calls=1,
                label_selector={"ray.io/node-id": node},
                runtime_env={"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}},
            )(_probe)
            self._hardware[node] = ray.get(task.remote(), timeout=_SECONDS_TO_PROBE)
        return self._hardware[node]


def _probe() -> Hardware:
    from millpond_train.hardware import probe  # torch stays out of the reconciler

    return probe()
