"""The real loop over a range of caps. The clock moves only by what the work is said to take."""

import shutil
import sys
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from millpond_platform.common.errors import GraderError, RunInterruptedError, WallTimeError
from millpond_platform.grading.grades import Grade
from millpond_platform.packing.samples import Sample
from millpond_platform.pricing.forecast import Forecast
from millpond_platform.pricing.span import Span
from millpond_platform.pricing.timing import Part
from millpond_platform.results.events import Reply, Started
from millpond_platform.results.result import Failure
from millpond_platform.runs.event_log import read_events
from millpond_platform.runs.folder import Cap, RunFolder
from millpond_platform.runs.tensor_files import in_memory, streamed
from millpond_train.worker import evaluation, finishing, loop, rollouts, rows, saver, stopping
from millpond_train.worker import steps as stepping
from millpond_train.worker.recorder import Recorder
from support.rows import write_jsonl
from support.runs import make_run

STEPS, STEP, EVALUATION, SAMPLING, SAVE = 22, 10.0, 20.0, 30.0, 1.0
SCORING = 5.0  # for a pair


class Clock:
    now, rows_scored = 0.0, 0
    saving, publishing, updating = SAVE, 0.0, STEP

    def read(self):
        return self.now

    def spend(self, seconds, check_time=lambda: None):
        for _ in range(10):
            check_time()
            self.now += seconds / 10


class Engine:
    """Its one weight counts the steps that it has made, and its held-out loss falls with that."""

    rank, device, base_weight_bytes, model = 0, torch.device("cpu"), 1, None

    def __init__(self, clock, execution):
        self.clock, self.execution, self.dropped_paths, self.made = clock, execution, {}, 0

    def begin_step(self, _):
        pass

    def forward(self, examples):
        self.clock.spend(EVALUATION, self.check_time)
        return [np.full(one.trained_count, self.made - 100.0) for one in examples]

    def forward_rows(self, rows):
        self.clock.spend(SCORING * len(rows), self.check_time)
        self.clock.rows_scored += len(rows)
        return [[np.full(one.trained_count, -1.0) for one in row] for row in rows]

    def sample(self, requests):
        self.clock.spend(STEP, self.check_time)
        return [Sample(np.ones(1, np.int32), -np.ones(1), np.ones(1), False) for _ in requests]

    def forward_backward_rows(self, rows, _):
        self.clock.spend(self.clock.updating)
        return [[np.full(one.trained_count, -1.0) for one in row] for row in rows]

    def forward_backward(self, _, weights):
        self.clock.spend(STEP)
        return weights

    def optim_step(self, _):
        self.made += 1
        return 1.0

    def checking(self, check_time):
        self.check_time = check_time
        return nullcontext()

    checking_tokens = checking

    def weights(self):
        return {"made": np.array([self.made], np.float32)}

    def state(self):
        self.clock.spend(self.clock.saving)
        return streamed({"weight/made": self.weights()["made"]})

    def restore(self, tensors_under, step):
        self.set_weights(in_memory(tensors_under("weight/")))

    def set_weights(self, weights):
        self.made = int(weights["made"][0])


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def attempt(monkeypatch, clock):
    """Trains a folder for so many seconds, under a forecast that is so many times the truth."""
    time = SimpleNamespace(time=clock.read, monotonic=clock.read, perf_counter=clock.read)
    for module in (
        stopping,
        evaluation,
        loop,
        rollouts,
        rows,
        stepping,
        sys.modules[Cap.__module__],
    ):
        monkeypatch.setattr(module, "time", time)
    for name, stand_in in {
        "DeepSpeedEngine": lambda folder, plan, execution, *_: Engine(clock, execution),
        "find_pinned": lambda pin: (SimpleNamespace(folder=None, id=pin.id), None),
        "load_tokenizer": lambda files: SimpleNamespace(decode=str),
    }.items():
        monkeypatch.setattr(loop, name, stand_in)
    monkeypatch.setattr(saver, "adapter_file", lambda *_: b"")
    record = SimpleNamespace(adapter_sha256="")
    monkeypatch.setattr(finishing.Publisher, "write_adapter", lambda *_: record)
    monkeypatch.setattr(
        finishing.Publisher, "write_model", lambda *_: clock.spend(clock.publishing) or record
    )
    monkeypatch.setattr(
        loop.HeldOutReplies,
        "generate",
        lambda _, check_time, *__: clock.spend(SAMPLING, check_time) or (),
    )

    def call(folder, seconds, foreseen=1.0, forecast=None, may_rise=False, **changes):
        cap = Cap(
            deadline=clock.now + seconds,
            failure=Failure(code="cap", message=""),
            release_seconds=0,
            publication_seconds=SAVE,
            checkpoint_seconds=2 * foreseen * SAVE,
            evaluation_seconds=foreseen * EVALUATION,
            step_seconds=2 * foreseen * STEP,
            update_seconds=foreseen * clock.updating,
            may_rise=may_rise,
        )
        cap = forecast.cap(cap.deadline, cap.failure) if forecast else cap
        number = folder.begin_attempt(folder.run().model_copy(update={"cap": cap, **changes}))
        recorder = Recorder(folder, number, rank=0)
        try:
            loop.Attempt(folder, number, recorder, clock.now, lambda metrics: None).train()
        finally:
            cap = folder.raised_cap(number, "accepted", cap) or cap
            assert clock.now <= cap.deadline - cap.release_seconds
        return folder.history()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    threads = torch.get_num_threads()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield call
    dist.destroy_process_group()
    torch.set_num_threads(threads)


