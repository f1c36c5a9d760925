"""Shows a local run: its estimate and caps, its progress, and its result."""

import math
import time
from collections import deque
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from millpond.cli import qualification_view
from millpond.cli.flags import require_amount
from millpond.cli.local.folder_feed import FolderFeed
from millpond.cli.qualification_view import FullRun, Span
from millpond.cli.score_view import show_samples, show_scores
from millpond.cli.scoreboard_view import show_scoreboard
from millpond.cli.terminal import FAILED, INTERRUPTED, Terminal
from millpond.cli.trackers import trackers_of
from millpond_platform.common.errors import CapError, RunInterruptedError
from millpond_platform.common.text import counted
from millpond_platform.common.units import assumed_price, cost, dollars, duration, microdollars, usd
from millpond_platform.planning.rehearsal import Rehearsal, Times, with_pace
from millpond_platform.planning.work import Work, count_work
from millpond_platform.pricing.caps import WALL_TIME_FIELD, JobCaps
from millpond_platform.pricing.forecast import Forecast, forecast
from millpond_platform.pricing.kept_times import kept_times
from millpond_platform.pricing.offerings import default_hourly_rate
from millpond_platform.pricing.records import timing_record_of
from millpond_platform.pricing.time_left import Progress
from millpond_platform.results import events
from millpond_platform.results.result import Result
from millpond_platform.results.rollouts import Qualification
from millpond_platform.results.scoreboard import Entry, scoreboard
from millpond_platform.results.scores import percent
from millpond_platform.runs.folder import Cap, Run, RunFolder
from millpond_platform.spec.execution import Hardware
from millpond_platform.spec.methods import DISTILLING, METHODS, MethodName, training_title
from millpond_platform.system.settings import Settings
from millpond_train.cluster.rehearsing import time_here
from millpond_train.cluster.watchdog import exit_at

if TYPE_CHECKING:
    from millpond_train.cluster.launch import Sizing

_MAX_SECONDS = 10**9
_SECONDS_TO_REACH_AN_ESTIMATE = 20  # a shorter cap is left to be refused, with the reason
_SECONDS_TO_EXIT = 1
_MIN_CAP_TO_TIME_THE_MODEL = 300  # since the cap counts those seconds too
_STEPS_AVERAGED = 20
_BASELINE = "Evaluating the base model"
_METHOD_FIGURES = {
    "meanReward": "reward {:.3f}",
    "noSignalShare": "no signal {:.0%}",
    "replyTokens": "length {:,.0f}",
    "cutOffShare": "cut off {:.0%}",
    "preferenceAccuracy": "accuracy {:.0%}",
    "preferenceMargin": "margin {:+.3f}",
    "kl": "KL {:.3f}",
    "explainedVariance": "explained variance {:.2f}",
}


