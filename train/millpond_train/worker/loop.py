"""One attempt at a run, on one worker: resume, step, validate, save and publish."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from pydantic.alias_generators import to_snake

from millpond_platform.chat.tokenizer import load_tokenizer, with_tokens
from millpond_platform.common.errors import (
    FolderError,
    GraderError,
    MemoryLimitError,
    RunInterruptedError,
    WallTimeError,
)
from millpond_platform.common.messages import say
from millpond_platform.common.units import GIB
from millpond_platform.methods import method_of
from millpond_platform.methods.engine import HasReference
from millpond_platform.models.files import find_pinned
from millpond_platform.planning.order import rows_of
from millpond_platform.results import events
from millpond_platform.runs.checkpoints import names_by_step
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.teachers import TeacherFiles
from millpond_train.engine import memory_trial
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.model.kept_base import KeptBase
from millpond_train.model.teacher import load_teacher
from millpond_train.worker.evaluation import Evaluator
from millpond_train.worker.finishing import Finisher
from millpond_train.worker.grading import Grading, reward_model_builders
from millpond_train.worker.recorder import Recorder, require_finite
from millpond_train.worker.replies import HeldOutReplies
from millpond_train.worker.rollouts import RolloutGrader
from millpond_train.worker.rows import ReferenceScorer, Rows
from millpond_train.worker.saver import Saver
from millpond_train.worker.scorer import Scorer
from millpond_train.worker.scoring import RowScorer
from millpond_train.worker.steps import Stepper
from millpond_train.worker.stopping import Agreement, NoTimeError, StopPolicy, StopReason
from millpond_train.worker.stored_builds import StoredBuilds

_REPORTED = {"loss", "gradient_norm", "learning_rate"}
_STEPS_TO_KNOW_THE_PACE = 10


class Attempt:
    def __init__(
        self,
        folder: RunFolder,
        number: int,
        recorder: Recorder,
        placed_at: float,
        report: Callable[[dict[str, float]], None],
        kept: KeptBase | None = None,
    ) -> None:
        """Loads the run. Every worker calls `report` after each validation, and at the end."""
        self._folder, self._report = folder, report
        self._recorder, self._history = recorder, recorder.history
        self._run = run = folder.run()
        self._plan = plan = run.plan
        torch.set_num_threads(run.execution.threads)
        torch.use_deterministic_algorithms(run.settings.deterministic)
        self._method = method_of(plan)
        self._rows = Rows(folder, plan)
        self._tokens = self._rows.train
        self._saver = Saver(folder, plan, number, recorder)
        self._checkpoints = self._saver.checkpoints
        self._checkpoints.require_own()
        with recorder.timing("download"):
            self._files, tokenizer_files = find_pinned(folder.base_model(plan))
            teacher = TeacherFiles.of(plan.teacher, folder).fetched() if plan.teacher else None
        with recorder.timing("load"):
            self._tokenizer = with_tokens(load_tokenizer(tokenizer_files), plan.added_tokens)
            self._tokenizer.chat_template = folder.template(plan) or None
            self._parent = folder.parent(plan)
            self._engine = engine = self._load_engine(kept, teacher)
            for path, reason in engine.dropped_paths.items():
                recorder.note(f"The fast path {path} is off for this model: {reason}.")
            if self._needs_a_memory_trial():
                memory_trial.fit_to_memory(engine, run, self._tokens, recorder.note)
        if plan.samples:  # an update may take far longer than steps with no signal did
            engine.heartbeat = recorder.heartbeat
        self._stop_policy = StopPolicy(
            folder, number, run, placed_at, engine.device, self._tokens_in(1), recorder.heartbeat
        )
        self._processes = ExitStack()
        builders = reward_model_builders(run, folder, engine.device)
        grading, policy = Grading(run, self._processes, builders), self._stop_policy
        replies = HeldOutReplies(engine, run, self._rows.held_out, self._tokenizer, grading)
        self._evaluator = Evaluator(
            engine, self._method, run, self._rows, replies, policy, recorder
        )
        self._grader = RolloutGrader(
            folder, number, plan, self._tokens, self._tokenizer, grading, recorder
        )
        self._stepper = Stepper(engine, self._method, plan, self._rows, policy, self._grader)
        self._row_scorer = RowScorer(engine, plan, self._tokenizer, replies, recorder)
        scorer = None
        if asked := run.settings.scorer:
            scorer = Scorer(folder, asked, engine, self._rows, self._tokenizer, recorder)
        self._finisher = Finisher(
            folder,
            run,
            engine,
            self._evaluator,
            self._saver,
            recorder,
            self._files,
            self._tokenizer,
            self._parent,
            scorer,
        )
        self._saved_step = 0
        self._has_skipped_a_validation = False

    def _load_engine(self, kept: KeptBase | None, files: TeacherFiles | None) -> DeepSpeedEngine:
        """Loads the model, whose start-up checks build every kernel that the run will need."""
        run, model = self._run, self._files.folder
        builds = StoredBuilds.of(run, model)
        if kept and builds and not kept.takes_up(builds.key):
            builds = None
        if builds:
            builds.load()
        teacher = partial(load_teacher, files) if files else None
        engine = DeepSpeedEngine(model, self._plan, run.execution, self._parent, kept, teacher)
        if builds:
            builds.save()
        return engine

    @property
    def token_budget(self) -> int:
        return self._engine.execution.token_budget

    def train(self) -> None:
        """Trains until the plan ends or the workers agree to stop, and publishes the result."""
        with self._processes:
            if groups := self._run.settings.qualify_groups:
                self._qualify(groups)
            elif self._run.settings.evaluate:
                self._score_rows()
            else:
                self._train()

    def release(self) -> torch.device:
        """Lets the attempt's memory go with this object, and returns the device that it is on."""
        self._engine.release()
        return self._engine.device

    def _qualify(self, groups: int) -> None:
        self._start(0)
        try:
            self._recorder.emit(events.Qualified(qualification=self._stepper.qualify(groups)))
        except NoTimeError:
            self._require_a_result(0, 1, self._stop_policy.agree_to_stop(0))

    def _score_rows(self) -> None:
        self._start(0)
        try:
            self._row_scorer.score(self._rows.held_out, self._stop_policy.guard_of_rollout)
        except NoTimeError:
            self._require_a_result(0, 1, self._stop_policy.agree_to_stop(0))

    def _start(self, step: int) -> None:
        execution, held = self._engine.execution, self._engine.base_weight_bytes
        self._recorder.emit(
            events.Started(from_step=step, execution=execution, base_weight_bytes=held)
        )

    def _train(self) -> None:
        step = first = self._resume()
        last = step if self._run.evaluation_only else self._plan.schedule.steps
        agreed = self._stop_policy.agree(step)
        if step < last and step not in self._history.evaluations:
            agreed = self._validate(step, agreed)  # the last attempt may have ended before it
        while step < last and not agreed.stop_reason and not self._plateau(step):
            try:
                agreed = self._step(step + 1)
            except NoTimeError:  # in its rollout, so the weights are still the last step's
                agreed = self._stop_policy.agree_to_stop(step)
                break
            except GraderError:
                self._save(max(self._saved_step, self._grader.last_rewarded_step()))
                raise
            step += 1
            try:
                if step == first + _STEPS_TO_KNOW_THE_PACE < last and not agreed.stop_reason:
                    self._evaluator.catch_up_on_base(step, before_steps=True)
                agreed = self._validate(step, agreed)
            except RunInterruptedError:  # among the held-out replies, which a resume makes again
                self._save(step)
                raise
            if agreed.checkpoint_is_due:
                self._save(step)
        self._save(step)
        if step < last and (reason := self._plateau(step)):
            self._recorder.note(reason)
            last = step
        self._require_a_result(step, last, agreed)
        was_cut = step < last and agreed.stop_reason is StopReason.OUT_OF_TIME
        self._finisher.finish(step, was_cut=was_cut)
        self._report(self._metrics(step))

    def _resume(self) -> int:
        """Measures the base model, once for the whole run, and loads the last checkpoint if any."""
        before, execution = self._history.execution, self._engine.execution
        checkpoint = self._checkpoints.latest(partial(self._recorder.note, kind="save_passed_over"))
        step = self._saved_step = checkpoint.manifest.step if checkpoint else 0
        if self._run.evaluation_only and step < max(names_by_step(self._folder.storage), default=1):
            raise FolderError("The checkpoint to evaluate is damaged. Recover from another.")
        self._start(step)
        # The agreement also keeps this attempt's first events out of a slower worker's history.
        may_measure = not self._stop_policy.agree(step).stop_reason
        if isinstance(self._method, HasReference):
            self._score_reference(self._method, step)
        self._evaluator.start(may_measure=may_measure)
        if checkpoint:
            self._engine.restore(checkpoint.tensors, self._history.updates_until(step))
            before = checkpoint.manifest.execution
        if before and (changes := execution.changes_from(before)):
            self._recorder.note(
                f"The run is executed differently than at step {step:,} ({changes}), so the result "
                "will match an unbroken run's within rounding, but will not be bit-exact.",
                "execution_changed",
            )
        return step

    def _score_reference(self, method: HasReference, step: int) -> None:
        """Computes what earlier attempts have not. No step can be made without all of it."""
        scorer = ReferenceScorer(self._rows, self._engine, self._stop_policy, self._recorder)
        if stopped := scorer.complete(method, step, is_training=not self._run.evaluation_only):
            self._require_a_result(0, self._plan.schedule.steps, stopped)

    def _step(self, step: int) -> Agreement:
        """Trains and records one step, and returns what the workers then agree to do."""
        began = time.perf_counter()
        metrics, tokens = self._stepper.step(step), self._tokens_in(step)
        self._stop_policy.note_step(time.perf_counter() - began, tokens, self._tokens_in(step + 1))
        agreed = self._stop_policy.agree(step)
        require_finite(step, "loss", metrics.loss)
        require_finite(step, "gradient", metrics.gradient_norm)
        self._recorder.emit(
            events.Stepped(
                step=step,
                loss=metrics.loss,
                gradient_norm=metrics.gradient_norm,
                learning_rate=self._plan.schedule.learning_rate(step),
                tokens=metrics.tokens or tokens,
                seconds=time.perf_counter() - began,
                peak_memory_bytes=agreed.device_bytes,
                ended_at=time.time(),
                metrics=metrics.own,
            )
        )
        if self._plan.is_graded:
            self._grader.require_progress(step)
        return agreed

    def _validate(self, step: int, agreed: Agreement) -> Agreement:
        """Measures the held-out loss if it is due, and saves the step if it is the best so far."""
        if step not in self._evaluator.validation_steps or agreed.stop_reason:
            return agreed
        is_needed = self._run.settings.needs_validations
        if not self._evaluator.evaluate(step, before_steps=True, is_needed=is_needed):
            if is_needed:  # past this step, no later attempt could tell whether it was the best
                return agreed._replace(stop_reason=StopReason.OUT_OF_TIME)
            if not self._has_skipped_a_validation:
                self._recorder.note(
                    f"There was no time to validate at step {step:,}: the steps come first."
                )
            self._has_skipped_a_validation = True
        self._report(self._metrics(step))
        if self._best_step() == step:
            self._save(step)
        return agreed

    def _save(self, step: int) -> None:
        if step == self._saved_step:
            return
        began = time.perf_counter()
        with self._recorder.timing("checkpoint"):
            self._saver.save(self._engine, self._parent, step, keep=self._best_step())
        self._saved_step = step
        self._stop_policy.checkpoint_seconds = time.perf_counter() - began

    def _require_a_result(self, step: int, last: int, agreed: Agreement) -> None:
        """Raises if the workers stopped in a way that leaves nothing to publish."""
        reason, limits = agreed.stop_reason, self._run.limits
        if reason is StopReason.OVER_MEMORY:
            raise MemoryLimitError(
                say(
                    "The run used {used:.2f} GiB of memory, past its resourceLimits.memoryBytes of "
                    "{limit:,}. Raise that limit, or lower {--max-length}.",
                    used=agreed.host_bytes / GIB,
                    limit=limits.memory_bytes,
                )
            )
        was_interrupted = reason is StopReason.INTERRUPTED and step < last
        is_untrained = step < last and not self._history.updates_until(step)
        if step and is_untrained and not was_interrupted:
            self._recorder.note("No step has had a signal yet, so there is nothing to publish.")
        if was_interrupted or (reason is StopReason.STOP and is_untrained):
            raise RunInterruptedError()
        if is_untrained or not step:
            raise WallTimeError.of(limits.wall_time_ms)

    def _needs_a_memory_trial(self) -> bool:
        execution, before = self._engine.execution, self._history.execution
        # An Execution that has already made steps is kept, so that the result stays bit-exact.
        is_proven = self._history.steps and before and not execution.changes_from(before)
        return execution.device in memory_trial.TRIED_ON and not (
            is_proven or self._run.evaluation_only
        )

    def _tokens_in(self, step: int) -> int:
        return self._tokens.count_in(rows_of(self._plan.schedule, step))

    def _metrics(self, step: int) -> dict[str, float]:
        metrics = {"step": step, "epoch": self._plan.schedule.epochs_at(step)}
        if stepped := self._history.steps.get(step):
            metrics |= stepped.model_dump(include=_REPORTED, by_alias=False)
            metrics |= {to_snake(name): value for name, value in stepped.metrics.items()}
        if evaluated := self._history.evaluations.get(step):
            is_loss = evaluated.reward is None
            name = "held_out_loss" if is_loss else "held_out_reward"
            metrics[name] = evaluated.loss if is_loss else -evaluated.loss
        return metrics

    def _plateau(self, step: int) -> str | None:
        among = self._evaluator.validation_steps
        return self._history.plateau(among, self._run.settings) if step in among else None

    def _best_step(self) -> int | None:
        best = self._history.best(self._evaluator.validation_steps)
        return best.step if best else None