@pytest.fixture
def folders(tiny_model, sums, tmp_path):
    def copies(data=sums, **options):
        usual = {"epochs": 2, "batch_size": 1, "samples": 1, "eval_every": 4}
        first = make_run(tmp_path / "run", tiny_model, data, **usual | options)
        for number in count():
            yield RunFolder(str(shutil.copytree(str(first), tmp_path / f"copy {number}")))

    return copies


@pytest.mark.parametrize(
    ("foreseen", "options"),
    [(1, {}), (0.25, {"checkpoint_every": 8}), (1, {"publish": "best"})],
)
def test_a_higher_cap_never_buys_fewer_steps(foreseen, options, attempt, folders):
    caps = [*range(16, 400, 16), *range(400, 700, 50), 10_000]
    ends = [attempt(one, cap, foreseen) for cap, one in zip(caps, folders(**options), strict=False)]
    steps = [end.published.step for end in ends]
    assert steps == sorted(steps)
    assert (steps[0], steps[-1]) == (1, STEPS)
    for end in ends:
        assert all(one.loss == pytest.approx(100 - at) for at, one in end.evaluations.items())
    assert (list(ends[-1].evaluations), list(ends[-1].samples)) == (
        [0, 4, 8, 12, 16, 20, STEPS],
        [0, STEPS],
    )


def test_the_steps_have_at_least_nine_tenths_of_a_cap_that_cuts_them_short(attempt, folders):
    assert attempt(next(folders()), 200).published.step >= (0.9 * 200) // STEP - 2


@pytest.mark.parametrize("stage", ["offered", "accepted"])
def test_a_running_attempt_uses_a_raised_cap_once_its_driver_has_accepted_it(
    stage, attempt, folders, clock
):
    folder, spend = next(folders()), clock.spend

    def spend_and_raise(*arguments):
        spend(*arguments)
        if clock.now > 50:
            later = folder.run().cap.model_copy(update={"deadline": 10_000})
            folder.write_raised_cap(1, stage, later)

    clock.spend = spend_and_raise
    published = attempt(folder, 100, may_rise=True).published
    assert (published.step == STEPS, not published.out_of_time) == (stage == "accepted",) * 2


def test_what_a_cap_left_unmeasured_is_measured_from_the_checkpoint(attempt, folders):
    folder = next(folders())
    cut = attempt(folder, 100)
    assert (cut.published.out_of_time, 0 in cut.evaluations) == (True, False)
    last, measured = cut.published.step, attempt(folder, 200, evaluation_only=True)
    losses = {at: one.loss for at, one in measured.evaluations.items()}
    assert losses == pytest.approx({0: 100, last: 100 - last})


def test_a_resumed_attempt_makes_a_step_with_what_the_least_cap_leaves_it(attempt, folders):
    folder = next(folders())
    last = attempt(folder, 100).published.step
    assert attempt(folder, 2 * STEP + 4 * SAVE + 0.1).published.step == last + 1


def forecast_of(**seconds):
    """The forecast before any job has run, whose range is from half to twice the expected."""
    spread = Span(1, 0.5, 2)
    once = {Part(part): spread.times(expected) for part, expected in seconds.items()}
    return Forecast(phases=(), once=once, first_step=spread.times(STEP))


@pytest.fixture
def dpo_folders(folders, tmp_path):
    pairs = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": "No"} for n in range(14)]
    train, held = (write_jsonl(tmp_path / f"{len(x)}.jsonl", x) for x in (pairs[:12], pairs[12:]))
    return folders(train, held_out=[held], method="dpo", samples=0)


def test_a_cap_holds_during_the_reference_pass_and_the_least_one_buys_a_step(attempt, dpo_folders):
    forecast = forecast_of(reference=14 * SCORING, checkpoint=SAVE, evaluation=2 * SCORING)
    steps = []
    for seconds in range(10, 130, 8):
        try:
            steps.append(attempt(next(dpo_folders), seconds, forecast=forecast).published.step)
        except WallTimeError:
            steps.append(0)
    assert (steps == sorted(steps), steps[0], steps[-1] > 0) == (True, 0, True)
    least = attempt(next(dpo_folders), forecast.least_seconds, forecast=forecast)
    assert least.published.step > 0


