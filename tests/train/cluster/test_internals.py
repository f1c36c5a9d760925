"""Fails when a private name of Ray's or DeepSpeed's moves."""

import subprocess
import sys

OVERRIDES = """
import sys
from ray.train.torch import TorchConfig, TorchTrainer
from millpond_train.cluster import driver, ray_internals as ours
from millpond_train import node_internals

# The driver imports this much before a worker can start.
assert not {"transformers", "deepspeed"} & sys.modules.keys()
assert issubclass(ours.AbortableTrainer, TorchTrainer)
assert issubclass(ours.OneNodeConfig().backend_cls, TorchConfig().backend_cls)

for child in (ours.AbortableTrainer, ours._PlacementGroupOnly):
    private = [name for name, value in vars(child).items() if callable(value) and name[0] == "_"]
    assert len(private) >= 3
    for name in private:
        assert hasattr(child.__base__, name), name

# `abort` asks this of the controller's handle, and passes over what Ray then raises.
import inspect
from ray.train.v2._internal.execution.controller import TrainController
inspect.signature(TrainController.abort).bind("self")

import os, psutil
assert 1 << 28 < node_internals.usable_memory_bytes() <= psutil.virtual_memory().total
os.environ["RAY_USE_MULTIPROCESSING_CPU_COUNT"] = "1"  # whatever this container's quota
cores = os.sched_getaffinity(0)
assert node_internals.usable_cores() == len(cores)
os.sched_setaffinity(0, [min(cores)])
assert node_internals.usable_cores() == 1
os.sched_setaffinity(0, cores)

from ray._private.node import Node
assert callable(Node.get_logs_dir_path) and node_internals.worker._global_node is None

from ray.scripts import scripts
assert "get_ray_client_dependency_error" in scripts.start.callback.__wrapped__.__code__.co_names

from millpond_train.cluster import autoscaler_internals

assert hasattr(autoscaler_internals.fake.FakeMultiNodeProvider, "_next_hex_node_id")
assert all(autoscaler_internals.local_head_environment().values())

import deepspeed
from deepspeed.comm.torch import build_shm_op
from millpond_train.engine.deepspeed_internals import avoid_compilers

deepspeed.ops._probe_compatible_ops = None
avoid_compilers()
assert build_shm_op() is None
assert "torch._inductor.lowering" not in sys.modules
"""


def test_the_private_names_that_we_use_are_still_there():
    # In a process of its own: Ray reads its settings once, when it is imported.
    done = subprocess.run([sys.executable, "-c", OVERRIDES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
