"""A list of names stands in for the compiler's own cache, since a real build takes seconds."""

from types import SimpleNamespace

import pytest
import torch

from millpond_platform.packing.fast_paths import GPU_PATHS, FastPath
from millpond_platform.runs.kernel_cache import KernelCache
from millpond_train.worker.stored_builds import StoredBuilds


@pytest.fixture
def store(tmp_path):
    return tmp_path / "kernels"


@pytest.fixture
def start_node(store, tmp_path, monkeypatch):
    """Loads a model on a new node, and returns the kernels that it had to build."""
    for name, value in KernelCache(str(store), "secret").variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_RANK", "0")

    def start(needed=("attention",), gpu="H100", config="{}", paths=tuple(FastPath)):
        found = set()

        def load(kernels):
            found.update(kernels.decode().split())
            return SimpleNamespace(inductor_artifacts=found)

        saved = " ".join(needed).encode(), SimpleNamespace(inductor_artifacts=needed)
        monkeypatch.setattr(torch.compiler, "load_cache_artifacts", load)
        monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: saved)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
        (tmp_path / "config.json").write_text(config)
        run = SimpleNamespace(
            execution=SimpleNamespace(fast_paths=paths),
            settings=SimpleNamespace(deterministic=False),
            plan=SimpleNamespace(loss_temperature=1, is_full=False, heads=()),
        )
        if builds := StoredBuilds.of(run, tmp_path):
            builds.load()
            builds.save()
        return {*needed} - found

    return start


def test_a_new_node_builds_only_what_none_like_it_has(start_node, store):
    assert start_node() == {"attention"}
    files = [*store.iterdir()]
    assert start_node() == set()
    assert [*store.iterdir()] == files
    assert start_node(gpu="L4") == start_node(config='{"head_dim": 64}') == {"attention"}
    assert start_node(needed=("attention", "loss")) == {"loss"}
    assert start_node(needed=("attention", "loss")) == set()


def test_a_damaged_file_is_built_again_and_replaced(start_node, store):
    start_node()
    [file] = store.iterdir()
    file.write_bytes(file.read_bytes() + b" loss")
    assert start_node() == {"attention"}
    assert start_node() == set()


def test_a_storage_that_fails_costs_only_the_builds(start_node, store, caplog):
    store.touch()  # where the folder should be
    assert start_node() == {"attention"}
    assert caplog.messages == [
        "The stored kernels cannot be loaded.",
        "The kernels cannot be stored.",
    ]


def test_a_run_that_compiles_nothing_leaves_the_storage_alone(start_node, store):
    start_node(paths={*FastPath} - GPU_PATHS)
    assert not store.exists()
