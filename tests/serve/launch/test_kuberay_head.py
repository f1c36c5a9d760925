"""The command of KubeRay's head container, with a stand-in for Ray and for the service."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "deploy/kuberay-head.sh"
GENERATED = "ray start --head  --block  --resources='{\"a b\":1}' "
STAND_IN = """#!/bin/bash
name=$(basename "$0")
trap 'echo "$name stopped"; exit' TERM
(IFS='|'; echo "$name $*")
touch "$0.up"
until [ -e "$0.fails" ]; do sleep 0.02; done
exit 1
"""


@pytest.mark.parametrize(
    ("failing", "status", "stopped"),
    [(None, 0, ["millpond", "python"]), ("python", 1, ["millpond"]), ("millpond", 1, ["python"])],
)
def test_ray_and_the_service_end_together(failing, status, stopped, tmp_path):
    waiting = f"#!/bin/bash\nuntil [ -e {tmp_path}/python.up ]; do sleep 0.02; done"
    for name, text in {"python": STAND_IN, "millpond": STAND_IN, "ray": waiting}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o700)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "KUBERAY_GEN_RAY_START_CMD": GENERATED}
    command = [SCRIPT, "--port", "1"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as head:
        started = [head.stdout.readline().strip() for _ in range(2)]
        (tmp_path / f"{failing}.fails").touch() if failing else head.terminate()
        assert head.stdout.read().splitlines() == [f"{name} stopped" for name in stopped]
    assert head.returncode == status
    assert started == [
        'python -P|-m|millpond_train.node_internals|start|--head|--block|--resources={"a b":1}',
        "millpond serve|--ray-address|auto|--port|1",
    ]
