"""What each cloud's file leaves on the head for its next boot. No cloud, systemd or Ray runs."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[3]
DISKS = {
    "cluster.yaml": "/dev/disk/by-id/google-millpond-state",
    "deploy/aws.yaml": "/dev/disk/by-id/the-attached-volume",
}
FROM_RAY_UP = {
    "RAY_enable_autoscaler_v2": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_CLOUD_INSTANCE_ID": "ray-millpond-head-1-compute",
    "RAY_NODE_TYPE_NAME": "head",
    "RAY_OVERRIDE_RESOURCES": '{"CPU":0}',
}
STAND_IN = f"""#!/bin/bash
[[ $1 == */attach_volume.py ]] && exec echo {DISKS["deploy/aws.yaml"]}
echo "$(basename "$0") $*"
env
"""


def run(home, *command, **variables):
    environment = {"HOME": str(home), "PATH": f"{home}/venv/bin:/usr/bin:/bin"} | variables
    return subprocess.check_output(command, env=environment, cwd=home, text=True)


@pytest.fixture(params=DISKS)
def name(request):
    return request.param


@pytest.fixture
def home(name, tmp_path):
    """After `ray up`, with the head's /etc in it, and a stand-in for each program of the head's."""
    file = YAML(typ="safe").load(ROOT / name)
    assert all((ROOT / source).exists() for source in file["file_mounts"].values())
    for folder in ("venv/bin", "etc/systemd/system"):
        (tmp_path / folder).mkdir(parents=True)
    programs = ["ray", "python", "millpond", "systemctl"]
    programs += ["blkid", "mkdir", "mount", "mountpoint", "chown"]
    for name, text in (dict.fromkeys(programs, STAND_IN) | {"sudo": '#!/bin/bash\n"$@"'}).items():
        (tmp_path / "venv/bin" / name).write_text(text)
        (tmp_path / "venv/bin" / name).chmod(0o700)
    (tmp_path / "etc/fstab").touch()
    setup = file["setup_commands"] + file["head_setup_commands"]
    commands = [one for one in setup if re.search(r"millpond\.env|fstab|ray-tmp", one)]
    for command in 2 * (commands + file["head_start_ray_commands"]):  # it may be run again
        wrapped = f"({command.replace(' /etc/', f' {tmp_path}/etc/')})"  # as Ray wraps it
        said = run(tmp_path, "bash", "-c", wrapped, **FROM_RAY_UP)
    assert "systemctl enable --now millpond-ray millpond\n" in said
    return tmp_path


def test_a_boot_brings_back_the_disk_ray_and_the_service(name, home):
    def started(unit):
        text = (home / "etc/systemd/system" / unit).read_text()
        for line in ("WantedBy=multi-user.target", "RequiresMountsFor=/var/lib/millpond"):
            assert line in text.splitlines()
        command, *variables = run(
            home, *shlex.split(re.search("^ExecStart=(.*)", text, re.M)[1])
        ).splitlines()
        return command, dict(line.split("=", 1) for line in variables)

    [mount] = (home / "etc/fstab").read_text().splitlines()
    assert mount.split()[:2] == [DISKS[name], "/var/lib/millpond"]
    command, variables = started("millpond-ray.service")
    assert command.startswith("python -P -m millpond_train.node_internals start --head --block ")
    assert (FROM_RAY_UP | {"RAY_USAGE_STATS_ENABLED": "0"}).items() <= variables.items()
    assert Path(variables["RAY_TMPDIR"]).stat().st_mode & 0o777 == 0o700
    command, variables = started("millpond.service")
    assert command == "millpond serve --ray-address auto"
    assert variables["MILLPOND_HOME"] == "/var/lib/millpond"
    assert variables["MILLPOND_STORAGE"].startswith("s3://" if "aws" in name else "gs://")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(home):
    units = sorted(map(os.fspath, (home / "etc/systemd/system").iterdir()))
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), checked.returncode) == (2, 0), checked.stderr
    assert "millpond" not in checked.stderr
