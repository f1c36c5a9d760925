"""Real run folders, trained by the real worker under DeepSpeed and gloo, but without Ray."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

from millpond.cli.local.tuned_models import read_parent
from millpond.parents import adapter_folder
from millpond_platform.common import errors
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.progress import Observer
from millpond_platform.planning.check import check_with_parent
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.prepare import make_plan
from millpond_platform.runs.adapter_files import read_folder
from millpond_platform.runs.folder import Placement, Run, RunFolder
from millpond_platform.runs.tensor_files import streamed
from millpond_platform.spec.execution import Hardware, Rates
from millpond_platform.spec.recipe_input import build_recipe
from millpond_platform.system.settings import Settings
from millpond_serve.launch.head import free_ports

CPU = Hardware(
    "cpu",
    "a test CPU",
    16 << 30,
    native_bf16=False,
    cores=2,
    rates=Rates(2e11, None, 2e10, 1e-5, 2e-7, 2),
)
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def prepare(
    model,
    data,
    *,
    recipe=None,
    held_out=(),
    template=None,
    scratch=None,
    parent=None,
    after=None,
    **flags,
):
    file = None
    if recipe:
        file = scratch.with_name(f"{scratch.name}-recipe.json")
        file.write_text(json.dumps(recipe))
    built = build_recipe(
        file,
        {"model": str(model), "chat_template": template and template.read_text(), **flags},
        print,
    )
    request = DataPaths([data], held_out)
    if after:  # as the commands do it, with all that the parent hands down
        adapter = read_parent(str(after))
        checked = check_with_parent(built, request, adapter, Settings(), Observer())
        return checked, make_plan(checked, observer=Observer(), parent=adapter)
    checked = check_with_parent(built, request, None, Settings(), Observer())
    return checked, make_plan(
        checked,
        observer=Observer(),
        parent=parent and read_folder(adapter_folder(str(parent))),
    )


def make_run(path, model, data, **options):
    checked, prepared = prepare(model, data, scratch=path, **options)
    return create_run(RunFolder(str(path)), checked, prepared)


def create_run(folder, checked, prepared):
    settings, limits = checked.recipe.millpond, checked.recipe.resource_limits
    execution = choose_execution(
        prepared.plan, prepared.train, checked.shape, CPU, settings, limits, print
    )
    run = Run(
        plan=prepared.plan,
        limits=limits,
        settings=settings,
        execution=execution,
        placement=Placement(resource="CPU"),
    )
    folder.create(run, prepared.train, prepared.held_out, prepared.template, prepared.parent)
    return folder


def broken_off(folder, path, **changes):
    """A copy, as if it had been killed after its first step."""
    shutil.copytree(str(folder), path)
    shutil.rmtree(path / "adapter")
    for later in sorted((path / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    copy = RunFolder(str(path))
    copy.storage.write("run.json", copy.run().model_copy(update=changes).to_json())
    return copy


def state_of(number):
    """A checkpoint's tensors, for a test that trains nothing."""
    return streamed({"weight/a": np.full((2, 2), number, np.float32)})


def free_port():
    return free_ports(1)[0]


def train_all(folders):
    """One attempt at each run. A process trains many, since imports take longer than they do."""
    for workers in (1, 2):
        batch = [folder for folder in folders if folder.run().execution.workers == workers]
        if not batch:
            continue
        jobs = [(str(folder), folder.begin_attempt(folder.effective_run())) for folder in batch]
        outcomes = run_workers(workers, jobs, Path(str(batch[0])).parent)
        for folder, outcome in zip(batch, outcomes, strict=True):
            error = outcome and getattr(errors, outcome[0])(outcome[1])
            folder.end_attempt(folder.run().plan, error)


def run_workers(workers, jobs, scratch, script="gloo_worker.py"):
    outcomes = scratch / "outcomes.json"
    shared = os.environ | _ON_THE_CPU
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(workers),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    argv = [str(Path(__file__).with_name(script)), json.dumps(jobs), str(outcomes)]
    # As on Ray, neither two workers nor two attempts may share an interpreter's order of sets.
    is_resumed = any(attempt > 1 for _, attempt in jobs)
    servers = [_fork_server((rank + is_resumed) % 2) for rank in range(workers)]
    for rank, server in enumerate(servers):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        print(json.dumps({"argv": argv, "environment": environment}), file=server.stdin, flush=True)
    assert [server.stdout.readline() for server in servers] == ["0\n"] * workers
    return json.loads(outcomes.read_text())


@cache
def _fork_server(number):
    """Starts one of two. Each ends when this process does, which closes its input."""
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | _ON_THE_CPU, text=True, **pipes)
