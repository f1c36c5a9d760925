"""Gives a method its rows, and scores them once with the reference for a method that has one."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from millpond_platform.common.text import counted
from millpond_platform.data.tokens import Tokens
from millpond_platform.methods.engine import HasReference, Row
from millpond_platform.packing.forest import Floats
from millpond_platform.planning.order import new_rows_of, steps_with_new_rows
from millpond_platform.runs.evaluation import row_groups
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.plan import Plan
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.recorder import Recorder, require_finite
from millpond_train.worker.stopping import Agreement, NoTimeError, StopPolicy, StopReason

_SECONDS_BETWEEN_PARTS = 30


class _Group(NamedTuple):
    """Rows that are packed together."""

    tokens: Tokens
    rows: Sequence[int]
    offset: int  # of these tokens' examples, among the reference's values

    def places(self, rows: Sequence[int]) -> list[int]:
        return [self.offset + number for number in self.tokens.numbers_of(rows)]


class Rows:
    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self.held_out, self.train = folder.held_out_tokens(plan), folder.train_tokens(plan)
        self.files, self._plan = folder.reference(plan), plan
        self.reference: Floats | None = None
        self.noun = METHODS[plan.method].row

    def training(self, rows: Sequence[int]) -> list[Row]:
        return self.of(_Group(self.train, rows, 0))

    def validation(self, rows: Sequence[int]) -> list[Row]:
        return self.of(_Group(self.held_out, rows, self._plan.train.examples))

    def of(self, group: _Group) -> list[Row]:
        rows = [Row.of(self._plan, group.tokens, row) for row in group.rows]
        if (values := self.reference) is None:
            return rows
        found = (values[group.places([row])] for row in group.rows)
        return [row._replace(reference=own) for row, own in zip(rows, found, strict=True)]

    def first_uses(self, *, is_training: bool) -> Iterator[_Group]:
        """Yields each row that the run uses, among the rows that it is first packed with.

        Rounding depends on the packing, so only these give the first step a margin of exactly 0.
        """
        for rows in row_groups(self.held_out):
            yield _Group(self.held_out, rows, self._plan.train.examples)
        schedule = self._plan.schedule
        for step in range(1, steps_with_new_rows(schedule) * is_training + 1):
            yield _Group(self.train, new_rows_of(schedule, step), 0)


class ReferenceScorer:
    """Scores rows with the model before it is trained, so that no second model is needed later."""

    def __init__(
        self, rows: Rows, engine: DeepSpeedEngine, stop_policy: StopPolicy, recorder: Recorder
    ) -> None:
        self._rows, self._engine = rows, engine
        self._stop_policy, self._recorder = stop_policy, recorder
        stored = [rows.files.read() if engine.rank == 0 else np.zeros(0)]
        dist.broadcast_object_list(stored)  # all must agree on what is left to do
        self._values = rows.reference = stored[0]
        self._unsaved: list[int] = []
        self._saved_at = time.monotonic()

    def complete(self, method: HasReference, step: int, *, is_training: bool) -> Agreement | None:
        """Scores the rows that have no values yet. If the workers agree to stop, it says why."""
        groups = [*self._rows.first_uses(is_training=is_training)]
        left = [one for one in groups if np.isnan(self._values[one.places(one.rows)]).any()]
        if not left:
            return None
        rows = sum(len(group.rows) for group in left)
        self._recorder.note(
            f"Scoring {counted(rows, self._rows.noun)} once, for the reference.",
            "scoring_reference",
        )
        share = _tokens_in(left) / _tokens_in(groups)
        try:
            with self._recorder.timing("reference", share):
                stopped = self._score(method, left, step)
        except NoTimeError:
            stopped = self._stop_policy.agree(step)._replace(stop_reason=StopReason.OUT_OF_TIME)
        self._save()
        return stopped

    def _score(self, method: HasReference, groups: list[_Group], step: int) -> Agreement | None:
        with self._engine.checking(self._stop_policy.guard_of_reference()):
            for group in groups:
                if (agreed := self._stop_policy.agree(step)).stop_reason:
                    return agreed
                values = np.concatenate(method.log_probs(self._engine, self._rows.of(group)))
                require_finite(0, "reference's log-probability", values.sum())
                self._values[places := group.places(group.rows)] = values
                self._unsaved += places
                if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_PARTS:
                    self._save()
        return None

    def _save(self) -> None:
        if self._unsaved and self._engine.rank == 0:
            self._rows.files.add(np.array(self._unsaved), self._values[self._unsaved])
        self._unsaved, self._saved_at = [], time.monotonic()


def _tokens_in(groups: list[_Group]) -> int:
    return sum(group.tokens.count_in(group.rows) for group in groups)
