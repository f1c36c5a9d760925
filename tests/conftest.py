import json
import os

import pytest
from hypothesis import settings

# Set before any library reads them: tests reach nothing but loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def millpond_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["MILLPOND_HOME"] = str(home)
    return home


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
