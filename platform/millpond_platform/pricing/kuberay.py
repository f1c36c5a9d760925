"""Turns KubeRay's RayCluster into the autoscaler file that Ray derives from it.

Only what offerings need is read. A test compares the result with Ray's own.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, ValidationError

from millpond_platform.common.documents import Document
from millpond_platform.common.errors import ClusterError
from millpond_platform.pricing.offerings import OFFERING_LABEL

PROVIDER = "kuberay"
_HEAD = "headgroup"
_LEAST_IDLE_SECONDS = 60  # or a pod could go while a job is starting on it
_IdleSeconds = Annotated[int, Field(ge=_LEAST_IDLE_SECONDS)]


class _Resources(Document):
    limits: dict[str, str | float] = Field(default_factory=dict)
    requests: dict[str, str | float] = Field(default_factory=dict)


class _Container(Document):
    image: str = ""
    resources: _Resources = _Resources()


class _PodSpec(Document):
    containers: list[_Container] = Field(min_length=1)


class _Template(Document):
    spec: _PodSpec


class _Group(Document):
    """A worker group, with the defaults that Kubernetes fills in."""

    group_name: str
    min_replicas: NonNegativeInt = 0
    max_replicas: NonNegativeInt = 2**31 - 1
    num_of_hosts: int = 1
    idle_timeout_seconds: _IdleSeconds | None = None
    labels: dict[Any, Any] = Field(default_factory=dict)
    resources: dict[str, str] = Field(default_factory=dict)
    ray_start_params: dict[str, str] = Field(default_factory=dict)
    template: _Template

    @property
    def container(self) -> _Container:
        return self.template.spec.containers[0]


class _AutoscalerOptions(Document):
    version: Literal["v2"]  # v1 ignores labels when it chooses what to launch
    idle_timeout_seconds: _IdleSeconds = _LEAST_IDLE_SECONDS


class _Spec(Document):
    autoscaler_options: _AutoscalerOptions
    worker_group_specs: list[_Group]


def is_manifest(documents: Sequence[Any]) -> bool:
    return any(isinstance(one, dict) and "apiVersion" in one for one in documents)


def autoscaler_file_of(documents: Sequence[Any], where: str) -> dict[str, Any]:
    spec = _spec_of(documents, where)
    types: dict[str, Any] = {_HEAD: {}}
    images = set()
    for group in spec.worker_group_specs:
        place = f"{where}, group {group.group_name}"
        if group.group_name in types:
            raise ClusterError(f"{place}: another group has that groupName. Change one.")
        types[group.group_name] = kind = _node_type(group, place)
        images |= {group.container.image} if kind["resources"]["GPU"] else set()
    if not images:
        raise ClusterError(f"{where}: no worker group has a limit of nvidia.com/gpu. Add one.")
    return {
        "provider": {"type": PROVIDER},
        "head_node_type": _HEAD,
        "available_node_types": types,
        "max_workers": sum(kind.get("max_workers", 0) for kind in types.values()),
        "docker": {"worker_image": images.pop() if len(images) == 1 else None},
    }


def _spec_of(documents: Sequence[Any], where: str) -> _Spec:
    found = [one for one in documents if isinstance(one, dict) and one.get("kind") == "RayCluster"]
    if len(found) != 1:
        raise ClusterError(
            f"{where} has {len(found)} objects of the kind RayCluster. Give a manifest with one."
        )
    given = found[0].get("spec")
    if not isinstance(given, dict) or given.get("enableInTreeAutoscaling") is not True:
        raise ClusterError(
            f"{where}: spec.enableInTreeAutoscaling is not true. Set it, or else leave out "
            "--cluster, and the running pods are offered by their labels."
        )
    try:
        return _Spec.model_validate({"autoscalerOptions": {}} | given)
    except ValidationError as error:
        fault = error.errors()[0]
    field = ".".join(map(str, ("spec", *fault["loc"])))
    wanted = "Give v2" if field.endswith("Options.version") else "Correct that"
    raise ClusterError(f"{where}: {field}: {fault['msg']}. {wanted}.")


def _node_type(group: _Group, where: str) -> dict[str, Any]:
    if "labels" in group.ray_start_params:
        raise ClusterError(
            f"{where}: Ray's autoscaler ignores rayStartParams.labels. Move them to the group's "
            "own labels."
        )
    limits, requests = group.container.resources.limits, group.container.resources.requests
    on_gpus = next((limits[name] for name in limits if name.endswith("gpu")), 0)
    gpus = _amount(group, "GPU", "num-gpus", on_gpus, where)
    cores = _amount(group, "CPU", "num-cpus", limits.get("cpu", requests.get("cpu", 0)), where)
    if gpus or OFFERING_LABEL in group.labels:
        if gpus not in (1, 2) or group.num_of_hosts != 1:
            raise ClusterError(
                f"{where}: a job takes one pod, so give it a limit of 1 or 2 nvidia.com/gpu, and "
                "leave out numOfHosts."
            )
        if not cores:
            raise ClusterError(f"{where}: its container has no cpu among its resources. Add it.")
        if group.min_replicas > group.max_replicas:
            raise ClusterError(f"{where}: minReplicas is above maxReplicas. Lower it.")
    return {
        "resources": {"CPU": cores, "GPU": gpus},
        "labels": group.labels,
        "min_workers": group.min_replicas * group.num_of_hosts,
        "max_workers": group.max_replicas * group.num_of_hosts,
    }


def _amount(group: _Group, name: str, flag: str, of_container: str | float, where: str) -> int:
    """Returns what Ray counts of a resource, in the order in which it looks for it."""
    given = str(group.resources.get(name, group.ray_start_params.get(flag, of_container)))
    try:
        return math.ceil(float(given.removesuffix("m")) / (1000 if given.endswith("m") else 1))
    except (ValueError, OverflowError):
        message = f"{where}: its {name} is {given!r:.80}. Give a number, such as 2 or 1500m."
        raise ClusterError(message) from None
