"""Does an evaluation's work: it scores the rows in groups, and records each group as it ends."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from millpond_platform.data.tokens import Tokens
from millpond_platform.methods.scoring import score_rows
from millpond_platform.results.events import Scored
from millpond_platform.results.scoring import ScoredRow
from millpond_platform.runs.evaluation import questions_by_row, row_groups
from millpond_platform.runs.folder import Run
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.worker.grading import Check, Grading
from millpond_train.worker.recorder import Recorder, require_finite
from millpond_train.worker.replies import HeldOutReplies


class RowScorer:
    """Every method is a collective, as `check` is, which may raise."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        run: Run,
        tokenizer: Any,
        grading: Grading,
        recorder: Recorder,
    ) -> None:
        self._engine, self._run, self._tokenizer = engine, run, tokenizer
        self._grading, self._recorder = grading, recorder

    def score(self, tokens: Tokens, guard: Callable[[], Check]) -> None:
        """Scores the groups that no earlier attempt has. The last event says that all are done."""
        done, total = len(self._recorder.history.scored_rows), tokens.rows
        if done == total:
            self._recorder.emit(Scored(done=done, total=total, seconds=0, rows=()))
        for numbers in (one for one in row_groups(tokens) if one.start >= done):
            began = time.perf_counter()
            rows = self._group(tokens.where(tokens.marked(numbers)), numbers.start, guard)
            seconds = time.perf_counter() - began
            self._recorder.emit(Scored(done=numbers.stop, total=total, seconds=seconds, rows=rows))

    def _group(self, tokens: Tokens, first: int, guard: Callable[[], Check]) -> list[ScoredRow]:
        run, engine = self._run, self._engine
        assert run.settings.evaluate
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        with engine.checking(guard()):
            rows = score_rows(engine, run.plan, tokens, decode)
        given = (one.score or one.log_probability for row in rows for one in row.replies)
        require_finite(0, "score", sum(filter(None, [*given, *(row.loss for row in rows)])))
        wanted = (run.settings.evaluate.samples or 0) - first
        asked = tokens.where(tokens.marked(range(min(wanted, tokens.rows))))
        if numbers := questions_by_row(asked, asked.rows):
            writer = HeldOutReplies(engine, run, asked, self._tokenizer, self._grading)
            replies = writer.generate(guard(), self._recorder.note, 0)
            for number, reply in zip(numbers, replies, strict=True):
                rows[number] = ScoredRow(**dict(rows[number]) | dict(reply))
        return rows