def test_a_reference_pass_that_a_cap_cut_short_is_continued(attempt, clock, dpo_folders):
    folder = next(dpo_folders)
    with pytest.raises(WallTimeError):
        attempt(folder, 60)
    reference, scored = folder.reference(folder.run().plan), clock.rows_scored
    assert 2 < scored < 14
    assert reference.share_left() == pytest.approx(1 - scored / 14)
    evaluations = attempt(folder, 10_000).evaluations
    assert (clock.rows_scored - 2 * len(evaluations), reference.share_left()) == (14, 0)
    events = read_events(folder.storage, 2)
    [timed] = [one for one in events if getattr(one, "part", None) == "reference"]
    assert timed.share == pytest.approx(1 - scored / 14, abs=0.05)


@pytest.mark.parametrize("slowdown", [1, 2])
@pytest.mark.parametrize("every", [8, 1000])
def test_a_cap_holds_while_a_whole_model_is_saved_and_published(
    slowdown, every, attempt, clock, folders
):
    clock.saving, clock.publishing = slowdown * 100, slowdown * 150
    forecast = forecast_of(checkpoint=100, publication=150, evaluation=EVALUATION)
    caps = [forecast.least_seconds + more for more in (0, 100, 200, 400, 600, 2500)]
    runs = zip(caps, folders(full=True, checkpoint_every=every), strict=False)
    ends = [attempt(folder, cap, forecast=forecast).published for cap, folder in runs]
    steps = [end.step for end in ends]
    assert (steps == sorted(steps), steps[0], steps[-1]) == (True, 1, STEPS)
    if every > STEPS:  # no time is kept for a checkpoint that will not be saved
        assert (ends[3].step, ends[3].loss) == (STEPS, pytest.approx(100 - STEPS))


@pytest.fixture
def graded(folders, attempt, monkeypatch):
    """Makes a GRPO run. `rewards_at` takes a step, and gives the rewards of its two replies."""

    def make(rewards_at, **options):
        monkeypatch.setattr(
            loop.Grading, "grade_alone", lambda _, __, done, ___: map(Grade, rewards_at(done + 1))
        )
        grpo = {"method": "grpo", "answer_regex": r"\d+", "group_size": 2, "max_new_tokens": 4}
        return next(folders(**grpo | options))

    return make


def test_steps_without_a_signal_leave_the_time_that_an_update_needs(attempt, graded, clock):
    folder, clock.updating = graded(lambda step: (0, step > 6), samples=0), 100
    with pytest.raises(WallTimeError):
        attempt(folder, 160)
    cut = folder.history()
    assert (cut.published, [*cut.checkpoints]) == (None, [max(cut.steps)])
    assert attempt(folder, 200).published.step == 7


def test_graders_that_fail_lose_no_step_and_skip_no_prompt(attempt, graded):
    working = range(6)
    folder = graded(lambda step: (0, 1) if step in working else (None, None), samples=0)
    with pytest.raises(GraderError, match="The last 3 steps"):
        attempt(folder, 10_000)
    assert [*folder.history().checkpoints] == [5]
    working = range(99)
    assert attempt(folder, 10_000).updates_until(STEPS) == STEPS


@pytest.mark.parametrize(("seconds", "publish"), [(300, "last"), (10_000, "best")])
def test_the_replies_that_are_shown_are_those_that_were_scored(
    seconds, publish, attempt, graded, monkeypatch
):
    def generate(_, check, note, step):
        made.append(step)
        return (Reply(prompt="", expected="", generated="", is_cut=False, reward=-abs(step - 8)),)

    made, folder = [], graded(lambda _: (0, 1), publish=publish)
    monkeypatch.setattr(loop.HeldOutReplies, "generate", generate)
    end = attempt(folder, seconds)
    assert end.published.out_of_time == (publish == "last")
    assert end.findings(end.published.weights_step).held_out_reward
    assert len(made) == len(set(made))


def test_an_interrupt_ends_the_replies_of_a_held_out_divergence(
    attempt, folders, tiny_model, clock, monkeypatch
):
    def sample(engine, _):
        monkeypatch.setattr(
            stopping.StopPolicy, "_request", lambda _: stopping.StopReason.INTERRUPTED
        )
        clock.spend(SAMPLING, engine.check_time)

    monkeypatch.setattr(Engine, "sample", sample)
    with pytest.raises(RunInterruptedError):
        attempt(next(folders(method="opd", teacher=str(tiny_model), max_new_tokens=4)), 10_000)
    assert clock.now < SAMPLING


def test_a_resume_keeps_the_cache_that_had_room(graded):
    folder = graded(lambda _: ())
    run = folder.run()
    smaller = run.execution.with_cache(run.execution.cache_tokens // 2)
    started = Started(from_step=0, execution=smaller, base_weight_bytes=1)
    Recorder(folder, folder.begin_attempt(run), rank=0).write([started])
    assert folder.effective_run().execution == smaller
