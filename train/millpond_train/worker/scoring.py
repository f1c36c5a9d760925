"""Does an evaluation's work: it scores the rows in groups, and records each group as it ends."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from millpond_platform.data.tokens import Tokens
from millpond_platform.methods.scoring import score_rows
from millpond_platform.results.events import Scored
from millpond_platform.results.scoring import ScoredRow
from millpond_platform.runs.evaluation import row_groups
from millpond_platform.spec.plan import Plan
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.grading import Check
from millpond_train.worker.recorder import Recorder, require_finite
from millpond_train.worker.replies import HeldOutReplies


class RowScorer:
    """Every method is a collective, as `check` is, which may raise."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        plan: Plan,
        tokenizer: Any,
        replies: HeldOutReplies,
        recorder: Recorder,
    ) -> None:
        self._engine, self._plan, self._tokenizer = engine, plan, tokenizer
        self._replies, self._recorder = replies, recorder

    def score(self, tokens: Tokens, guard: Callable[[], Check]) -> None:
        """Scores the groups that no earlier attempt has. The last event says that all are done."""
        done, total = len(self._recorder.history.scored_rows), tokens.rows
        if done == total:
            self._recorder.emit(Scored(done=done, total=total, seconds=0, rows=()))
        for numbers in (one for one in row_groups(tokens) if one.start >= done):
            began = time.perf_counter()
            rows = self._group(tokens, numbers, guard)
            seconds = time.perf_counter() - began
            self._recorder.emit(Scored(done=numbers.stop, total=total, seconds=seconds, rows=rows))

    def _group(self, tokens: Tokens, numbers: range, guard: Callable[[], Check]) -> list[ScoredRow]:
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        with self._engine.checking(guard()):
            rows = score_rows(
                self._engine, self._plan, tokens.where(tokens.marked(numbers)), decode
            )
        given = (one.score or one.log_probability for row in rows for one in row.replies)
        require_finite(0, "score", sum(filter(None, [*given, *(row.loss for row in rows)])))
        if asked := [row for row in numbers if row in self._replies.questions]:
            replies = self._replies.generate(guard(), self._recorder.note, 0, asked)
            for row, reply in zip(asked, replies, strict=True):
                place = row - numbers.start
                rows[place] = ScoredRow(**dict(rows[place]) | dict(reply))
        return rows
