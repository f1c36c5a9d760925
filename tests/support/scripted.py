"""A script in the place of Ray, its autoscaler and its trainers."""

import math
import secrets
from dataclasses import dataclass, replace
from statistics import fmean
from unittest.mock import patch

from millpond_platform.common.hashes import sha256
from millpond_platform.grading.matching import judge
from millpond_platform.pricing.offerings import Inventory, Node, Pool, local_inventory
from millpond_platform.results import events
from millpond_platform.results.scores import Accuracy
from millpond_platform.runs.event_log import EventWriter
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.model_card import RECORD_FILE, AdapterRecord
from millpond_platform.runs.output_manifest import write_output_manifest
from millpond_platform.scheduler.lifecycle import Observation, RayJob
from support.runs import CPU, state_of


@dataclass
class ScriptedAttempt:
    folder: RunFolder
    number: int
    clock: object
    ended_at: float | None = None
    is_clean: bool = True
    was_told_to_end: bool = False
    is_released: bool = False
    group: object = None

    def __post_init__(self):
        self.run = self.folder.run()
        self._writer = EventWriter(self.folder.storage, self.number)

    def train(self, first, last, **figures):
        start = events.Started(
            from_step=first - 1, execution=self.run.execution, base_weight_bytes=1
        )
        self.emit(events.Placed(), start)
        self.step(first, last, **figures)

    def step(self, first, last, tokens=10, seconds=1e-3, metrics=lambda step: {}):
        figures = {"gradient_norm": 1, "learning_rate": 0.1, "tokens": tokens, "seconds": seconds}
        for step in range(first, last + 1):
            own = {"step": step, "loss": 1 / step, "metrics": metrics(step)}
            self.emit(events.Stepped(peak_memory_bytes=1, **own, **figures))

    def emit(self, *emitted):
        for event in emitted:
            self._writer.emit(event)
        self._writer.flush()

    def save(self, step):
        state = state_of(step)
        self.folder.checkpoints(self.run.plan).save(step, self.number, self.run.execution, state)

    def publish(self, step, out_of_time=False):
        self.save(step)
        self._write_weights()
        self.emit(
            events.Published(step=step, adapter_sha256="a" * 64, loss=1, out_of_time=out_of_time)
        )

    def _write_weights(self, model=None):
        storage = self.folder.storage
        if not self.run.plan.is_full:
            storage.write("adapter/adapter_model.safetensors", b"weights")
            return
        files = {"model.safetensors": b"weights"}
        if model:
            files = {one.name: one.read_bytes() for one in model.iterdir()}
            files["millpond_plan.json"] = self.run.plan.to_json()
        record = AdapterRecord(
            adapter_sha256="a" * 64,
            files={name: sha256(content) for name, content in files.items()},
            precision="fp32",
            versions={},
            answer_regex=None,
            findings=self.folder.history().findings(0),
        )
        for name, content in files.items():
            storage.write(f"model/{name}", content)
        storage.write(f"model/{RECORD_FILE}", record.to_json())

    def succeed_with_model(self, folder):
        """Publishes a real model's files, so that another job can be planned on them."""
        self.train(1, steps := self.run.plan.schedule.steps)
        self.publish(steps)
        self._write_weights(folder)
        self.end()

    def succeed_with_scores(self, loss, replies=()):
        """`loss` gives each held-out row's, a token. `replies` are the tuned model's, to "yes"."""
        plan = self.run.plan
        steps = plan.schedule.steps

        def measure(step, loss, replies):
            rows = [(10 * loss(row), 10) for row in range(plan.held_out.rows)]
            mean = sum(summed for summed, _ in rows) / (10 * len(rows))
            judged = [
                events.Reply(
                    prompt=f"{n}?", expected="yes", generated=one, passed=judge("yes", one)
                )
                for n, one in enumerate(replies)
            ]
            self.emit(
                events.Evaluated(step=step, loss=mean, seconds=1, rows=rows),
                events.Sampled(step=step, replies=judged),
            )
            return mean

        self.train(1, steps)
        measure(0, lambda _: 9, ["no"] * len(replies))
        final = measure(steps, loss, replies)
        self.save(steps)
        self._write_weights()
        published = {"step": steps, "weights_step": steps, "loss": final, "out_of_time": False}
        self.emit(events.Published(adapter_sha256="a" * 64, **published))
        self.end()

    def succeed_with_preferences(self, loss, credit):
        """`loss` and `credit` give each held-out row's. Before training, every row is a tie."""
        plan = self.run.plan
        steps, rows = plan.schedule.steps, range(plan.held_out.rows)

        def measure(step, losses, credits):
            figures = {"rows": [(one, 1) for one in losses], "accuracy": Accuracy.of(credits)}
            mean = fmean(losses)
            self.emit(events.Evaluated(step=step, loss=mean, seconds=1, credits=credits, **figures))
            return mean

        def metrics(step):
            rewards = {"chosenReward": step / 4, "rejectedReward": -step / 2}
            own = {"preferenceAccuracy": step / steps, "preferenceMargin": 0.75 * step}
            log_probs = {"chosenLogProbability": step - 10, "rejectedLogProbability": -step - 10}
            return rewards | own | {"dpo": log_probs, "kto": {"kl": step / 8}}.get(plan.method, {})

        self.train(1, steps, metrics=metrics)
        measure(0, [math.log(2) for _ in rows], [0.5 for _ in rows])
        final = measure(steps, [*map(loss, rows)], [*map(credit, rows)])
        self.save(steps)
        self._write_weights()
        published = {"step": steps, "weights_step": steps, "loss": final, "out_of_time": False}
        self.emit(events.Published(adapter_sha256="a" * 64, **published))
        self.end()

    def end(self, error=None, stays=False):
        if self.folder.end_attempt(self.run.plan, error).adapter_sha256:
            write_output_manifest(self.folder, self.run.plan, self.number)
        self.die()
        if stays:
            with patch("time.time", self.clock):
                self.folder.write_release(self.number)
            self.is_released = True

    def succeed(self, stays=False, **figures):
        steps = self.run.plan.schedule.steps
        self.train(1, steps, **figures)
        self.publish(steps)
        self.emit(events.Timed(part="publication", seconds=1, ended_at=self.clock() - 2))
        self.end(stays=stays)

    def die(self):
        self.ended_at = self.clock()


