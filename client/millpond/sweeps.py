"""The part of `Client` that reads and controls sweeps, and what builds a sweep's request."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from pydantic.alias_generators import to_camel

from millpond.job_client import JobClient, JobRef
from millpond_platform.common.errors import InputError, NotFoundError
from millpond_platform.spec.sweep import SWEEP_ID_START, Grid, points_of
from millpond_platform.wire.openpond.job import Job
from millpond_platform.wire.sweeps import SweepDetail

SWEEPS = "/v1/millpond/sweeps"
Values = Iterable[float]


class Sweep(list[Job]):
    """A sweep's jobs, in the order of its grid. `detail` has each one's settings and cap."""

    def __init__(self, detail: SweepDetail) -> None:
        super().__init__(one.job for one in detail.jobs)
        self.id, self.detail = detail.id, detail

    def __repr__(self) -> str:
        return repr(self.detail)

    def _repr_html_(self) -> str:
        return self.detail._repr_html_()


class SweepClient(JobClient):
    """Reads and controls sweeps. Each method takes a `Sweep`, its id, or the start of its id."""

    def describe_sweep(self, sweep: Sweep | str) -> Sweep:
        """Returns the sweep as it is now."""
        return Sweep(self._connection.get(SweepDetail, _route(sweep)))

    def cancel_sweep(self, sweep: Sweep | str) -> Sweep:
        return Sweep(self._connection.post_idempotent(SweepDetail, f"{_route(sweep)}/cancel"))

    def stop_sweep(self, sweep: Sweep | str) -> Sweep:
        """Ends each running job after its current step, and cancels those that have not started."""
        return Sweep(self._connection.post_idempotent(SweepDetail, f"{_route(sweep)}/stop"))


def sweep_named(client: SweepClient, name: JobRef) -> Sweep | None:
    """Returns the sweep, or None if `name` is no sweep's. A job's name may look like a short id."""
    if not (isinstance(name, str) and SWEEP_ID_START.fullmatch(name.strip())):
        return None
    if re.fullmatch("sweep-.{16}", name.strip()):
        return client.describe_sweep(name)
    with suppress(NotFoundError):
        return client.describe_sweep(name)
    return None


def grid_of(rates: Values | Mapping[str, Values], grid: Mapping[str, Values] | None) -> Grid:
    """Returns the grid as the request has it, and refuses a bad one before anything is uploaded."""
    first = rates if isinstance(rates, Mapping) else {"lr": rates}
    given = {key: _listed(values) for key, values in first.items()}
    given = {} if given == {"lr": []} and grid else given
    if twice := given.keys() & (grid or {}).keys():
        raise InputError(f"{min(twice)} is swept twice. Give its values once, in grid.")
    given |= {key: _listed(values) for key, values in (grid or {}).items()}
    points_of(named := {to_camel(str(key)): values for key, values in given.items()})
    return named


def _listed(values: Any) -> list[Any]:
    """Lists the values, with numpy's numbers as Python's."""
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [_plain(value) for value in ([values] if is_one else values)]


def _plain(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _route(sweep: Sweep | str) -> str:
    name = sweep.id if isinstance(sweep, Sweep) else sweep.strip()
    if not SWEEP_ID_START.fullmatch(name):
        raise NotFoundError.of("sweep", name)
    return f"{SWEEPS}/{name}"
