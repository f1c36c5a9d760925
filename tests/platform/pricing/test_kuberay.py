"""deploy/kuberay.yaml, as Millpond and Ray's autoscaler read it. No Kubernetes is used."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from millpond_platform.common.errors import ClusterError
from millpond_platform.pricing.cluster_file import read_cluster_file
from support.runs import free_port

ROOT = Path(__file__).parents[3]
MANIFEST = ROOT / "deploy/kuberay.yaml"
FIRST_GROUP = "groupName: l4-1\n"


def edited(tmp_path, *changes):
    text = MANIFEST.read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    (path := tmp_path / "kuberay.yaml").write_text(text)
    return path


def offerings(path):
    file = read_cluster_file(path)
    return [file.offering(kind, None) for kind in file.node_types]


def test_its_gpu_groups_are_offerings():
    assert [(o.id, o.gpu_type, o.gpu_count, o.hourly_rate) for o in offerings(MANIFEST)] == [
        ("l4-1", "NVIDIA L4", 1, 850_000),
        ("l4-2", "NVIDIA L4", 2, 2_000_000),
        ("a100-1", "NVIDIA A100-SXM4-80GB", 1, 5_070_000),
        ("h100-1", "NVIDIA H100 80GB HBM3", 1, 6_880_000),
        ("h100-2", "NVIDIA H100 80GB HBM3", 2, 13_760_000),
    ]


def test_ray_reads_the_same_groups_and_launches_one_pod_of_the_right_one(tmp_path):
    other_spellings = edited(
        tmp_path,
        *("cpu: 6,", "cpu: 5500m,", "gpu: 2, cpu: 20", 'gpu: "2", cpu: 19.5'),
        *("groupName: a100-1\n", 'groupName: big\n      resources: {CPU: "3", GPU: "2"}\n'),
    )
    cases = [(MANIFEST, index) for index in range(5)] + [(other_spellings, 2)]
    wanted = [(path, offerings(path)[index]) for path, index in cases]
    asked = [(str(path), one.placement.labels, one.gpu_count) for path, one in wanted]
    command = [sys.executable, "-P", ROOT / "tests/support/kuberay_autoscaler.py"]
    said = subprocess.check_output(command, input=json.dumps(asked), text=True)

    for (path, index), outcome in zip(cases, json.loads(said.splitlines()[-1]), strict=True):
        file, types = read_cluster_file(path), outcome["config"]["available_node_types"]
        group = file.node_types[index].name
        assert {name: count for name, count in outcome["replicas"].items() if count} == {group: 1}
        # A pod with no machine looks like one that boots, which `Stock` has to allow for.
        assert (outcome["pending"], outcome["failed"]) == ([group], 0)
        assert file.most_nodes == outcome["config"]["max_workers"]
        for kind in file.node_types:
            resources, most = types[kind.name]["resources"], types[kind.name]["max_workers"]
            assert (kind.cores, kind.gpus, kind.most_nodes) == (
                resources["CPU"],
                resources["GPU"],
                most,
            )


def test_its_parts_fit_together_and_ray_is_closed_to_others():
    objects = list(YAML(typ="safe").load_all(MANIFEST))
    [spec] = [one["spec"] for one in objects if one["kind"] == "RayCluster"]
    head = spec["headGroupSpec"]["template"]["spec"]
    assert (spec["rayVersion"], spec["authOptions"]) == (version("ray"), {"mode": "token"})
    assert spec["headGroupSpec"]["rayStartParams"]["dashboard-host"] == "127.0.0.1"
    [container], dockerfile = head["containers"], (ROOT / "deploy/Dockerfile").read_text()
    assert f"/usr/local/bin/{container['command'][0]}\n" in dockerfile
    assert f"USER {head['securityContext']['runAsUser']}:" in dockerfile
    settings = {one["name"]: Path(one["value"]) for one in container["env"]}

    def holder(pod, path):
        mounts = pod["containers"][0]["volumeMounts"]
        [name] = [one["name"] for one in mounts if path.is_relative_to(one["mountPath"])]
        [volume] = [one for one in pod["volumes"] if one["name"] == name]
        return volume.get("configMap") or volume["persistentVolumeClaim"]

    claims = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"].endswith("Claim")}
    for pod in [head, *(group["template"]["spec"] for group in spec["workerGroupSpecs"])]:
        shared = claims[holder(pod, settings["MILLPOND_STORAGE"])["claimName"]]
        assert shared["accessModes"] == ["ReadWriteMany"]
    own = claims[holder(head, settings["MILLPOND_HOME"])["claimName"]]
    assert own["accessModes"] == ["ReadWriteOnce"]
    [made] = YAML(typ="safe").load(ROOT / "deploy/kustomization.yaml")["configMapGenerator"]
    assert holder(head, settings["MILLPOND_CLUSTER"]) == {"name": made["name"]}
    assert made["files"] == [settings["MILLPOND_CLUSTER"].name] == [MANIFEST.name]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("kind: RayCluster", "kind: RayService", "0 objects of the kind RayCluster"),
        ("Autoscaling: true", "Autoscaling: false", "enableInTreeAutoscaling is not true"),
        ("    version: v2", "    # version: v2", "autoscalerOptions.version: .*Give v2"),
        ("Seconds: 180", "Seconds: 5", "idleTimeoutSeconds: .* 60"),
        ('"0.85"', "0.85", "group l4-1: labels.millpond.io/hourly-usd is 0.85, .*quotes"),
        ("        millpond.io/offering: l4-2\n", "", "group l4-2: .*offering is missing"),
        ("gpu: 2,", "gpu: 8,", "group l4-2: .*1 or 2 nvidia.com/gpu"),
        ("nvidia.com/gpu: 1, ", "", "group l4-1: .*1 or 2 nvidia.com/gpu"),
        (FIRST_GROUP, f"{FIRST_GROUP}      numOfHosts: 2\n", "group l4-1: .*numOfHosts"),
        ("cpu: 6,", "cpu: six,", "group l4-1: its CPU is 'six'"),
        ("cpu: 6, ", "", "group l4-1: .*no cpu"),
        ("minReplicas: 0", "minReplicas: 9", "group l4-1: minReplicas is above"),
        ("maxReplicas: 4", "maxReplicas: many", r"workerGroupSpecs\.0\.maxReplicas"),
        ("groupName: l4-2", "groupName: l4-1", "another group has that groupName"),
        ("store {object", "store {labels: a=b, object", "ignores rayStartParams.labels"),
    ],
)
def test_a_mistake_is_named(old, new, said, tmp_path):
    with pytest.raises(ClusterError, match=said):
        read_cluster_file(edited(tmp_path, old, new))


def test_a_pinned_image_gives_the_workers_digest(tmp_path):
    digest = f"sha256:{'ab' * 32}"
    pinned = edited(tmp_path, "millpond:my-tag", f"millpond@{digest}")
    assert [read_cluster_file(path).image_digest for path in (pinned, MANIFEST)] == [digest, None]


def test_serve_says_what_to_do_with_either_file(millpond, tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text((ROOT / "cluster.yaml").read_text().replace("type: gcp", "type: kuberay"))
    for path, said in ((file, "manifest of the RayCluster"), (MANIFEST, "Apply it with kubectl")):
        status, _, error = millpond("serve", "--cluster", path, "--port", free_port())
        assert (status, said in error) == (2, True), error
