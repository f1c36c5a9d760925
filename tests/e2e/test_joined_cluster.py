"""The service on someone else's Ray, which declares two GPUs, with its store in PostgreSQL."""

import json
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

from millpond import Client
from support.cluster import BIN, ray_head, wait_until
from support.serving import Serving, is_healthy

EXAMPLE = Path(__file__).parents[2] / "examples/serve.yaml"


def test_jobs_run_side_by_side_and_outlive_the_service(
    tiny_model, sums, tmp_path, new_postgres_database
):
    database = new_postgres_database()
    with ray_head("--num-cpus=2", "--num-gpus=2") as head:
        flags = ["--ray-address", head.address, "--local-model", f"tiny={tiny_model}"]
        environment = head.environment | {"MILLPOND_DATABASE_URL": database}
        with (
            Serving(tmp_path / "home", *flags, environment=environment) as serving,
            Client(serving.url, serving.key) as client,
        ):
            assert [offering.gpu_count for offering in client.gpus().offerings] == [1, 2]
            jobs = [client.submit(sums, model="tiny", max_usd=1, epochs=20) for _ in "12"]
            wait_until(lambda: [job["status"] for job in submitted(head)] == ["RUNNING"] * 2)
            assert serving.stop() == 0
            wait_until(lambda: [job["status"] for job in submitted(head)] == ["SUCCEEDED"] * 2)

            config = YAML().load(EXAMPLE)
            config["http_options"]["port"] = int(serving.url.rpartition(":")[2])
            config["applications"][0]["args"] |= {
                "home": str(serving.home),
                "database_url": database,
            }
            YAML().dump(config, tmp_path / "serve.yaml")
            deploy = [BIN / "serve", "deploy", tmp_path / "serve.yaml", "--address", head.url]
            subprocess.run(deploy, env=head.environment, check=True)
            wait_until(lambda: is_healthy(serving.url))
            assert client.gpus().offerings[0].total_hourly_usd == 2.49

            hashes = set()
            for job in jobs:
                assert client.wait(job.id, timeout=120).state == "succeeded"
                client.download(job.id, tmp_path / job.id)
                hashes.add(
                    json.loads((tmp_path / job.id / "result.json").read_text())["adapterSha256"]
                )
            assert (len(hashes), len(submitted(head))) == (1, 2)


def submitted(head):
    return [job for job in head.get("/api/jobs/") if job["type"] == "SUBMISSION"]
