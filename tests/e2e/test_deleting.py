"""A deleted job leaves nothing in the service's home, in Ray's records or in its logs."""

import pytest

from millpond import Client, InputError
from support.cluster import wait_until
from support.remnants import MARKER, marked_job
from support.serving import Serving

pytestmark = pytest.mark.slow


def test_a_real_job_is_gone_from_the_service_and_from_ray(tiny_model, tmp_path):
    def remnants():
        files = (path for place in places for path in place.rglob("*") if path.is_file())
        return [str(path) for path in files if MARKER.encode() in path.read_bytes()]

    with (
        Serving(tmp_path / "home", "--local-model", f"tiny={tiny_model}") as serving,
        Client(serving.url, serving.key) as client,
    ):
        places = [serving.home, serving.ray_folder()]
        job = marked_job(client, tmp_path)
        assert client.wait(job).state == "succeeded"
        assert MARKER in str(serving.ask_ray("/api/jobs/"))
        assert remnants()

        client.set_team("default", quota=client.files().team.used_bytes)
        (large := tmp_path / "large.jsonl").write_bytes(b"x" * 15_000_000)
        with pytest.raises(InputError, match="storage quota"):
            client.upload(large)

        spent = client.usage().teams[0].spend_usd
        client.delete_job(job)
        wait_until(lambda: MARKER not in str(serving.ask_ray("/api/jobs/")), 200)
        assert remnants() == []
        assert client.usage().teams[0].spend_usd == spent
        assert serving.stop() == 0
