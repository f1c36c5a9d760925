"""A reward model with the Bradley-Terry loss (arXiv 2203.02155), on rows of ranked replies.

Each reply is scored once. The loss is averaged over a row's pairs, and then over the step's rows.
"""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np

from millpond_platform.methods.engine import Engine, Metrics, Row, RowScore, StepContext
from millpond_platform.methods.preferences import credit, logistic_loss, reward_metrics
from millpond_platform.packing.forest import CHOSEN, REJECTED, Floats
from millpond_platform.spec.methods import MethodOptions

_BUCKETS = {REJECTED: 0, CHOSEN: 2}  # reject and love. Any other label is like
_LIKE = 1


class _Group(NamedTuple):
    loss: float
    slopes: Floats  # of the loss, by each reply's outputs
    scores: Floats
    ordered: list[tuple[float, float]]  # for each pair that is no tie, the better reply's first

    @property
    def credit(self) -> float | None:
        return fmean(credit(high - low) for high, low in self.ordered) if self.ordered else None


class RewardModel:
    def __init__(self, options: MethodOptions) -> None:
        self._options = options

    def step(self, engine: Engine, rows: Sequence[Row], context: StepContext) -> Metrics:
        def weigh(index: int, outputs: list[Floats]) -> list[Floats]:
            return [*self._scored(rows[index], outputs).slopes[:, None] / -len(rows)]

        outputs = engine.forward_backward_rows([row.examples for row in rows], weigh)
        groups = [*map(self._scored, rows, outputs)]
        credits = [group.credit for group in groups if group.credit is not None]
        means = [np.mean(group.ordered, 0).tolist() for group in groups if group.ordered]
        own = reward_metrics(credits, [high for high, _ in means], [low for _, low in means])
        return Metrics(fmean(group.loss for group in groups), engine.optim_step(context.adam), own)

    def evaluate(self, engine: Engine, rows: Sequence[Row]) -> list[RowScore]:
        groups = map(self._scored, rows, engine.forward_rows([row.examples for row in rows]))
        return [RowScore(one.loss, 1, one.credit, tuple(one.scores.tolist())) for one in groups]

    def _scored(self, row: Row, of_examples: list[Floats]) -> _Group:
        options, outputs = self._options, np.concatenate(of_examples)
        labels = [example.label or REJECTED for example in row.examples]
        scores, slopes = outputs[:, 0], np.zeros_like(outputs)
        best_first = sorted(range(len(labels)), key=labels.__getitem__, reverse=True)
        pairs, total, ordered = [*combinations(best_first, 2)], 0.0, []
        for high, low in pairs:
            is_tie = labels[high] == labels[low]
            weight = options.tie_weight if is_tie else options.ranking_weight
            loss, slope = logistic_loss(scores[high] - scores[low], 0.5 if is_tie else 1)
            offset = scores[high] + scores[low]
            total += weight * loss + options.center_rewards * offset * offset
            slopes[[high, low], 0] += np.array([1, -1]) * weight * slope
            slopes[[high, low], 0] += 2 * options.center_rewards * offset
            if not is_tie:
                ordered.append((scores[high], scores[low]))
        count = len(pairs) or 1  # an evaluation also scores lone replies
        total, slopes = total / count, slopes / count
        if weight := options.bucket_weight:
            loss, of_buckets = _cross_entropy(outputs[:, 1:], labels)
            total, slopes[:, 1:] = total + weight * loss, weight * of_buckets
        return _Group(float(total), slopes, scores, ordered)


def _cross_entropy(logits: Floats, labels: list[int]) -> tuple[float, Floats]:
    """Returns the mean loss of the replies' buckets, and its slopes by their logits."""
    wanted = np.eye(logits.shape[1])[[_BUCKETS.get(label, _LIKE) for label in labels]]
    log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    return -(wanted * log_probs).sum() / len(labels), (np.exp(log_probs) - wanted) / len(labels)
