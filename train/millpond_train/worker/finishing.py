"""Ends a run that has stopped training: its last measurements, and what it publishes."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from millpond_platform.models.files import ModelFiles
from millpond_platform.results import events
from millpond_platform.runs.checkpoints import WEIGHT, Checkpoint
from millpond_platform.runs.folder import Run, RunFolder
from millpond_platform.runs.tensor_files import Weights
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.evaluation import Evaluator
from millpond_train.worker.publishing import Publisher
from millpond_train.worker.recorder import Recorder
from millpond_train.worker.saver import Saver
from millpond_train.worker.scorer import Scorer


@dataclass(frozen=True)
class Finisher:
    """`finish` is a collective."""

    folder: RunFolder
    run: Run
    engine: DeepSpeedEngine
    evaluator: Evaluator
    saver: Saver
    recorder: Recorder
    files: ModelFiles
    tokenizer: Any
    parent: Weights
    scorer: Scorer | None

    def finish(self, step: int, *, was_cut: bool) -> None:
        """Makes the last measurements that there is time for, and publishes."""
        evaluator = self.evaluator
        was_evaluated = evaluator.evaluate(step, before_steps=False)
        with_replies = self.run.plan.is_graded or not was_cut  # a held-out reward needs them anyway
        if was_evaluated:
            evaluator.catch_up_on_base(step, before_steps=False, with_replies=with_replies)
        if not (was_evaluated and evaluator.is_base_measured(with_replies=False)):
            what = "of the base model" if was_evaluated else f"at step {step:,}"
            measure = "reward" if self.run.plan.is_graded else "loss"
            self.recorder.note(f"There was no time to measure the held-out {measure} {what}.")
        better = self._better_than(step)
        if was_evaluated and with_replies:
            evaluator.sample(better.manifest.step if better else step, better, before_steps=False)
        with self.recorder.timing("publication"):
            self._publish(step, better, out_of_time=was_cut or not was_evaluated)

    def _publish(self, last: int, better: Checkpoint | None, *, out_of_time: bool) -> None:
        plan, step = self.run.plan, better.manifest.step if better else last
        adapter = {} if plan.is_full else better.weights() if better else self.engine.weights()
        if self.engine.rank != 0:
            self._publish_scorer(adapter, step)
            return
        findings = self.recorder.history.findings(step)
        with tempfile.TemporaryDirectory() as staging:
            publisher = Publisher(self.run, self.engine, self.files, self.tokenizer, findings)
            if plan.is_full:
                tensors = (better or self.saver.saved(step)).tensors(WEIGHT)
                record = publisher.write_model(Path(staging), tensors, self.recorder.heartbeat)
            else:
                record = publisher.write_adapter(Path(staging), adapter, self.parent)
            self.saver.require_current()
            self.folder.publish(plan, Path(staging), self.recorder.heartbeat)
        self._publish_scorer(adapter, step)
        self.recorder.emit(
            events.Published(
                step=last,
                weights_step=findings.published_step,
                adapter_sha256=record.adapter_sha256,
                loss=findings.final_loss,
                out_of_time=out_of_time,
            )
        )

    def _publish_scorer(self, adapter: Weights, step: int) -> None:
        if self.scorer:
            self.scorer.publish(adapter, step, partial(self.saver.saved, step))

    def _better_than(self, last: int) -> Checkpoint | None:
        """Returns an earlier checkpoint, if that is the one to publish."""
        best = self.recorder.history.best({*self.evaluator.validation_steps, last})
        if self.run.settings.step_to_publish != "best" or not best or best.step == last:
            return None
        if not (checkpoint := self.saver.checkpoints.of_step(best.step)):
            self.recorder.note(
                f"The best checkpoint, of step {best.step:,}, is lost, so the last one is used."
            )
        return checkpoint
