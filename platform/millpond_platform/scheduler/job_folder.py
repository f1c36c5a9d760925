"""Prepares a job's run folder for each attempt, and reads the results from it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from millpond_platform.common.errors import OutOfMemoryError, RequestError, TooLargeError
from millpond_platform.data.tokens import Tokens
from millpond_platform.planning.fallbacks import is_at_minimum_memory, reduce_memory
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.offerings import Node, Offering
from millpond_platform.pricing.records import phases_of, timing_record_of
from millpond_platform.pricing.timing import TimingRecord
from millpond_platform.results.result import Failure, Result
from millpond_platform.results.rollouts import Qualification
from millpond_platform.runs.checkpoints import Checkpoint
from millpond_platform.runs.event_log import read_events
from millpond_platform.runs.folder import Cap, Run, RunFolder
from millpond_platform.runs.output_manifest import read_output_manifest
from millpond_platform.scheduler.outputs import (
    Artifact,
    report_artifacts,
    trace_artifacts,
    weight_artifacts,
)
from millpond_platform.scheduler.scorer_output import scorer_artifacts
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.execution import Execution
from millpond_platform.store.tables import AttemptRow, JobRow
from millpond_platform.system.redaction import without_paths

_TOO_LARGE = Failure(
    code=TooLargeError.code,
    message="A worker ran out of memory with each long example in a pass of its own, so another "
    "attempt would too. Lower --max-length, or use a larger GPU.",
)


class JobOutputs(NamedTuple):
    steps: int
    artifacts: Sequence[Artifact] = ()
    record: TimingRecord | None = None
    phases: Mapping[str, float] = {}  # the seconds of all attempts
    qualification: Qualification | None = None
    early_stop: str | None = None
    rows_scored: int = 0


def _run(planned: PlannedJob, offering: Offering, execution: Execution) -> Run:
    name = planned.plan.base_job or planned.recipe.base_model.id
    return Run(
        plan=planned.plan,
        limits=planned.recipe.resource_limits,
        settings=planned.recipe.millpond.model_copy(update={"workers": offering.gpu_count}),
        execution=execution,
        placement=offering.placement,
        model_name=None if planned.is_on_hub else name,
        is_sandboxed=True,
    )


class JobFolder:
    def __init__(self, service: Service, job: JobRow) -> None:
        self._team_storage = service.storage(job.team)
        self._settings = service.settings
        self._recovery = job.recovery or {}
        self.run = service.run_folder(job)

    def begin_attempt(
        self,
        planned: PlannedJob,
        offering: Offering,
        node: Node,
        earlier: Sequence[AttemptRow],
        cap: Cap,
    ) -> None:
        run = self.next_run(planned, offering, earlier)
        if not self._recovery and not self.run.exists():  # a recovery's was made with its job
            self.run.storage.remove_folder("tokens")  # of a start that was cut short
            self._create(self.run, planned, run)
        changes: dict[str, Any] = {"placement": run.placement.on_node(node.id), "cap": cap}
        if "mode" in self._recovery:  # an evaluation publishes the named checkpoint, not the best
            settings = run.settings.model_copy(update={"publish": "last"})
            changes |= {"evaluation_only": True, "settings": settings}
        self.run.begin_attempt(run.model_copy(update=changes), len(earlier) + 1)

    def next_run(
        self, planned: PlannedJob, offering: Offering, earlier: Sequence[AttemptRow]
    ) -> Run:
        execution = planned.work[offering.id].execution
        if self._recovery or self.run.exists():
            before = self.run.effective_run(len(earlier))
            if before.placement.offering == offering.placement.offering:  # so that it is bit-exact
                execution = before.execution
                if earlier and earlier[-1].outcome == OutOfMemoryError.code:
                    execution = reduce_memory(before)
        return _run(planned, offering, execution)

    def copy_for_recovery(
        self,
        target: RunFolder,
        planned: PlannedJob,
        offering: Offering,
        checkpoint: Checkpoint,
        is_same_gpu: bool,
    ) -> None:
        """Copies the tokens and a checkpoint to a recovery job, which then outlives this one."""
        execution = checkpoint.manifest.execution
        if not is_same_gpu or execution.workers != offering.gpu_count:
            execution = planned.work[offering.id].execution
        self._create(target, planned, _run(planned, offering, execution))
        target.inherit(self.run, checkpoint, planned.plan)

    def _create(self, folder: RunFolder, planned: PlannedJob, run: Run) -> None:
        plan, stored = planned.plan, self._team_storage
        train, held_out = (stored.read(planned.tokens_path(side)) for side in (False, True))
        folder.create(
            run,
            Tokens.from_arrow(train, plan.train.sha256),
            Tokens.from_arrow(held_out, plan.held_out.sha256),
            stored.read(planned.template_path).decode(),
            stored.read(planned.parent_path) if planned.parent_path else None,
        )

    def result(self) -> Result | None:
        result = self.run.result()
        if not result or not result.error:
            return result
        failure = Failure(code=result.error.code, message=self.without_paths(result.error.message))
        if failure.code == OutOfMemoryError.code and is_at_minimum_memory(self.run.effective_run()):
            failure = _TOO_LARGE
        return result.model_copy(update={"error": failure})

    def without_paths(self, message: str) -> str:
        return without_paths(message, self._settings, self.run)

    def job_outputs(
        self,
        job: JobRow,
        planned: PlannedJob,
        attempts: Sequence[AttemptRow],
        failure: Failure | None,
    ) -> JobOutputs:
        """Writes the final result and lists the outputs. The output manifest must be there."""
        manifest = read_output_manifest(self.run, len(attempts))
        # A killed driver left no result, and any other result has that attempt's own error.
        error = RequestError(failure.code, failure.message) if failure else None
        result = self.run.end_attempt(planned.plan, error)
        record: TimingRecord | None = None
        phases: dict[str, float] = defaultdict(float)
        for attempt in attempts:
            reported = read_events(self.run.storage, attempt.number)
            began, ended = attempt.started_at, attempt.heartbeat_at
            for phase, seconds in phases_of(reported, began, ended).items():
                phases[phase] += seconds
            # An attempt from before a fallback says nothing about the final offering's speed.
            if self.run.run(attempt.number).placement.offering in (None, job.offering_id):
                work, booted = planned.work[job.offering_id], began + attempt.boot_seconds
                teacher = planned.plan.teacher
                is_on_hub = planned.is_on_hub or bool(teacher and teacher.is_on_hub)
                own = timing_record_of(work, reported, booted, ended, is_on_hub=is_on_hub)
                record = (own and own.of_warm_start() if attempt.warm_group_id else own) or record
        worker = attempts[-1].worker if attempts else None
        artifacts = [
            *weight_artifacts(manifest, planned, result, job.user),
            *scorer_artifacts(self.run.storage, planned.recipe, result),
            *report_artifacts(self.run.storage, result, worker),
            *trace_artifacts(manifest),
        ]
        scored = len(result.scoring.rows) if result.scoring else 0
        return JobOutputs(
            result.steps, artifacts, record, phases, result.qualification, result.early_stop, scored
        )
