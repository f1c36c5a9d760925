"""The private names of a Ray node that Millpond uses. A test fails when one of them moves.

They are apart from `ray_internals`, which imports Ray Train and torch. Run as a module, this is
the `ray` command without the Ray Client server.
"""

import os
from pathlib import Path

from ray._common.utils import get_system_memory
from ray._private import worker
from ray._private.utils import get_num_cpus


def usable_cores() -> int:
    """Within a container's quota and this process's affinity."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(int(get_num_cpus(override_docker_cpu_warning=True)), affinity or 1))


def usable_memory_bytes() -> int:
    return int(get_system_memory())


def job_logs(submission_id: str, ray_job_id: str | None) -> list[Path]:
    """Returns what a Ray job's driver and workers have printed on this node."""
    folder = Path(vars(worker)["_global_node"].get_logs_dir_path())
    of_workers = folder.glob(f"worker-*-{ray_job_id}-*") if ray_job_id else ()
    return [folder / f"job-driver-{submission_id}.log", *of_workers]


def _ray_without_client_server() -> None:
    """Nothing uses it, no flag leaves it out, and a slow start of it ends the whole head."""
    from ray.scripts import scripts

    vars(scripts)["get_ray_client_dependency_error"] = lambda: ImportError("it is not wanted")
    scripts.main()


if __name__ == "__main__":
    _ray_without_client_server()
