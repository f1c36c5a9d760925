"""Jobs and the ledger under any order of requests, outcomes and crashes. The runs are seeded."""

from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select

from millpond import InputError, ServiceError
from millpond_platform.common import errors
from millpond_platform.runs.folder import RunFolder
from millpond_platform.scheduler import ledger
from millpond_platform.store.lease import SECONDS
from millpond_platform.store.tables import AttemptRow, BalanceRow, EventRow, JobRow

SIMULATED = Path(__file__).parents[3] / "examples/simulated-cluster.yaml"
POOLS, FUNDS, STEPS = ["sim-a100-1", "sim-l4-1"], 3_000_000, 6
ENDED = {"succeeded", "failed", "cancelled"}
WAY = {
    "queued": {"admitting", "cancelling", "failed"},
    "admitting": {"provisioning", "stopping", "cancelling", "failed"},
    "provisioning": {"running", "stopping", "cancelling", "failed"},
    "running": {"provisioning", "stopping", "cancelling", "succeeded", "failed"},
    "stopping": {"cancelling", "succeeded", "failed"},
    "cancelling": {"cancelled", "succeeded"},
}
USD_AN_HOUR = {"sim-a100-1": 0.10, "sim-l4-1": 0.85}
ENDINGS = ["on", "on", "publish", "stay", "stay", "die", "memory", "diverge"]
which = st.integers(0, 5)


class Killed(BaseException):
    """The reconciler, between two of its transactions."""


@dataclass
class Hold:
    """What the script saw of an attempt's hold on a node. The bill must lie within it."""

    cap: object  # which tells a recorded attempt from one whose start was cut short
    microdollars_a_second: float
    earliest: float  # the node's launch, if the job may have waited for it
    latest: float
    submitted: float | None = None
    seen_seconds: float = 0  # for which a reconciler saw it on a live node