class LocalCaps:
    """Enforces a local run's caps from the command's start, as a rented machine bills it all."""

    def __init__(
        self, terminal: Terminal, settings: Settings, max_usd: float | None, max_seconds: int | None
    ) -> None:
        require_amount("--max-usd", max_usd)
        self._terminal, self._settings = terminal, settings
        self._spend_cap = None if max_usd is None else microdollars(max_usd)
        self._seconds = min(max_seconds or math.inf, _MAX_SECONDS)
        self.is_capped = max_usd is not None or max_seconds is not None
        self._qualified: tuple[Sizing, Work] | None = None
        self._foreseen: tuple[Work, Forecast] | None = None
        self._deadline = self._ends_at = math.inf
        self._timer = terminal.enter_context(ExitStack())
        rate = microdollars(settings.hourly_usd or 0)  # the default price needs the hardware
        caps = JobCaps(self._spend_cap, self._seconds, rate)
        if self.is_capped and caps.seconds > _SECONDS_TO_REACH_AN_ESTIMATE:
            self._set_timer(caps)

    def _set_timer(self, caps: JobCaps) -> None:
        """Ends the command at its cap, since the run's watchdog only starts later."""
        self._timer.close()
        error = CapError(**caps.failure().model_dump())
        deadline = self._terminal.began_at + caps.seconds - _SECONDS_TO_EXIT
        self._ends_at = deadline
        self._timer.callback(exit_at(deadline, lambda: self._terminal.fail(error)).cancel)

    def estimate_and_cap(self, sizing: "Sizing", *, is_resumed: bool) -> Cap | None:
        run, settings, began = sizing.run, self._settings, self._terminal.began_at
        work = count_work(
            run.plan, sizing.train, sizing.held_out, sizing.shape, run.execution, run.settings
        )
        rate, is_assumed = self._rate(sizing)
        caps = JobCaps(self._spend_cap, self._seconds, rate)
        is_ample = caps.seconds >= _MIN_CAP_TO_TIME_THE_MODEL
        work = self._with_pace(work, sizing, may_time=is_ample and not is_resumed)
        self._qualified = (sizing, work) if work.is_qualification else None
        reference = work.reference * sizing.reference_left
        work = work.model_copy(update={"reference": reference, "is_resumed": is_resumed})
        at_hand = {"student": not sizing.must_download, "teacher": sizing.has_teacher_at_hand}
        work = work.with_at_hand(**at_hand)
        download_rate = None if all(at_hand.values()) else settings.download_bytes_a_second
        boot = sizing.cluster.offering.boot_seconds if sizing.cluster.offering else 0
        predicted = forecast(work, sizing.cluster.hardware.rates, [], download_rate, boot)
        self._foreseen, self._deadline = (work, predicted), began + caps.seconds
        if is_assumed and (self._spend_cap is not None or not is_resumed):
            self._terminal.note(assumed_price(sizing.cluster.hardware.name, rate))
        recipe_caps = JobCaps(None, run.limits.wall_time_ms / 1000, rate, WALL_TIME_FIELD)
        if work.adaptation and not is_resumed:
            self._terminal.note(" ".join(work.adaptation))
        if (total := predicted.total) and not is_resumed:
            span = f"{duration(total.low)} to {duration(total.high)}"
            price = f", {usd(dollars(cost(rate, total.expected)))}" if rate else ""
            self._terminal.note(f"Estimate: {duration(total.expected)} ({span}){price}.")
            if predicted.replies:
                self._terminal.note(predicted.replies.assumption)
            if scoring := predicted.reference:
                self._terminal.note(f"Of that, the reference pass is {duration(scoring.expected)}.")
        warning = caps.validate(predicted, already_used=time.time() - began)
        if not is_resumed:  # a warning would count the steps already made, and the recipe is fixed
            for text in filter(None, [recipe_caps.validate(predicted), warning]):
                self._terminal.note(text)
        if self.is_capped:
            self._set_timer(caps)
        elif recipe_caps.seconds >= (predicted.recommended_seconds or 0):
            return None
        # With only the recipe's limit, the trainer still needs the forecast to put its steps first.
        return predicted.cap(began + caps.seconds, caps.failure())

    def _with_pace(self, work: Work, sizing: "Sizing", *, may_time: bool) -> Work:
        """Times the model, unless the cores are a cluster's, which other jobs may be using."""

        def timer(hardware: Hardware, rehearsal: Rehearsal) -> Times | None:
            self._terminal.status("Timing the model")
            return time_here(hardware, rehearsal)

        run, cluster = sizing.run, sizing.cluster
        may_time &= cluster.is_private
        kept = partial(kept_times, self._settings.cache("rehearsals"), timer if may_time else None)
        sized = run.plan, sizing.train, sizing.held_out, sizing.shape, run.settings
        return with_pace(work, *sized, sizing.model_folder, cluster.hardware, kept)

    def seconds_left(self, progress: Progress, last_step: int) -> float | None:
        needed = progress.seconds_left(*self._foreseen, last_step) if self._foreseen else None
        return needed and min(needed, max(self._deadline - time.time(), 0))

    def seconds_to_spare(self) -> float:
        """Returns how long the command may still wait, and yet end before its timer does."""
        return self._ends_at - _SECONDS_TO_EXIT - time.time()

    def full_run(self, found: Qualification) -> FullRun | None:
        """Prices the run that this command has qualified, at the length and pace that it saw."""
        if not self._qualified:
            return None
        (sizing, done), reply_tokens = self._qualified, found.reply_tokens
        run, cluster = sizing.run, sizing.cluster
        seen = [events.Qualified(qualification=found)]
        records = [*filter(None, [timing_record_of(done, seen, 0, 0, is_on_hub=False)])]
        changes = {"qualify_groups": None, "reply_tokens": reply_tokens}
        options = run.settings.model_copy(update=changes)
        work = count_work(
            run.plan, sizing.train, sizing.held_out, sizing.shape, run.execution, options
        ).model_copy(update={"pace": done.pace})
        boot = cluster.offering.boot_seconds if cluster.offering else 0
        seconds = price = None
        if total := forecast(work, cluster.hardware.rates, records, None, boot).total:
            rate, _ = self._rate(sizing)
            seconds = Span(expected=total.expected, low=total.low, high=total.high)
            price = Span(**{end: dollars(cost(rate, value)) for end, value in seconds})
        steps = run.plan.schedule.steps
        return FullRun(reply_tokens=reply_tokens, steps=steps, seconds=seconds, usd=price)

    def _rate(self, sizing: "Sizing") -> tuple[int, bool]:
        """Returns the hourly rate, and whether it is an assumed one."""
        run, offering, given = sizing.run, sizing.cluster.offering, self._settings.hourly_usd
        if offering and offering.pool:
            return offering.hourly_rate, offering.is_at_going_rate
        gpus = run.execution.workers if run.placement.resource == "GPU" else 1
        if given is None:
            return default_hourly_rate(sizing.cluster.hardware, gpus), True
        return microdollars(given) * gpus, False


