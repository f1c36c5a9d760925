"""Runs Ray's own autoscaler on a manifest, with a script in Kubernetes' place, and prints JSON.

It runs in a process of its own, since Ray reads its settings once, when it is imported.
"""

import json
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import yaml
from ray.autoscaler._private.kuberay import autoscaling_config
from ray.autoscaler.v2 import autoscaler
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay import cloud_provider
from ray.autoscaler.v2.instance_manager.config import KubeRayConfigReader
from ray.autoscaler.v2.utils import ClusterStatusParser
from ray.core.generated import autoscaler_pb2, common_pb2


class Kubernetes:
    """It makes the pods that are asked for, and never finds them a machine."""

    def __init__(self, cluster):
        self.cluster, self.groups = cluster, cluster["spec"]["workerGroupSpecs"]
        for group in self.groups:
            group["replicas"] = 0  # the default in KubeRay's schema

    def get(self, path):
        if path.startswith("rayclusters/"):
            return self.cluster
        pods = [pod("head", "headgroup", 0)]
        for group in self.groups:
            pods += [pod("worker", group["groupName"], n) for n in range(group["replicas"])]
        return {"metadata": {"resourceVersion": "1"}, "items": pods}

    def patch(self, path, changes):
        for change in changes:
            *_, index, field = change["path"].split("/")
            self.groups[int(index)][field] = change["value"]


def pod(kind, group, number):
    labels = {"ray.io/node-type": kind, "ray.io/group": group}
    return {"metadata": {"name": f"{group}-{number}", "labels": labels}, "spec": {}, "status": {}}


def claim(labels, gpus):
    """The state of a cluster with one pending placement group, as the service makes them."""
    operator = common_pb2.LABEL_OPERATOR_IN
    rules = [{"label_key": k, "operator": operator, "label_values": [v]} for k, v in labels.items()]
    bundle = {"resources_bundle": {"GPU": gpus}, "label_selectors": [{"label_constraints": rules}]}
    head = {"node_id": b"head", "instance_id": "headgroup-0", "ray_node_type_name": "headgroup"}
    head |= {"status": autoscaler_pb2.RUNNING, "total_resources": {"node:__internal_head__": 1}}
    return autoscaler_pb2.ClusterResourceState(
        node_states=[head],
        pending_gang_resource_requests=[{"requests": [bundle]}],
    )


def scale_up(manifest, labels, gpus):
    [cluster] = [one for one in yaml.safe_load_all(manifest) if one["kind"] == "RayCluster"]
    kubernetes = Kubernetes(cluster)
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    with (
        patch.object(cloud_provider, "KubernetesHttpApiClient", return_value=kubernetes),
        patch.object(autoscaler, "get_cluster_resource_state", return_value=claim(labels, gpus)),
    ):
        scaler = autoscaler.Autoscaler("test", KubeRayConfigReader(lambda: config), Mock())
        state = [scaler.update_autoscaling_state() for _ in range(3)][-1]
    return {
        "config": config,
        "replicas": {one["groupName"]: one["replicas"] for one in kubernetes.groups},
        "pending": [one.ray_node_type_name for one in ClusterStatusParser._parse_pending(state)],
        "failed": len(state.failed_instance_requests),
    }


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    print(json.dumps([scale_up(Path(path).read_text(), *claimed) for path, *claimed in asked]))
