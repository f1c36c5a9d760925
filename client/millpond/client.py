"""The Python client of the service."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Unpack

from millpond.connection import reworded
from millpond.evaluations import EvaluationClient
from millpond.job_client import JobRef
from millpond.options import Data, Options
from millpond.storage_client import StorageClient
from millpond.sweeps import SWEEPS, Sweep, Values, grid_of, sweep_named
from millpond.tracking.job_feed import JobFeed
from millpond.tracking.trackers import Trackers
from millpond_platform.common.errors import (
    InputError,
    NotFoundError,
)
from millpond_platform.results.comparison import (
    ComparedRun,
    compare,
    epochs_trained,
)
from millpond_platform.results.data_report import DataCheck
from millpond_platform.results.standings import Comparison, RankedBy
from millpond_platform.results.usage import Moment, Period, Usage
from millpond_platform.spec.recipe import Optimizer
from millpond_platform.spec.recipe_input import as_qualification
from millpond_platform.spec.run_options import QUALIFY_GROUPS
from millpond_platform.spec.schedule import Schedule
from millpond_platform.spec.settings import settings_in
from millpond_platform.wire.native import Quote
from millpond_platform.wire.openpond.catalog import Catalog
from millpond_platform.wire.openpond.estimate import Estimate
from millpond_platform.wire.openpond.job import Job
from millpond_platform.wire.sweeps import SweepDetail, SweepQuote

__all__ = ["Client", "Job"]


class Client(EvaluationClient, StorageClient):
    """A client of the service. Its defaults are MILLPOND_URL, MILLPOND_API_KEY and MILLPOND_TEAM.

    `on_note` gets each note on the data, such as an ignored column, before a job is queued. By
    default a note is a warning of the logger `millpond`, which Python prints.
    """

    def gpus(self) -> Catalog:
        return self._connection.get(Catalog, "/v1/training/gpu-catalog")

    def check(self, data: Data, *, show: int = 0, **options: Unpack[Options]) -> DataCheck:
        """Tokenizes the data on the service, and returns the report, with `show` rows decoded."""
        draft, query = self._draft(data, 0, options), {"show": show}
        checked = self._connection.post(DataCheck, "/v1/millpond/checks", json=draft, params=query)
        for note in checked.notes:
            self._on_note(note)
        return checked

    def estimate(self, data: Data, *, max_usd: float = 0, **options: Unpack[Options]) -> Estimate:
        """Returns what `submit` would cost with the same arguments, and spends nothing."""
        return self.quote(data, max_usd=max_usd, **options).estimate

    def quote(self, data: Data, *, max_usd: float = 0, **options: Unpack[Options]) -> Quote:
        """Returns the estimate, with token counts and every offering's time and cost."""
        return self._quote(self._draft(data, max_usd, options), None)

    def usage(self, since: Moment = None, until: Moment = None) -> Usage:
        """Returns the spend from `since` to just before `until`, in UTC unless they have a zone."""
        period = Period.of(since, until).bounds()
        return self._connection.get(Usage, "/v1/millpond/usage", **period)

    def submit(
        self,
        data: Data,
        *,
        max_usd: float,
        on_estimate: Callable[[Estimate], None] | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Uploads the data and queues a job. `on_estimate` gets the estimate before that."""
        draft = self._draft(data, max_usd, options)
        self._quote(draft, on_estimate)
        return self._queue(draft)

    def qualify(
        self,
        data: Data,
        *,
        max_usd: float,
        groups: int = QUALIFY_GROUPS,
        on_estimate: Callable[[Estimate], None] | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Queues a job that samples and grades a few groups, and trains nothing.

        The method is GRPO by default. Once the job has ended, `result` has its `qualification`.
        """
        draft = self._draft(data, max_usd, options)
        draft["recipe"] = as_qualification(draft["recipe"], groups)
        self._quote(draft, on_estimate)
        return self._queue(draft)

    def quote_sweep(
        self,
        data: Data,
        grid: Mapping[str, Values],
        *,
        max_usd: float = 0,
        **options: Unpack[Options],
    ) -> SweepQuote:
        """Returns each job's quote and the totals, and spends nothing."""
        with reworded(self._reword):
            values = grid_of(grid, None)
        return self._quote_sweep(self._draft(data, max_usd, options) | {"grid": values})

    def sweep(
        self,
        data: Data,
        rates: Values | Mapping[str, Values] = (),
        *,
        grid: Mapping[str, Values] | None = None,
        max_usd: float,
        on_estimate: Callable[[Estimate], None] | None = None,
        on_quote: Callable[[SweepQuote], None] | None = None,
        **options: Unpack[Options],
    ) -> Sweep:
        """Queues a job for each combination in the grid, all under `max_usd`, or queues none.

        `grid` maps numeric settings to their values, and `rates` are the values of `lr`. First
        `on_estimate` gets each job's estimate, and `on_quote` gets them all with their totals.
        """
        with reworded(self._reword):
            values = grid_of(rates, grid)
        draft = self._draft(data, max_usd, options) | {"grid": values}
        quote = self._quote_sweep(draft)
        if on_estimate:
            for one in quote.jobs:
                on_estimate(one.quote.estimate)
        if on_quote:
            on_quote(quote)
        return Sweep(self._connection.post_idempotent(SweepDetail, SWEEPS, json=draft))

    def compare(self, job_ids: Sequence[JobRef] | str, by: RankedBy | None = None) -> Comparison:
        """Ranks jobs that were scored on the same held-out rows. A sweep's id stands for its jobs.

        By default those of GRPO, PPO and SDPO are ranked by reward, and the others by loss, or by
        a score if their losses cannot be compared.
        """
        if isinstance(job_ids, JobRef):
            if not (sweep := sweep_named(self, job_ids)):
                raise TypeError("`compare` takes a list of jobs, as in compare([first, second]).")
            job_ids = sweep
        jobs = (job for one in job_ids for job in sweep_named(self, one) or [one])
        unique = dict.fromkeys(map(self.resolve, jobs))
        with reworded(self._reword):
            return compare([compared_job(self, one) for one in unique], by)

    def track(
        self, *job_ids: JobRef | Sweep, mlflow: bool = False, wandb: bool = False
    ) -> dict[str, dict[str, str]]:
        """Sends jobs' or sweeps' metrics from this machine to MLflow or W&B, until they end.

        Returns where each tracker has each run. If one is still behind at the end, it raises a
        ServiceError, and another call sends only the rest.
        """
        if not (mlflow or wandb):
            raise InputError("No tracker was named. Give mlflow=True, wandb=True or both.")
        sweeps = (
            one if isinstance(one, Sweep) else sweep_named(self, one) or [one] for one in job_ids
        )
        ids = list(dict.fromkeys(self.job(one).id for jobs in sweeps for one in jobs))
        trackers = Trackers(self._on_note, mlflow=mlflow, wandb=wandb)
        return trackers.send_all(
            [JobFeed(self, one) for one in ids], lambda: [*map(self.wait, ids)]
        )


def compared_job(client: Client, job_id: str) -> ComparedRun:
    """Fetches what a comparison needs of a job."""
    detail, result = client.describe(job_id), None
    with suppress(NotFoundError):  # it has not ended, never ran, or has been deleted
        result = client.result(job_id)
    job, recipe = detail.job, detail.recipe
    schedule = Schedule(detail.training_rows, Optimizer.model_validate(recipe["optimizer"]))
    epochs = epochs_trained(schedule, result, job.rollout_progress.groups_completed)
    return ComparedRun(
        job.id, job.state, result, settings_in(recipe), job.accrued_spend_usd, epochs, detail.name
    )
