"""A job's events are sent in one reply, which the protocol limits to 8 MiB."""

import json
from collections import Counter
from types import SimpleNamespace

from millpond_platform.results.events import Stepped
from millpond_platform.results.result import METHOD_METRICS
from millpond_platform.results.rollouts import GradedReply, Group, Rollout
from millpond_platform.scheduler.metric_events import Sampling, record_step

ENVELOPE_BYTES = 300  # of an event, around its data and its message


def test_a_long_run_with_many_graders_and_no_signal_stays_within_the_limit():
    count, parts = 6_000, {f"grader-{number}": 1 / 3 for number in range(40)}
    metrics = dict.fromkeys([*METHOD_METRICS, *(f"reward/{name}" for name in parts)], 1 / 3)
    figures = dict.fromkeys(["loss", "gradient_norm", "learning_rate", "seconds"], 1 / 3)
    first = Stepped(
        step=1, tokens=9, peak_memory_bytes=1, metrics=metrics | {"updates": 0}, **figures
    )
    steps = [first.model_copy(update={"step": step}) for step in range(1, count + 1)]
    reply = GradedReply(text="", tokens=1, is_cut=False, reward=1 / 3, parts=parts)
    group = Group(row=0, prompt="", prompt_tokens=1, replies=[reply] * 8)
    read, sizes = [], Counter()

    def of_step(step):
        read.append(step)
        return Rollout(step=step, sha256="", groups=[group] * 8)

    def event(kind, data, message=""):
        sizes[kind] += ENVELOPE_BYTES + len(json.dumps([data, message], separators=",:"))

    plan = SimpleNamespace(
        is_graded=True,
        optimizer=SimpleNamespace(rows_per_step=8),
        method_options=SimpleNamespace(group_size=8),
        schedule=SimpleNamespace(steps=count, rows_seen=8 * count),
    )
    job = SimpleNamespace(id="j" * 20, method="grpo", steps_planned=count, steps_skipped=0)
    journal = SimpleNamespace(job=job, event=event, log=lambda message: None)
    sampling = Sampling(plan, SimpleNamespace(of_step=of_step), steps)
    for step in steps:
        record_step(journal, step, sampling)
    assert (len(sizes), len(read), job.steps_skipped) == (4, 46, count)
    assert sizes.total() < 7 << 20
