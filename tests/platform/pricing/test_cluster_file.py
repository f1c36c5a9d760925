import json
import subprocess
import sys
from pathlib import Path

import pytest

from millpond_platform.common.errors import ClusterError
from millpond_platform.pricing.cluster_file import read_cluster_file
from millpond_platform.pricing.offerings import local_inventory
from support.runs import CPU
from support.scripted import node

ROOT = Path(__file__).parents[3]
GCP, SIMULATED = ROOT / "cluster.yaml", ROOT / "examples/simulated-cluster.yaml"
AWS = ROOT / "deploy/aws.yaml"
RAYS_VALIDATION = """
import json, pathlib, sys
from millpond_platform.pricing.cluster_file import ClusterError, read_cluster_file
from millpond_train.cluster.autoscaler_internals import prepare_config, validate_as_ray_does

def outcome(path):
    try:
        validate_as_ray_does(file := read_cluster_file(path), path)
    except ClusterError as error:
        return str(error)
    return prepare_config(file.document)

print(json.dumps([outcome(pathlib.Path(name)) for name in sys.argv[1:]]))
"""


def edited(tmp_path, old, new):
    assert old in GCP.read_text()
    (path := tmp_path / "cluster.yaml").write_text(GCP.read_text().replace(old, new, 1))
    return path


def offerings(path, machine=None):
    file = read_cluster_file(path)
    return [file.offering(kind, machine) for kind in file.node_types]


def test_the_gcp_file_offers_three_gpus_in_two_sizes():
    assert [(o.gpu_type, o.gpu_count, o.provider, o.hourly_rate) for o in offerings(GCP)] == [
        ("NVIDIA L4", 1, "gcp", 850_000),
        ("NVIDIA L4", 2, "gcp", 2_000_000),
        ("NVIDIA A100-SXM4-80GB", 1, "gcp", 5_070_000),
        ("NVIDIA A100-SXM4-80GB", 2, "gcp", 10_140_000),
        ("NVIDIA H100 80GB HBM3", 1, "gcp-spot", 3_000_000),
        ("NVIDIA H100 80GB HBM3", 2, "gcp-spot", 6_000_000),
    ]


def test_the_aws_file_offers_four_gpus():
    assert [(o.id, o.gpu_type, o.provider, o.region) for o in offerings(AWS)] == [
        ("l4-1", "NVIDIA L4", "aws", "us-east-1"),
        ("a10g-1", "NVIDIA A10G", "aws", "us-east-1"),
        ("l40s-1", "NVIDIA L40S", "aws", "us-east-1"),
        ("l40s-spot-1", "NVIDIA L40S", "aws-spot", "us-east-1"),
        ("h100-1", "NVIDIA H100 80GB HBM3", "aws", "us-east-1"),
    ]


@pytest.mark.parametrize(("label", "rate"), [("", 1_600_000), ('millpond.io/hourly-usd: "0"', 0)])
def test_a_node_type_with_no_price_takes_the_going_rate_and_only_0_is_free(label, rate, tmp_path):
    pair = offerings(edited(tmp_path, 'millpond.io/hourly-usd: "2.00"', label))[1]
    assert (pair.gpu_count, pair.hourly_rate, pair.is_at_going_rate) == (2, rate, not label)


