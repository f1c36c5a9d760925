"""All that the reconciler asks of Ray: its hardware, claims on GPUs, and its jobs.

A claim is a placement group: the autoscaler launches a node for it, and it ends with its owner.
"""

import shlex
import sys
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from dataclasses import replace

import ray
from huggingface_hub import get_token
from ray.exceptions import GetTimeoutError
from ray.job_submission import JobSubmissionClient
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.state import list_actors, list_placement_groups

from millpond_platform.common.errors import InputError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.grading import judges
from millpond_platform.pricing.offerings import Inventory, runtime_hash
from millpond_platform.runs.folder import NODE_LABEL, Placement
from millpond_platform.runs.kernel_cache import KernelCache
from millpond_platform.runs.worker_group import GroupFolder
from millpond_platform.scheduler.lifecycle import Observation, RayJob
from millpond_platform.store.tables import JobRow
from millpond_platform.system.settings import ServiceSettings
from millpond_train.cluster.inventory import InventoryReader
from millpond_train.node_internals import job_logs

_SECONDS_FOR_A_WARM_NODE = 0.2
SECONDS_TO_END = 40  # the driver gives a step 30 to end and be saved
JOB_KEY = "millpondJobId"
_SETUP_KEY = "millpondSetup"
_Filters = list[tuple[str, str, str | bool | int | float]]


class Claims:
    def __init__(self) -> None:
        self._groups: dict[str, PlacementGroup] = {}  # by job
        self._selectors: dict[str, dict[str, str]] = {}

    def claim(
        self, job_id: str, placement: Placement, count: int, avoid: Collection[str]
    ) -> str | None:
        """Returns a node that has room, or None until there is one.

        A job that is starting does not yet hold its GPUs in Ray, so pass its node in `avoid`.
        """
        selector = {NODE_LABEL: f"!in({','.join(sorted(avoid))})"} if avoid else {}
        selector |= placement.labels
        if job_id in self._groups and self._selectors[job_id] != selector:
            self.release(job_id)
        if job_id not in self._groups:
            group = placement_group([{placement.resource: count}], bundle_label_selector=[selector])
            self._groups[job_id], self._selectors[job_id] = group, selector
            with suppress(GetTimeoutError):
                ray.get(group.ready(), timeout=_SECONDS_FOR_A_WARM_NODE)
        table = placement_group_table(self._groups[job_id])
        return str(table["bundles_to_node_id"][0]) if table["state"] == "CREATED" else None

    def release(self, job_id: str) -> None:
        if job_id in self._groups:
            remove_placement_group(self._groups[job_id])
            del self._groups[job_id], self._selectors[job_id]

    def keep_only(self, job_ids: Container[str]) -> None:
        for job_id in [one for one in self._groups if one not in job_ids]:
            self.release(job_id)


class RayCluster:
    def __init__(self, settings: ServiceSettings, environment: Mapping[str, str]) -> None:
        self._environment = {
            **environment,
            "MILLPOND_WORKER_WAIT_SECONDS": str(settings.worker_wait_seconds),
            "MILLPOND_WARM_SECONDS": str(settings.warm_seconds),
            "MILLPOND_HANG_SECONDS": str(settings.hang_seconds),
            "MILLPOND_GRADER_SECONDS": str(settings.grader_seconds),
            "MILLPOND_GRADER_MEMORY_BYTES": str(settings.grader_memory_bytes),
            "RAY_DEDUP_LOGS": "0",  # or the lines that it holds back reach the next job's log
            "RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_END),
        }
        # By address: left to look for itself, the client may find another Ray on this machine.
        self._jobs = JobSubmissionClient(ray.get_runtime_context().gcs_address)
        self._session = ray.get_runtime_context().get_session_name()
        self._inventory_reader = InventoryReader(settings)
        self.claims = Claims()

    def inventory(self) -> Inventory:
        return self._inventory_reader.read()

    def observe(self, group_id: str | None) -> Observation:
        seen = Observation(self._session)
        if group_id is None:
            return seen
        try:
            job = self._jobs.get_job_info(group_id)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return seen
            raise
        if not job.status.is_terminal():
            return replace(seen, ray_job=RayJob.ACTIVE)
        is_clean = job.job_id is None or self._is_cleaned_up(job.job_id)
        ended_at = job.end_time / 1000 if job.end_time else None
        return Observation(
            self._session, ray_job=RayJob.ENDED, ended_at=ended_at, is_clean=is_clean
        )

    def submit(
        self,
        group_id: str,
        job: JobRow,
        folder: str,
        attempt: int,
        kernels: KernelCache,
        group: GroupFolder,
    ) -> None:
        arguments = [folder, str(attempt), group.storage.location]
        command = [sys.executable, "-P", "-m", "millpond_train", *arguments]
        shown = {"name": job.name, "team": job.team, "user": job.user, JOB_KEY: job.id}
        self._jobs.submit_job(
            submission_id=group_id,
            entrypoint=f"exec {shlex.join(command)}",
            metadata=shown | {_SETUP_KEY: self._setup()},
            runtime_env={"env_vars": self._environment | kernels.variables},
        )

    def is_up_to_date(self, group_id: str) -> bool:
        """Whether a group has the settings, keys and versions that a new one would get."""
        return (self._jobs.get_job_info(group_id).metadata or {}).get(_SETUP_KEY) == self._setup()

    def _setup(self) -> str:
        named_judges = None
        with suppress(InputError):  # only a job that has a judge should fail for it
            named_judges = judges.portable()
        return canonical_hash([self._environment, runtime_hash(), get_token(), named_judges])

    def end(self, group_id: str) -> None:
        self._jobs.stop_job(group_id)

    def forget(self, group_id: str) -> bool:
        """Deletes Ray's record of a group and its logs on this node, unless it is still running."""
        seen = self.observe(group_id)
        if seen.ray_job is RayJob.ACTIVE:
            return False
        if seen.ray_job is RayJob.ENDED:
            for log in job_logs(group_id, self._jobs.get_job_info(group_id).job_id):
                log.unlink(missing_ok=True)
            self._jobs.delete_job(group_id)
        return True

    def _is_cleaned_up(self, ray_job_id: str) -> bool:
        address = self._jobs.get_address()
        actors: _Filters = [("job_id", "=", ray_job_id), ("state", "!=", "DEAD")]
        # The first run on a cluster makes this one, and the dashboard keeps it for all the rest.
        actors += [("class_name", "!=", "TrainStateActor")]
        groups: _Filters = [("creator_job_id", "=", ray_job_id), ("state", "!=", "REMOVED")]
        return not (
            list_actors(address, actors, raise_on_missing_output=False)
            or list_placement_groups(address, groups, raise_on_missing_output=False)
        )