class RunView:
    """Shows a run's events as they come, and then its result."""

    def __init__(
        self,
        terminal: Terminal,
        folder: RunFolder,
        caps: LocalCaps,
        *,
        mlflow: bool = False,
        wandb: bool = False,
    ) -> None:
        self._terminal, self._folder, self._caps = terminal, folder, caps
        self.is_capped, self.estimate_and_cap = caps.is_capped, caps.estimate_and_cap
        spare = caps.seconds_to_spare
        self._trackers = trackers_of(terminal, mlflow=mlflow, wandb=wandb, seconds_to_spare=spare)
        self._feed = FolderFeed(folder) if mlflow or wandb else None
        self._recent: deque[events.Stepped] = deque(maxlen=_STEPS_AVERAGED)
        self._progress, self._steps = Progress(), 0
        self._method: MethodName = "sft"
        self._first_work, self._grader_errors = _BASELINE, 0

    def begin(self, run: Run, hardware: Hardware) -> None:
        plan, execution = run.plan, run.execution
        self._track()
        self._steps, self._method = plan.schedule.steps, plan.method
        if plan.has_reference:
            self._first_work = "Scoring the reference"
        rows = counted(plan.train.rows, METHODS[plan.method].row)
        is_plain = plan.method == "sft" and not plan.is_full
        how = "" if is_plain else f" ({training_title(plan.method, is_full=plan.is_full)})"
        work = f"{rows}, {plan.held_out.rows:,} held out, {counted(self._steps, 'step')}"
        if groups := run.settings.qualify_groups:
            size = plan.method_options.group_size
            replies = "1 reply" if size == 1 else f"{size} replies"
            work = f"qualifying with {counted(groups, 'group')} of {replies}, from {rows}"
            self._first_work = "Sampling and grading"
        title = plan.base_model.id + how
        if asked := run.settings.evaluate:
            title, work, self._first_work = asked.subject or title, f"scoring {rows}", "Scoring"
        self._terminal.note(f"{title}: {work}")
        if plan.teacher:
            self._terminal.note(f"The teacher is {plan.teacher.name}.")
        offload = ", optimizer offloaded" if execution.offload else ""
        checkpointing = ", activation checkpointing" if execution.activation_checkpointing else ""
        self._terminal.note(
            f"{execution.workers} x {hardware.name}, {execution.precision}, ZeRO {execution.zero}, "
            f"micro-batches of {counted(execution.token_budget, 'token')}{checkpointing}{offload}"
        )
        self._terminal.status("Starting Ray")

    def event(self, event: events.Event) -> None:
        self._progress = self._progress.after(event)
        if self._feed:
            self._feed.add(event)
        match event:
            case events.Placed():
                self._terminal.status("Loading the model")
            case events.Note():
                self._terminal.note(event.text)
            case events.Started():
                if event.from_step:
                    self._terminal.note(f"Resuming from step {event.from_step:,}.")
                self._terminal.status(_BASELINE if event.from_step else self._first_work)
            case events.Timed(part="reference"):
                self._terminal.note(f"The reference pass took {duration(event.seconds)}.")
                self._terminal.status(_BASELINE)
            case events.Stepped():
                self._show_step(event)
            case events.Evaluated(reward=float()):
                self._terminal.note(f"Held-out reward at step {event.step:,}: {event.reward:.3f}")
            case events.Sampled(reward=float()) if not METHODS[self._method].is_graded:
                self._terminal.note(f"Held-out reward at step {event.step:,}: {event.reward:.3f}")
            case events.Evaluated():
                loss = f"Held-out loss at step {event.step:,}: {event.loss:.4f}"
                accuracy = f", accuracy {percent(event.accuracy)}" if event.accuracy else ""
                self._terminal.note(loss + accuracy)
            case events.Scored():
                detail = f"{event.done:,} of {event.total:,}"
                self._terminal.bar("Scored", event.done, event.total, detail, always=True)
            case events.Published() | events.Qualified():
                self._terminal.status("Releasing the workers")

    def finish(self, result: Result) -> int:
        """Shows the result, and returns the command's exit status."""
        self._track()  # a run that had already finished never begins
        if result.qualification and not result.error:
            return self._finish_qualification(result, result.qualification)
        if self._terminal.as_json:
            self._terminal.print_json(result.model_dump(mode="json"))
        elif found := result.scoring:
            show_scoreboard(self._terminal, scoreboard([Entry(found.subject, found)]))
        elif result.adapter_sha256:
            show_samples(self._terminal, result)
            plan = self._folder.run().plan
            show_scores(self._terminal, result, is_full=plan.is_full)
            name = plan.published_folder
            self._terminal.print(f"\n{name.capitalize()}: {self._folder}/{name}")
        if not result.error:
            return 0
        self._terminal.print_error(result.error.message)
        return INTERRUPTED if result.error.code == RunInterruptedError.code else FAILED

    def _track(self) -> None:
        if self._feed:
            self._trackers.follow(self._feed)

    def _finish_qualification(self, result: Result, found: Qualification) -> int:
        full_run = self._caps.full_run(found)
        if self._terminal.as_json:
            more = {"fullRun": full_run and full_run.model_dump()}
            self._terminal.print_json(result.model_dump(mode="json") | more)
        else:
            qualification_view.show_qualification(self._terminal, found)
            if full_run:
                qualification_view.show_full_run(self._terminal, full_run, self._method)
        return qualification_view.exit_status(found)

    def _show_step(self, event: events.Stepped) -> None:
        self._recent.append(event)
        seconds = sum(step.seconds for step in self._recent)
        speed = sum(step.tokens for step in self._recent) / seconds
        left = self._caps.seconds_left(self._progress, self._steps)
        ending = "" if left is None else f"  {timedelta(seconds=round(left))} left"
        figures = self._method_figures()
        if self._method in DISTILLING:  # a step that had nothing to learn from has no divergence
            taught = [step.loss for step in self._recent if step.metrics.get("updates")]
            figures = f"divergence {fmean(taught):.4f}  {figures}" if taught else figures
        elif not METHODS[self._method].is_graded:  # whose loss says little of how the run goes
            figures = f"loss {event.loss:.4f}  {figures}"
        self._grader_errors += int(event.metrics.get("graderErrors", 0))
        if self._grader_errors:
            figures += f"{counted(self._grader_errors, 'grader error')}  "
        self._terminal.bar(
            f"Step {event.step:,}/{self._steps:,}",
            event.step,
            self._steps,
            f"{figures}{speed:,.0f} tokens/s{ending}",
            always=len(self._recent) == 1 or event.step == self._steps,
        )

    def _method_figures(self) -> str:
        """Returns the means of the recent steps, since one step has too few rows to go by."""
        figures = ""
        for key, form in _METHOD_FIGURES.items():
            if (key, self._method) == ("noSignalShare", "ppo"):  # which needs no contrast
                continue
            if values := [step.metrics[key] for step in self._recent if key in step.metrics]:
                figures += form.format(fmean(values)) + "  "
        return figures
