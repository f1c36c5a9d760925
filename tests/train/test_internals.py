"""Fails when a private name of Ray's or DeepSpeed's moves."""

import subprocess
import sys

OVERRIDES = """
import sys
from millpond_train import driver, ray_internals as ours

# The driver and Train's controller start one after the other, and both import this much.
assert not {"torch", "transformers"} & sys.modules.keys()

for child, parent in [
    (ours.AbortableTrainer, ours.DataParallelTrainer),
    (ours._PlacementGroupOnly, ours.FixedScalingPolicy),
]:
    private = [name for name, value in vars(child).items() if callable(value) and name[0] == "_"]
    assert len(private) >= 3
    for name in private:
        assert hasattr(parent, name), name

from ray.train.v2._internal.execution.controller import TrainController
assert hasattr(TrainController, "abort")
assert ours.usable_cores() >= 1 and ours.usable_memory_bytes() > 1 << 28

from ray.train.torch.config import (
    _set_torch_distributed_env_vars, _setup_torch_process_group, _shutdown_torch
)

from millpond_train import autoscaler_internals

assert hasattr(autoscaler_internals.fake.FakeMultiNodeProvider, "_next_hex_node_id")
assert all(autoscaler_internals.local_head_environment().values())

import deepspeed
from deepspeed.comm.torch import build_shm_op
from millpond_train.deepspeed_internals import forbid_compiled_ops, leave_muon_uncompiled

deepspeed.ops._probe_compatible_ops = None
forbid_compiled_ops()
assert build_shm_op() is None

leave_muon_uncompiled()
assert "torch._inductor.lowering" not in sys.modules
"""


def test_the_private_names_that_we_use_are_still_there():
    # In a process of its own: Ray reads its settings once, when it is imported.
    done = subprocess.run([sys.executable, "-c", OVERRIDES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