class ScriptedGroup:
    """A Ray job. It is in the state of its last attempt, unless that was released."""

    def __init__(self, ray, folder):
        self.ray, self.folder, self.attempts, self.setup = ray, folder, [], ray.setup
        self.is_frozen = self.was_told_to_end = False
        self._idle_ended_at = None

    def begin(self, name, location, number):
        assert name not in self.ray.attempts
        attempt = ScriptedAttempt(RunFolder(location), number, self.ray.clock, group=self)
        self.ray.attempts[name] = attempt
        self.attempts.append(attempt)

    @property
    def ended_at(self):
        last = self.attempts[-1]
        return self._idle_ended_at if last.is_released else last.ended_at

    def die(self):
        self._idle_ended_at = self.ray.clock()
        if not self.attempts[-1].is_released:
            self.attempts[-1].die()

    def poll(self):
        if self.ended_at or self.is_frozen or not self.attempts[-1].is_released:
            return
        if self.was_told_to_end or self.folder.is_dismissed():
            self.die()
        elif given := self.folder.assignment(len(self.attempts) + 1):
            location = given.location_beside(str(self.attempts[0].folder))
            self.begin(f"{given.job}-{given.attempt}", location, given.attempt)


def node(name="here", pool="", gpus=0, **more):
    digest = f"sha256:{'d' * 64}"
    return Node(id=name, instance_id=f"i-{name}", image_digest=digest, pool=pool, gpus=gpus, **more)


class ScriptedCloud:
    """The offerings of a cluster file. A node comes only when the test says so."""

    def __init__(self, file, clock):
        self.file, self.clock = file, clock
        self.nodes, self.failing = [], set()

    def launch(self, pool, seconds_ago=0):
        [kind] = [one for one in self.file.node_types if one.labels.offering == pool]
        name, now = f"{pool}-{secrets.token_hex(4)}", self.clock()
        self.nodes.append(
            node(name, pool, kind.gpus, launched_at=now - seconds_ago, arrived_at=now)
        )
        return self.nodes[-1]

    def inventory(self):
        file = self.file
        return Inventory(
            offerings=[
                file.offering(kind, CPU if file.is_simulated else None) for kind in file.node_types
            ],
            pools={
                kind.labels.offering: Pool(
                    most_gpus=kind.most_nodes * kind.gpus,
                    is_autoscaled=True,
                    cannot_grow=kind.labels.offering in self.failing,
                )
                for kind in file.node_types
            },
            nodes=self.nodes,
            most_autoscaled_nodes=file.most_nodes,
        )


class ScriptedClaims:
    def __init__(self, ray):
        self._ray, self.open = ray, {}

    def claim(self, job_id, placement, count, avoid):
        self.open[job_id] = placement.labels
        for one in self._ray.inventory().nodes:
            labels = {"ray.io/node-id": one.id, "millpond.io/offering": one.pool}
            if placement.labels.items() <= labels.items() and one.id not in avoid:
                return None if one.id in self._ray.taken_by_others else one.id
        return None

    def release(self, job_id):
        self.open.pop(job_id, None)

    def keep_only(self, job_ids):
        self.open = {name: labels for name, labels in self.open.items() if name in job_ids}


class ScriptedRay:
    def __init__(self, clock, gpus, hourly_usd):
        self.clock, self.gpus, self.hourly_usd = clock, gpus, hourly_usd
        self.hardware, self.cloud = CPU, None
        self.claims, self.taken_by_others = ScriptedClaims(self), set()
        self.session, self.setup = "first", "first"
        self.attempts, self.groups, self.kernel_caches = {}, {}, {}

    def restart(self):
        self.session, self.attempts, self.groups = f"after {self.session}", {}, {}

    def inventory(self):
        if self.cloud:
            return self.cloud.inventory()
        return local_inventory(self.hardware, [node(gpus=self.gpus)], self.hourly_usd)

    def poll(self):
        for group in self.groups.values():
            group.poll()

    def observe(self, group_id):
        seen, group = Observation(self.session), self.groups.get(group_id)
        if group is None:
            return seen
        if group.ended_at is None:
            return replace(seen, ray_job=RayJob.ACTIVE)
        is_clean = group.attempts[-1].is_clean
        return replace(seen, ray_job=RayJob.ENDED, ended_at=group.ended_at, is_clean=is_clean)

    def submit(self, group_id, job, folder, attempt, kernels, group):
        self.kernel_caches[job.team] = kernels
        self.groups[group_id] = ScriptedGroup(self, group)
        self.groups[group_id].begin(group_id, folder, attempt)

    def forget(self, group_id):
        if self.observe(group_id).ray_job is RayJob.ACTIVE:
            return False
        self.groups.pop(group_id, None)
        return True

    def is_up_to_date(self, group_id):
        return self.groups[group_id].setup == self.setup

    def end(self, group_id):
        group = self.groups[group_id]
        group.was_told_to_end = group.attempts[-1].was_told_to_end = True
