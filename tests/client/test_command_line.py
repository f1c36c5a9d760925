"""The flags, the options and --help follow the recipe's settings, in either distribution."""

import json
import re
import tomllib
from os import PathLike
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from typer.main import get_command

from millpond.cli.app import app
from millpond.options import Options
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.wire.native import NamedJob
from millpond_platform.wire.openpond.job import Job

ROOT = Path(__file__).parents[2]
JOB = "job-0123456789abcdef"


def commands(command, words=()):
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def listed_flags(text):
    return set(re.findall(r"(?m)^  (--[\w-]+)", text))


@pytest.fixture
def light(monkeypatch):
    """As if only millpond-client were installed. tests/e2e/test_installs.py does install it."""
    monkeypatch.setattr("millpond.installation.find_spec", lambda _: None)


def test_the_client_has_an_option_for_each_setting():
    for name, setting in SETTINGS.items():
        annotation = Options.__annotations__[name]
        if setting.choices:
            assert set(get_args(annotation)) == set(setting.choices), name
        elif name in ("model", "chat_template"):
            assert annotation == str | PathLike[str], name
        elif name == "teacher":
            assert set(get_args(annotation)) == {str, Job, NamedJob}
        elif setting.type in (int, float, bool, str) and get_origin(annotation) is not Literal:
            assert annotation is setting.type, name


def test_help_is_whole_and_shows_no_python(millpond):
    for words, command in commands(get_command(app)):
        status, text, _ = millpond(*words, "--help")
        assert (status, re.findall(r"<\w.*>|\bNone\b|x[<>]=", text)) == (0, []), words
        for inner in getattr(command, "commands", {}).values():
            summary = inner.help.partition("\n\n")[0]
            assert "".join(summary.split()) in "".join(text.split())


def test_every_command_takes_json_but_not_as_another_flags_value(command, millpond, sums):
    for words, one in commands(get_command(app)):
        assert hasattr(one, "commands") or "--json" in listed_flags(millpond(*words, "--help")[1])
    _, out, _ = millpond("submit", sums, "--model", "tiny", "--max-usd", 1, "--name", "--json")
    assert re.match(r"Job +job-\w+  --json\n", out)


def test_help_groups_the_flags_and_lists_only_those_that_apply(millpond):
    train, submit, check = (millpond(name, "--help")[1] for name in ("train", "submit", "check"))
    flags = {setting.flag for setting in SETTINGS.values()}
    assert flags <= listed_flags(train) & listed_flags(submit)
    assert flags & listed_flags(check) == {one.flag for one in SETTINGS.values() if one.in_check}
    assert {"--rank", "--rslora"} <= listed_flags(re.search(r"LoRA:\n(.+\n)+", train)[0])
    assert ("--lr X[,Y]" in submit, "--lr X[,Y]" in train) == (True, False)


def test_the_optimizers_settings_reach_the_run_from_flags_and_options(pond, command, sums):
    given = {"lr_schedule": "cosine", "warmup_ratio": 0, "weight_decay": 0.1, "max_grad_norm": 0}
    given |= {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-6}
    flags = [f"{SETTINGS[name].flag}={value}" for name, value in given.items()]
    _, job = command("submit", sums, "--model", "tiny", "--max-usd", 1, "--rslora", *flags)
    other = pond.ann.client.submit(sums, model="tiny", max_usd=1, rslora=True, **given)
    for job_id in (job["id"], other.id):
        pond.tick()
        attempt = pond.ray.attempts[f"{job_id}-1"]
        assert (dict(attempt.run.plan.optimizer_options), attempt.run.plan.rslora) == (given, True)
        attempt.succeed()
        pond.tick()


def test_a_check_on_the_service_gives_the_local_report(command, sums, tiny_model, request):
    flags = ["--show", 5, "--max-examples", 9]
    status, local = command("check", sums, "--model", tiny_model, *flags)
    request.getfixturevalue("light")
    by_name = json.loads(json.dumps(local).replace(str(sums), sums.name))
    assert (status, len(local["shown"])) == (0, 5)
    assert command("check", sums, "--model", "tiny", *flags) == (0, by_name)


@pytest.mark.usefixtures("light")
def test_the_light_client_names_the_package_that_it_lacks(command, sums):
    for arguments in [
        ["serve"],
        ["keys", "list"],
        ["export", JOB, "--gguf", "--out", "out"],
        ["compare", sums.parent],
        ["download", JOB, "--out", "out", "--tensorboard"],
        ["estimate", sums, "--model", "tiny", "--from", "s3://bucket/run"],
        ["estimate", sums, "--model", "tiny", "--chat-template", "nobody/nothing"],
    ]:
        status, said = command(*arguments)
        assert (status, "only millpond-client" in said["error"]["message"]) == (2, True), arguments


def test_the_two_distributions_ask_for_the_same_versions():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert set(client["dependencies"]) < set(whole["dependencies"])
    assert client["requires-python"] == whole["requires-python"]


def test_an_unfinished_parent_is_named_as_the_fault_when_no_model_is_given(pond, command, sums):
    parent = pond.ann.client.submit(sums, model="tiny", max_usd=1).id
    for name in ("estimate", "check"):
        status, said = command(name, sums, "--from", parent)
        assert (status, said["error"]["code"]) == (2, "parent_has_no_adapter"), name
        assert "has published no adapter or model" in said["error"]["message"]