def test_ray_accepts_each_file_and_adds_none_of_its_own_commands(tmp_path):
    wrong = edited(tmp_path, "    max_workers: 4\n    node_config", "    most: 4\n    node_config")
    # In a process of its own: Ray reads its settings once, when it is imported.
    command = [sys.executable, "-c", RAYS_VALIDATION, GCP, AWS, SIMULATED, wrong]
    gcp, aws, simulated, refusal = json.loads(subprocess.check_output(command).splitlines()[-1])

    assert simulated["cluster_name"] == "simulated"
    assert "node type l4-1: " in refusal
    assert "'most' was unexpected" in refusal
    assert not any(text in json.dumps([gcp, aws]) for text in ("0.0.0.0", "ray-wheels"))
    types = gcp["available_node_types"]
    assert types.pop("head")["node_config"]["disks"][1]["autoDelete"] is False
    for name, entry in types.items():
        machine, scheduling = entry["node_config"], entry["node_config"]["scheduling"]
        assert (entry["min_workers"], scheduling["onHostMaintenance"]) == (0, "TERMINATE")
        assert "devstorage" in machine["serviceAccounts"][0]["scopes"][0]
        assert (scheduling.get("provisioningModel") == "SPOT") == ("spot" in name)
    assert aws["provider"]["cache_stopped_nodes"] is False
    for name, entry in aws["available_node_types"].items():
        machine, role = entry["node_config"], "head" if name == "head" else "worker"
        assert machine["IamInstanceProfile"] == {"Name": f"millpond-{role}"}
        assert ("InstanceMarketOptions" in machine) == ("spot" in name)
        assert ("poweroff" in machine.get("UserData", "")) == (role == "worker")
    for key in ("setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        assert aws[key] == gcp[key]  # so that a fix to one reaches the other
    for key in ("head_setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        subprocess.run(["bash", "-n"], input="\n".join(gcp[key]), text=True, check=True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  type: gcp", "\ttype: gcp", "line 10 has a tab in its indent"),
        ('"0.85"', "0.85", "node type l4-1: labels.millpond.io/hourly-usd is 0.85, .*quotes"),
        ('"0.85"', '"$0.85"', "node type l4-1: labels.millpond.io/hourly-usd .*cannot select"),
        ('"0.85"', '"1e3"', "node type l4-1: labels.millpond.io/hourly-usd .*plain number"),
        ("io/hourly-usd", "io/hourly_usd", "node type l4-1: .*mean millpond.io/hourly-usd"),
        ("gpu: H100", "gpu: H1OO", "node type h100-spot-1: labels.millpond.io/gpu .*Choose from"),
        ("      millpond.io/gpu: L4\n", "", "node type l4-1: labels.millpond.io/gpu is missing"),
        ("      millpond.io/offering: l4-2\n", "", "node type l4-2: .*offering is missing"),
        ("offering: l4-2", "offering: l4-1", "node type l4-2: .*that of l4-1 too"),
        ("market: spot", "market: cheap", "node type h100-spot-1: labels.millpond.io/market"),
        ("GPU: 2", "GPU: 8", "node type l4-2: resources.GPU is 8"),
        ("GPU: 1", 'GPU: "1"', "node type l4-1: resources.GPU is '1'"),
        ("CPU: 8, ", "", "node type l4-1: resources.CPU is missing"),
        ("{CPU: 0}", "{GPU: 1}", "node type head: resources.GPU"),
        ("min_workers: 0", "min_workers: 5", "node type l4-1: min_workers is above"),
        ("  l4-1:", "  L4.1:", "node type L4.1: GCP makes the name a label"),
        ("minutes: 3", "minutes: 0.1", "idle_timeout_minutes is 0.1"),
        ("head_node_type: head", "head_node_type: [1]", "head_node_type is"),
        ("available_node_types:", "node_types:", "available_node_types must be a mapping"),
        ("  l4-2:", "  l4-1:", "duplicate key"),
        ("head_node_type: head", "head_node_type: head\ndocker: ray", "docker must be a mapping"),
    ],
)
def test_a_mistake_is_named(old, new, said, tmp_path):
    with pytest.raises(ClusterError, match=said):
        read_cluster_file(edited(tmp_path, old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "saved.yaml").write_text(GCP.read_text(), encoding=encoding, newline="\r\n")
    assert offerings(tmp_path / "saved.yaml") == offerings(GCP)


def test_simulated_timings_never_calibrate_real_hardware():
    real = [*offerings(GCP), *local_inventory(CPU, [node()], 0).offerings]
    simulated = offerings(SIMULATED, CPU)
    assert {one.provider for one in simulated} == {"simulated"}
    assert not {one.cohort for one in simulated} & {one.cohort for one in real}


def test_an_image_that_is_pinned_gives_the_workers_digest(tmp_path):
    digest = f"sha256:{'ab' * 32}"
    pinned = edited(tmp_path, "auth:", f"docker: {{image: 'millpond@{digest}'}}\nauth:")
    assert [read_cluster_file(path).image_digest for path in (pinned, GCP)] == [digest, None]
