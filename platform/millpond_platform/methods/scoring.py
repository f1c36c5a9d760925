"""Scores the replies that an evaluation's data holds, by their likelihood or by a reward model."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal

from millpond_platform.data.scored_rows import PlacedTask
from millpond_platform.data.tokens import Tokens
from millpond_platform.methods.engine import Engine, Row
from millpond_platform.methods.preferences import credit
from millpond_platform.methods.reward_model import RewardModel
from millpond_platform.packing.forest import CHOSEN, MISMATCHED, REJECTED, Example, Floats
from millpond_platform.results.scoring import GivenReply, ScoredRow
from millpond_platform.spec.plan import Plan

Decode = Callable[[list[int]], str]  # without special tokens, which differ between templates
_Fields = dict[str, Any]

_LABELS: dict[int | None, Literal["chosen", "rejected", "mismatched"]] = {
    CHOSEN: "chosen",
    REJECTED: "rejected",
    MISMATCHED: "mismatched",
}


def score_rows(engine: Engine, plan: Plan, tokens: Tokens, decode: Decode) -> list[ScoredRow]:
    """Returns each row with what a forward pass says of it. Prompts alone need no pass."""
    tasks = [*map(PlacedTask.model_validate_json, tokens.tasks)]
    rows = [tokens.examples_of([row]) for row in range(tokens.rows)]
    found: list[_Fields] = [{} for _ in rows]
    if plan.heads:
        scores = RewardModel(plan.method_options).evaluate(engine, [Row(row) for row in rows])
        found = [
            {"accuracy": one.credit, "replies": _rewarded(row, one.rewards, task, decode)}
            for row, one, task in zip(rows, scores, tasks, strict=True)
        ]
    elif not plan.samples:
        outputs = iter(engine.forward([example for row in rows for example in row]))
        found = [_likelihoods(row, [*islice(outputs, len(row))], decode) for row in rows]
    return [
        ScoredRow(
            **task.model_dump(include={"file", "line", "sha256"}),
            prompt=decode(row[0].tokens[: task.prompt_tokens].tolist()) or None,
            **own,
        )
        for task, row, own in zip(tasks, rows, found, strict=True)
    ]


def _rewarded(
    row: Sequence[Example], scores: Sequence[float], task: PlacedTask, decode: Decode
) -> list[GivenReply]:
    return [
        GivenReply(
            text=decode(one.tokens[task.prompt_tokens : -1].tolist()),
            label=_LABELS.get(one.label),
            score=score,
        )
        for one, score in zip(row, scores, strict=True)
    ]


def _likelihoods(row: Sequence[Example], outputs: Sequence[Floats], decode: Decode) -> _Fields:
    def side(label: int | None) -> GivenReply:
        own = [
            (one, values) for one, values in zip(row, outputs, strict=True) if one.label == label
        ]
        return GivenReply(
            text="".join(decode(one.tokens[one.trained].tolist()) for one, _ in own),
            label=_LABELS.get(label),
            log_probability=float(sum(values.sum() for _, values in own)),
            tokens=sum(len(values) for _, values in own),
        )

    def per_token(reply: GivenReply) -> float:
        return (reply.log_probability or 0) / (reply.tokens or 1)

    sides = {label: side(label) for label in dict.fromkeys(one.label for one in row)}
    fields: _Fields = {} if None in sides else {"replies": [*sides.values()]}
    if good := sides.get(None) or sides.get(CHOSEN):
        size = len(good.text.encode())
        fields |= {"loss": -(good.log_probability or 0), "tokens": good.tokens, "text_bytes": size}
        if bad := sides.get(REJECTED):  # a sum would mostly tell which reply is the shorter
            fields["accuracy"] = credit(per_token(good) - per_token(bad))
    return fields
