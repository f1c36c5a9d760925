import gc
import json
import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

# Set before any library reads them: tests reach nothing but loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/site")])
)

if find_spec("hypothesis"):  # a bare GPU box, which runs only train/step, has none
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Begun last, one of these would run on while the other core had nothing to do. A worker takes its
# next file when it has two tests left, so files of one test lead, or one worker would get them all.
LONGEST_FILES = [
    "faults/test_faults.py",
    "e2e/test_demo.py",
    "e2e/test_service.py",
    "e2e/test_private_ray.py",
    "e2e/test_simulated_cluster.py",
    "e2e/test_installs.py",
    "e2e/test_gguf.py",
    "train/worker/test_loop.py",
    "train/model/test_families.py",
    "client/local/test_on_a_cluster.py",
    "serve/reconciler/test_lifecycle.py",
    "train/engine/test_methods.py",
    "train/worker/test_warm_workers.py",
    "train/engine/test_grpo.py",
    "train/engine/test_distillation_and_ppo.py",
    "train/engine/test_parent.py",
    "train/engine/test_added_tokens.py",
    "train/engine/test_tuned_parents.py",
    "train/engine/test_engine.py",
    "serve/reconciler/test_nodes.py",
    "train/worker/test_nf4_runs.py",
]


def pytest_addoption(parser):
    parser.addoption("--bf16", action="store_true", help="run train/step in bf16 on the CPU too")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def millpond_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["MILLPOND_HOME"] = str(home)
    # Read by the processes that tests start. The demo, which needs the real cache, is given it.
    os.environ["HF_HUB_CACHE"] = str(home / "hub")
    return home


@pytest.fixture(scope="session", autouse=True)
def quiet_bitsandbytes():
    """Stock PEFT imports it, and it would look for a kernel on the Hub."""
    if "peft" in sys.modules:
        from millpond_train.step.nf4 import import_bitsandbytes

        import_bitsandbytes()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A two-layer random Llama with a ChatML tokenizer, in a folder."""
    from support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny-llama"), "llama")


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """Twelve chats of unlike lengths, which share a system prompt."""
    from support.rows import sum_chats, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", sum_chats(12))


@pytest.fixture
def millpond(capfd):
    """Runs a command in this process, and gives its status, standard output and standard error."""
    from millpond.cli.app import run

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return call


@pytest.fixture
def check(millpond, tiny_model):
    """The JSON of `millpond check`, with every row shown, and its exit status under `exit`."""

    def call(*arguments, model=tiny_model):
        status, out, _ = millpond("check", "--model", model, "--show", 1000, "--json", *arguments)
        return json.loads(out) | {"exit": status}

    return call


@pytest.fixture(scope="session")
def new_postgres_database():
    from support.postgres import running_postgres

    with running_postgres() as postgres:
        yield postgres.new_database


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/millpond.db"
    return request.getfixturevalue("new_postgres_database")()


@pytest.fixture
def start_pond(tiny_model, tmp_path, caplog):
    """Starts the service without Ray, at a dollar for 1,000 seconds, with the model `tiny`."""
    from millpond_platform.system.settings import ServiceSettings
    from support.service import running_pond, without_fsync

    with without_fsync(), ExitStack() as stack:

        def start(gpus=0, **settings):
            usual = {
                "home": tmp_path / "home",
                "hourly_usd": 3.6,
                "local_models": {"tiny": tiny_model},
            }
            return stack.enter_context(running_pond(ServiceSettings(**usual | settings), gpus))

        yield start
    # The reconciler and the routes log a fault and go on, which would hide it.
    assert not [
        one for one in caplog.get_records("call") if one.exc_info and one.name == "ray.serve"
    ]


@pytest.fixture
def pond(start_pond):
    return start_pond()


@pytest.fixture
def tiny(tiny_model):
    """The protocol's reference to the registered model."""
    from support.openpond import base_model

    return base_model(folder=tiny_model)
