"""Does for the train function what Ray Train would: joins a process group, and calls it."""

import json
import re
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.numpy import load_file, save_file

from millpond_platform.common.errors import MillpondError, RunInterruptedError
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.targets import SCORE_HEAD
from millpond_train.engine import memory_trial, zero
from millpond_train.engine.engine import DeepSpeedEngine as Engine
from millpond_train.sampler.sampler import Sampler
from millpond_train.worker import entry, stopping
from millpond_train.worker.replies import HeldOutReplies
from millpond_train.worker.rollouts import RolloutGrader
from millpond_train.worker.stopping import NoTimeError, StopPolicy

_has_time_for, _advance, _request = StopPolicy._has_time_for, Sampler.advance, StopPolicy._request


@contextmanager
def checking(engine, check_time, _checking=Engine.checking):
    """A run named so has no time left once its second worker, alone, has scored one micro-batch."""

    def check_then_run_late():
        check_time()
        if "late on one" in folder and engine.rank == 1:
            StopPolicy._has_time_for = lambda *_: False

    try:
        with _checking(engine, check_then_run_late):
            yield
    finally:
        StopPolicy._has_time_for = _has_time_for


def begin_step(engine, step, _begin_step=Engine.begin_step):
    """A run named so ends in its first attempt's third step, with nothing more saved."""
    if "killed" in Path(folder).name and (attempt, step) == (1, 3):
        raise RunInterruptedError
    paced.now += 0.25
    if "late in step 2" in folder and (engine.rank, step) == (1, 2):  # after its first tokens
        Sampler.advance = advance_and_run_late
    _begin_step(engine, step)


def advance_and_run_late(sampler):
    Sampler.advance, StopPolicy._has_time_for = _advance, lambda *_: False
    return _advance(sampler)


def read_clock():
    """For a run named so, each step takes a quarter of a second, and all else takes no time."""
    return paced.now if "evenly paced" in folder else time.monotonic()


def guard(control, *, before_steps, expected=0, _guard=StopPolicy.guard, **options):
    if "no time to validate" in folder and before_steps and expected:
        raise NoTimeError
    return _guard(control, before_steps=before_steps, expected=expected, **options)


def note_pass(file, _, inputs):
    """Notes a pass, for a run with a folder beside it that is named for its passes."""
    with file.open("a") as log:
        print(json.dumps([inputs[0].tokens.tolist(), torch.is_grad_enabled()]), file=log)


def start(engine, *arguments, _start=Engine.__init__):
    """A run named "room for N" has a last worker that cannot keep activations of more tokens."""
    _start(engine, *arguments)
    if (log := Path(f"{folder} passes")).is_dir():
        engine.model.register_forward_pre_hook(partial(note_pass, log / str(engine.rank)))
    room = re.search(r"room for (\d+)( going back)?", folder)
    memory_trial.TRIED_ON = {"cpu"} if room else set()
    if not room or engine.rank < dist.get_world_size() - 1:
        return

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def after_block(block, inputs, hidden):
        kept = hidden.shape[:-1].numel() / (4 if engine.execution.activation_checkpointing else 1)
        if hidden.requires_grad and kept > int(room[1]):
            hidden.register_hook(run_out) if room[2] else run_out()

    engine.model.blocks[0].register_forward_hook(after_block)


def publish(run, plan, staged, *arguments, _publish=RunFolder.publish):
    """A run named so publishes an adapter without its head, and a tokenizer that adds a space."""
    if "spoilt files" in folder:
        weights = load_file(file := staged / "adapter_model.safetensors")
        save_file({name: one for name, one in weights.items() if name != SCORE_HEAD}, file)
        tokenizer = json.loads((file := staged / "tokenizer.json").read_text())
        file.write_text(json.dumps(tokenizer | {"normalizer": {"type": "Prepend", "prepend": " "}}))
    _publish(run, plan, staged, *arguments)


def generate(replies, check, note, step, *rows, _generate=HeldOutReplies.generate):
    """A run named so is interrupted as it begins the held-out replies of its first step."""
    if "interrupted in replies" in folder and (attempt, step) == (1, 1):
        StopPolicy._request = lambda _: stopping.StopReason.INTERRUPTED
    return _generate(replies, check, note, step, *rows)


def grade(grader, step, rows, check, samples, _grade=RolloutGrader.grade):
    """Notes a step's replies, for a run with a file beside it that is named for them."""
    if (log := Path(f"{folder} samples")).exists() and dist.get_rank() == 0:
        with log.open("a") as file:
            print(json.dumps([one.tokens.tolist() for one in samples]), file=file)
    return _grade(grader, step, rows, check, samples)


HeldOutReplies.generate, RunFolder.publish, RolloutGrader.grade = generate, publish, grade
Engine.__init__, Engine.checking, StopPolicy.guard = start, checking, guard
Engine.begin_step = begin_step
stopping.time = SimpleNamespace(monotonic=read_clock)
zero.SUB_GROUP = 20_000  # so that a tiny model has several, as a real one does
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
outcomes = []
for folder, attempt in json.loads(sys.argv[1]):
    paced = SimpleNamespace(now=time.monotonic())
    try:
        entry.train({"folder": folder, "attempt": attempt}, lambda metrics: None)
        outcomes.append(None)
    except MillpondError as error:
        print(f"Worker {dist.get_rank()}: {error!r}")  # a peer that hangs would hide it
        outcomes.append([type(error).__name__, str(error)])
    StopPolicy._has_time_for, StopPolicy._request = _has_time_for, _request
    dist.barrier()
if dist.get_rank() == 0:
    Path(sys.argv[2]).write_text(json.dumps(outcomes))
dist.destroy_process_group()
