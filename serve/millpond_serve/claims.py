"""Asks Ray for a job's GPUs before the job starts, so that waiting for them costs nothing.

A claim is a placement group: the autoscaler launches a node for it, and it ends with its owner.
"""

from collections.abc import Collection, Container
from contextlib import suppress
from typing import NamedTuple

import ray
from ray.exceptions import GetTimeoutError
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from millpond_platform.runs.folder import NODE_LABEL, Placement

_SECONDS_FOR_A_WARM_NODE = 0.2


class _Claim(NamedTuple):
    selector: dict[str, str]
    group: PlacementGroup


class Claims:
    def __init__(self) -> None:
        self._claims: dict[str, _Claim] = {}

    def claim(
        self, job_id: str, placement: Placement, count: int, avoid: Collection[str]
    ) -> str | None:
        """The node that has room, once there is one. Ask again until then.

        A job that is starting does not yet hold its GPUs in Ray, so its node is to be avoided."""
        selector = {NODE_LABEL: f"!in({','.join(sorted(avoid))})"} if avoid else {}
        selector |= placement.labels
        if job_id in self._claims and self._claims[job_id].selector != selector:
            self.release(job_id)
        if job_id not in self._claims:
            group = placement_group([{placement.resource: count}], bundle_label_selector=[selector])
            self._claims[job_id] = _Claim(selector, group)
            with suppress(GetTimeoutError):
                ray.get(group.ready(), timeout=_SECONDS_FOR_A_WARM_NODE)
        table = placement_group_table(self._claims[job_id].group)
        return str(table["bundles_to_node_id"][0]) if table["state"] == "CREATED" else None

    def release(self, job_id: str) -> None:
        if job_id in self._claims:
            remove_placement_group(self._claims[job_id].group)
            del self._claims[job_id]

    def keep_only(self, job_ids: Container[str]) -> None:
        for job_id in [one for one in self._claims if one not in job_ids]:
            self.release(job_id)
