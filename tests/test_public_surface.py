"""Every command, flag, route and Python name that has been released is still there."""

import inspect
import json
from pathlib import Path

import pytest
from typer.main import get_command

import millpond
from millpond.cli.app import app
from millpond.options import Options

RELEASED = json.loads((Path(__file__).parent / "fixtures/public-surface.json").read_text())


def flags(command, words):
    yield from (f"{words} {name}" for one in command.params for name in one.opts if "--" in name)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{words} {name}")


def python_names():
    yield from millpond.__all__
    yield from (f"option {name}" for name in Options.__annotations__)
    for name, method in inspect.getmembers(millpond.Client, inspect.isfunction):
        if not name.startswith("_"):
            yield from (f"Client.{name}({one})" for one in inspect.signature(method).parameters)


def routes(api):
    paths = api.openapi()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


@pytest.mark.parametrize("kind", ["flags", "python"])
def test_the_command_and_the_client(kind):
    found = flags(get_command(app), "millpond") if kind == "flags" else python_names()
    assert not {*RELEASED[kind]} - {*found}


def test_the_routes(pond):
    assert not {*RELEASED["routes"]} - {*routes(pond.api)}
