"""A job's run folder, from the service's side."""

import math

from millpond_platform.data.tokens import Tokens
from millpond_platform.errors import RequestError, how_to_go_on
from millpond_platform.jobs.planning import Planned
from millpond_platform.jobs.service import Service
from millpond_platform.pricing.offerings import Offering
from millpond_platform.runs.folder import Run
from millpond_platform.runs.result import Failure, Result
from millpond_platform.store.tables import JobRow


class JobFolder:
    def __init__(self, service: Service, job: JobRow) -> None:
        self._team_storage = service.storage(job.team)
        self.run = service.run_folder(job)

    def begin_attempt(
        self, planned: Planned, offering: Offering, number: int, seconds_left: float
    ) -> None:
        plan, recipe, stored = planned.plan, planned.recipe, self._team_storage
        limit = {"wall_time_ms": math.ceil(seconds_left * 1000)}
        run = Run(
            plan=plan,
            limits=recipe.resource_limits.model_copy(update=limit),
            settings=recipe.millpond.model_copy(update={"workers": offering.gpu_count}),
            execution=planned.executions[offering.id],
            placement=offering.placement,
        )
        if not self.run.exists():
            self.run.storage.remove_folder("tokens")  # of a start that was cut short
            train, held_out = (stored.read(planned.tokens_path(side)) for side in (False, True))
            self.run.create(
                run,
                Tokens.from_arrow(train, plan.train.sha256),
                Tokens.from_arrow(held_out, plan.held_out.sha256),
                stored.read(planned.template_path).decode(),
            )
        self.run.begin_attempt(run, number)

    def result(self) -> Result | None:
        """Without what only someone with a shell on the server could act on."""
        result = self.run.result()
        if not result or not result.error:
            return result
        message = result.error.message.removesuffix(how_to_go_on(self.run)).strip()
        message = message.replace(f"{self.run}/", "the job's folder on the server, in ")
        return result.model_copy(update={"error": Failure(code=result.error.code, message=message)})

    def close(self, planned: Planned, failure: Failure | None) -> Result:
        """A driver that was killed has written no result, and one that has gave its own reason."""
        error = RequestError(failure.code, failure.message) if failure else None
        return self.run.end_attempt(planned.plan, error)
