"""The real HTTP application, database and reconciler, with a script in Ray's place."""

import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import httpx
import ponder_sdk
import uvicorn

from millpond import Client
from millpond_platform.jobs.lifecycle import Observation, RayJob
from millpond_platform.jobs.service import Service
from millpond_platform.pricing.offerings import local_stock
from millpond_platform.runs import events
from millpond_platform.runs.folder import RunFolder
from millpond_platform.store.keys import Caller, create_key
from millpond_serve.api import build_api
from millpond_serve.reconciler import Reconciler
from support.runs import CPU, free_port


class Member:
    """One user, with three clients."""

    def __init__(self, url, key, team):
        self.url, self.key, self.team = url, key, team
        self._clients = ExitStack()
        self.close = self._clients.close

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.key}"}
        return self._clients.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=120)
        )

    @cached_property
    def client(self):
        return self._clients.enter_context(Client(self.url, self.key))

    @cached_property
    def ponder(self):
        client = ponder_sdk.Client(
            base_url=self.url, api_key=self.key, team_id=self.team, timeout=120
        )
        return self._clients.enter_context(client)


def refusal(response):
    """The status, code and field of an error, whose body must be the protocol's."""
    assert not response.is_success, response.text
    body = response.json()
    if response.request.url.path.startswith("/v1/files"):
        return response.status_code, body["error"]["code"], body["error"]["param"]
    is_project = response.request.url.path.startswith("/v1/model-projects")
    schema = "ModelProjectApiErrorSchema" if is_project else "TrainingApiErrorSchema"
    assert ponder_sdk.wire.validate(schema, body) == body
    return response.status_code, body["code"], body["details"].get("field")


@dataclass
class ScriptedAttempt:
    folder: RunFolder
    number: int
    clock: object
    ended_at: float | None = None
    is_clean: bool = True
    was_told_to_end: bool = False

    def __post_init__(self):
        self.run = self.folder.run()
        self._writer = events.EventWriter(self.folder.storage, self.number)

    def train(self, first, last, **figures):
        start = events.Started(
            from_step=first - 1, execution=self.run.execution, base_weight_bytes=1
        )
        self.emit(events.Placed(), start)
        self.step(first, last, **figures)

    def step(self, first, last, tokens=10, seconds=1e-3):
        figures = {"gradient_norm": 1, "learning_rate": 0.1, "tokens": tokens, "seconds": seconds}
        for step in range(first, last + 1):
            self.emit(events.Stepped(step=step, loss=1 / step, peak_memory_bytes=1, **figures))

    def emit(self, *emitted):
        for event in emitted:
            self._writer.emit(event)
        self._writer.flush()

    def publish(self, step, out_of_time=False):
        self.folder.checkpoints(self.run.plan).save(step, self.number, self.run.execution, b"state")
        self.folder.storage.write("adapter/adapter_model.safetensors", b"weights")
        self.emit(
            events.Published(step=step, adapter_sha256="a" * 64, loss=1, out_of_time=out_of_time)
        )

    def end(self, error=None):
        self.folder.end_attempt(self.run.plan, error)
        self.die()

    def succeed(self, **figures):
        steps = self.run.plan.schedule.steps
        self.train(1, steps, **figures)
        self.publish(steps)
        self.emit(events.Timed(part="publication", seconds=1, ended_at=self.clock() - 2))
        self.end()

    def die(self):
        self.ended_at = self.clock()


class ScriptedRay:
    def __init__(self, clock, gpus, hourly_usd):
        self.clock, self.gpus, self.hourly_usd = clock, gpus, hourly_usd
        self.hardware = CPU
        self.session = "first"
        self.attempts = {}

    def restart(self):
        self.session, self.attempts = f"after {self.session}", {}

    def stock(self):
        return local_stock(self.hardware, [self.gpus], self.hourly_usd)

    def observe(self, attempt_id):
        seen, attempt = Observation(self.session), self.attempts.get(attempt_id)
        if attempt is None:
            return seen
        if attempt.ended_at is None:
            return replace(seen, ray_job=RayJob.ACTIVE)
        return replace(
            seen, ray_job=RayJob.ENDED, ended_at=attempt.ended_at, is_clean=attempt.is_clean
        )

    def submit(self, attempt_id, job, folder, attempt):
        assert attempt_id not in self.attempts
        self.attempts[attempt_id] = ScriptedAttempt(RunFolder(folder), attempt, self.clock)

    def end(self, attempt_id):
        self.attempts[attempt_id].was_told_to_end = True


class Pond:
    def __init__(self, settings, gpus, resources):
        self.service, self._resources = Service(settings), resources
        self.api = build_api(self.service)
        self.now = time.time()
        self.ray = ScriptedRay(lambda: self.now, gpus, settings.hourly_usd)
        self.reconciler = self.new_reconciler()
        self.tick()
        self.url = resources.enter_context(_listening(self.api))
        resources.callback(self.service.database.close)
        self.ann = self.member("red", "ann")

    def new_reconciler(self):
        return Reconciler(self.service, self.ray, lambda: self.now)

    def member(self, team, user, is_operator=False):
        key, _ = create_key(self.service.database, Caller(team, user, is_operator))
        member = Member(self.url, key, team)
        self._resources.callback(member.close)
        return member

    def tick(self, seconds=0.0):
        self.now += seconds
        self.reconciler.tick()

    def attempt(self, job, number=1):
        return self.ray.attempts[f"{job.id}-{number}"]


@contextmanager
def running_pond(settings, gpus=0):
    with ExitStack() as resources:
        yield Pond(settings, gpus, resources)


@contextmanager
def _listening(api):
    port = free_port()
    server = uvicorn.Server(
        uvicorn.Config(api, "127.0.0.1", port, log_level="warning", lifespan="off")
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
