"""A cluster with no autoscaler, whose machines say by their labels what they offer."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from millpond import Client
from support.cluster import kill_tree, ray_head, wait_until
from support.serving import Serving

# `ray start --address` refuses to join a Ray that is held to loopback.
MACHINE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

address, gpus, labels = sys.argv[1], int(sys.argv[2]), dict(a.split("=") for a in sys.argv[3:])
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
sizes = dict(num_cpus=2, num_gpus=gpus, object_store_memory=90_000_000)
node = Node(RayParams(gcs_address=address, labels=labels, **ports, **sizes), head=False)
signal.pause()
"""


@contextmanager
def machine(head, gpus, offering, price):
    labels = [f"millpond.io/offering={offering}", f"millpond.io/hourly-usd={price}"]
    variables = {"CUDA_VISIBLE_DEVICES": "998,999", "MILLPOND_IMAGE_DIGEST": f"sha256:{'a' * 64}"}
    command = [sys.executable, "-c", MACHINE, head.address, str(gpus), *labels]

    def nodes():
        return len(head.get("/api/v0/nodes")["data"]["result"]["result"])

    before = nodes()
    process = subprocess.Popen(command, env=head.environment | variables)
    try:
        wait_until(lambda: nodes() > before, 60)  # two that start at once take the same sockets
        yield
    finally:
        kill_tree(process)


@pytest.mark.slow
def test_offerings_come_from_labels_and_a_job_runs_on_its_machine(tiny_model, sums, tmp_path):
    with (
        ray_head("--num-cpus=1") as head,
        machine(head, 2, "rack", "4.98"),
        machine(head, 1, "mislabelled", "free"),
    ):
        flags = ["--ray-address", head.address, "--local-model", f"tiny={tiny_model}"]
        with (
            Serving(tmp_path / "home", *flags, environment=head.environment) as serving,
            Client(serving.url, serving.key) as client,
        ):
            offered = wait_until(lambda: client.gpus().offerings)
            assert [(one.availability_id, one.total_hourly_usd) for one in offered] == [
                ("rack-1", 2.49),
                ("rack-2", 4.98),
            ]
            job = client.submit(sums, model="tiny", max_usd=1, max_steps=1)
            assert client.wait(job.id, timeout=300).state == "succeeded"
            [given] = [e.data for e in client.events(job.id) if e.type == "gpu_allocation_state"]
            assert given["workerImageDigest"] == f"sha256:{'a' * 64}"
            actors = head.get("/api/v0/actors")["data"]["result"]["result"]
            [worker] = [one for one in actors if one["class_name"] == "RayTrainWorker"]
            assert worker["node_id"] == given["physicalWorkerId"]