class Jobs(RuleBasedStateMachine):
    def __init__(self, pond, sums, team):
        super().__init__()
        self.pond, self.sums, self.team = pond, sums, team
        self.client, self.jobs, self.sealed = pond.member(team, "ann").client, [], {}
        self.holds, self.made_at, self.nodes, self.fruitful = {}, {}, {}, set()
        self.reached = {}  # each attempt's last step
        self.sweeps, self.caps = {}, {}
        with pond.service.database.writing() as session:
            ledger.change_balance(session, team, FUNDS, adding=False)
        pond.ray.cloud.nodes, pond.ray.cloud.failing = [], set()
        self.launch(0)
        self.tick(1)
        self.submit(0.5)
        self.tick(1)

    def live(self):
        return [one for one in self.pond.ray.attempts.values() if one.ended_at is None]

    def alive(self):
        return [one for one in self.pond.ray.groups.values() if one.ended_at is None]

    def tick_whole(self, seconds):
        self.pond.tick(seconds)
        self.watch(was_whole=True)
        for attempt in self.live():
            if attempt.was_told_to_end:
                attempt.die()

    def watch(self, *, was_whole):
        now, storage = self.pond.now, self.pond.service.storage(self.team)
        for job in set(self.jobs) - set(self.sealed):
            folder = RunFolder(storage.under(f"jobs/{job}").location)
            for number in filter(None, map(int, folder.storage.names_in("attempts"))):
                run, hold = folder.run(number), self.holds.get((job, number))
                node = self.nodes[run.placement.labels["ray.io/node-id"]]
                if not hold or hold.cap != run.cap:
                    start = node.launched_at if node.arrived_at >= self.made_at[job] else now
                    hold = Hold(run.cap, USD_AN_HOUR[node.pool] / 3600 * 1e6, start, now)
                    self.holds[job, number] = hold
                if attempt := self.pond.ray.attempts.get(f"{job}-{number}"):
                    hold.submitted, hold.latest = hold.submitted or now, attempt.ended_at or now
                    if was_whole and node in self.pond.ray.cloud.nodes:
                        hold.seen_seconds = hold.latest - hold.submitted
                    is_warm = attempt is not attempt.group.attempts[0]
                    if is_warm and attempt.ended_at and (str(folder), number) not in self.reached:
                        hold.seen_seconds = 0  # warm workers that die before training are free

    def add(self, job):
        self.jobs.append(job.id)
        self.made_at[job.id] = self.pond.now

    @rule(usd=st.sampled_from([0.02, 0.5, 2]))
    def submit(self, usd):
        flags = {"model": "tiny", "epochs": 1, "batch_size": 2, "objective": "economical"}
        with self.refused_only_as("insufficient_funds"):
            self.add(self.client.submit(self.sums, max_usd=usd, **flags))

    @precondition(lambda self: len(self.sweeps) < 2)
    @rule(usd=st.sampled_from([0.03, 1]))
    def sweep(self, usd):
        flags = {"model": "tiny", "epochs": 1, "batch_size": 2, "objective": "economical"}
        with self.refused_only_as("insufficient_funds", "cap_below_minimum"):
            sweep = self.client.sweep(self.sums, [1e-4, 2e-4, 3e-4], max_usd=usd, **flags)
            self.sweeps[sweep.id] = round(usd * 1e6)
            for job in sweep:
                self.add(job)

    @precondition(lambda self: self.sweeps)
    @rule(index=which, wish=st.sampled_from(["cancel_sweep", "stop_sweep"]))
    def ask_a_sweep(self, index, wish):
        getattr(self.client, wish)(list(self.sweeps)[index % len(self.sweeps)])

    @rule(index=which, wish=st.sampled_from(["cancel", "stop"]))
    def ask(self, index, wish):
        with self.refused_only_as("job_finished", "job_not_started"):
            getattr(self.client, wish)(self.jobs[index % len(self.jobs)])

    @precondition(lambda self: self.sealed)
    @rule(index=which)
    def recover(self, index):
        source = list(self.sealed)[index % len(self.sealed)]
        reasons = ("no_checkpoint", "nothing_to_recover", "insufficient_funds")
        with self.refused_only_as(*reasons):
            self.add(self.client.recover(source, max_usd=0.5))

    @precondition(live)
    @rule(index=which, end=st.sampled_from(ENDINGS))
    def train(self, index, end):
        attempt = self.live()[index % len(self.live())]
        saved = attempt.folder.checkpoints(attempt.run.plan).latest(print)
        done = saved.manifest.step if saved else 0
        last = STEPS if end in ("publish", "stay") else min(done + 2, STEPS)
        reached = self.reached.get(key := (str(attempt.folder), attempt.number))
        attempt.train(done + 1, last) if reached is None else attempt.step(reached + 1, last)
        self.reached[key] = last
        attempt.save(min(done + 1, STEPS))
        publishes = end in ("publish", "stay") or attempt.folder.is_stop_requested()
        if publishes or done < STEPS:
            self.fruitful.add(Path(str(attempt.folder)).name)
        if publishes:
            attempt.publish(last)
            attempt.end(stays=end == "stay")
        elif end == "die":
            attempt.die()
        elif end != "on":
            memory, diverged = errors.OutOfMemoryError.of(1), errors.NonFiniteError("Not finite.")
            attempt.end(memory if end == "memory" else diverged)
        self.tick_whole(1)

    @rule(seconds=st.sampled_from([1, 30, 1_000]))
    def tick(self, seconds):
        self.tick_whole(seconds)

    @rule(transactions=st.integers(0, 6))
    def kill_the_reconciler(self, transactions):
        lease, calls = self.pond.reconciler.lease, count()
        writing = lease.writing

        def dying():
            if next(calls) == transactions:
                raise Killed
            return writing()

        lease.writing = dying
        with suppress(Killed):
            self.pond.tick(1)
        self.watch(was_whole=False)
        self.pond.reconciler = self.pond.new_reconciler()
        self.pond.now += SECONDS

    @precondition(alive)
    @rule(index=which)
    def kill_a_group(self, index):
        self.alive()[index % len(self.alive())].die()

    @rule()
    def restart_ray(self):
        self.pond.ray.restart()

    @rule(index=which)
    def launch(self, index):
        self.pond.ray.cloud.failing.discard(pool := POOLS[index % 2])
        if sum(node.pool == pool for node in self.pond.ray.cloud.nodes) < 2:
            node = self.pond.ray.cloud.launch(pool, seconds_ago=5)
            self.nodes[node.id] = node

    @rule(index=which)
    def take_back(self, index):
        cloud, pool = self.pond.ray.cloud, POOLS[index % 2]
        cloud.nodes = [node for node in cloud.nodes if node.pool != pool]
        cloud.failing.add(pool)

    @invariant()
    def nothing_runs_twice(self):
        assert len({str(one.folder) for one in self.live()}) == len(self.live())
        nodes = {str(group.attempts[-1].run.placement.labels) for group in self.alive()}
        assert len(nodes) == len(self.alive())

    @invariant()
    def the_books_add_up(self):
        with self.pond.service.database.reading() as session:
            jobs = list(session.scalars(select(JobRow).filter_by(team=self.team)))
            for job in jobs:
                self.check_bill(
                    job, list(session.scalars(select(AttemptRow).filter_by(job_id=job.id)))
                )
                events = select(EventRow).filter_by(job_id=job.id).order_by(EventRow.sequence)
                self.check_story(job, list(session.scalars(events)))
            balance = session.get(BalanceRow, self.team).amount
        assert balance == FUNDS - sum(job.spent for job in jobs if job.state in ENDED)
        assert balance >= sum(job.spend_cap for job in jobs if job.state not in ENDED)
        for sweep, cap in self.sweeps.items():
            self.check_sweep([job for job in jobs if job.sweep_id == sweep], cap)

    def check_sweep(self, jobs, cap):
        """No money is made, and none is lost while a job could still use it."""
        promised = sum(job.spent if job.state in ENDED else job.spend_cap for job in jobs)
        has_takers = any(job.state not in (*ENDED, "cancelling") for job in jobs)
        assert promised == cap if has_takers else promised <= cap
        for job in jobs:
            assert job.spend_cap >= self.caps.get(job.id, 0)
            self.caps[job.id] = job.spend_cap

    def check_bill(self, job, attempts):
        holds = [hold for (name, _), hold in self.holds.items() if name == job.id]
        least = sum(one.microdollars_a_second * one.seen_seconds for one in holds)
        most = sum(one.microdollars_a_second * (one.latest - one.earliest) for one in holds)
        if job.state in ENDED and job.id not in self.fruitful:
            least = most = 0
        assert min(least, job.spend_cap) - 1.01 <= job.spent <= min(most + 0.01, job.spend_cap)
        if job.state in ENDED:
            assert all(attempt.outcome for attempt in attempts)
            facts = (job.state, job.version, job.spent, job.event_count)
            assert self.sealed.setdefault(job.id, facts) == facts
        assert all(before.outcome for before in attempts[:-1])

    def check_story(self, job, events):
        assert [event.sequence for event in events] == list(range(job.event_count))
        states = ["queued", *(event.data["state"] for event in events if "state" in event.data)]
        assert all(after in WAY[before] for before, after in pairwise(states)), states
        assert (states[-1], len(states)) == (job.state, job.version)
        steps = [event.data["step"] for event in events if "metricKind" in event.data]
        first = job.recovery["completedGroups"] + 1 if job.recovery else 1
        assert steps == list(range(first, first + len(steps)))

    @contextmanager
    def refused_only_as(self, *codes):
        try:
            yield
        except InputError as error:
            if error.code not in codes:
                raise
        except ServiceError as error:  # a reconciler was killed before its first look
            if "not yet looked at its hardware" not in str(error):
                raise

    def teardown(self):
        """Whatever has happened, every job can be ended, has a receipt, and leaves nothing."""
        for index in range(len(self.jobs)):
            self.ask(index, "cancel")
        for _ in range(3):
            self.tick_whole(SECONDS)
        self.the_books_add_up()
        for _ in range(2):
            self.tick_whole(self.pond.service.settings.warm_seconds)
        assert (self.alive(), self.pond.ray.claims.open) == ([], {})
        assert self.pond.service.storage(self.team).names_in("groups") == []
        for name in self.jobs:
            assert self.client.outputs(name).receipt.spend_usd == self.sealed[name][2] / 1e6


def test_jobs_and_the_ledger_hold_together(start_pond, sums):
    pond, teams = start_pond(cluster=SIMULATED), count()
    run_state_machine_as_test(
        lambda: Jobs(pond, sums, f"team-{next(teams)}"),
        settings=settings(
            max_examples=12,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            stateful_step_count=50,
            suppress_health_check=list(HealthCheck),
        ),
    )
