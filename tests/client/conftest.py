import json

import pytest


@pytest.fixture
def command(pond, millpond, monkeypatch):
    monkeypatch.setenv("MILLPOND_URL", f"{pond.url}/")
    monkeypatch.setenv("MILLPOND_API_KEY", f"{pond.ann.key}\r\n")
    monkeypatch.setenv("MILLPOND_HOME", str(pond.service.settings.home))

    def call(*arguments):
        status, out, _ = millpond(*arguments, "--json")
        return status, json.loads(out)

    return call
