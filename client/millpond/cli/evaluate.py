"""`millpond eval`, which scores adapters and models on any data, here or on the service."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from millpond.cli import cost_view, job_view, scoreboard_view
from millpond.cli.flags import (
    DataFlags,
    Gpu,
    Handler,
    HourlyUsd,
    MaxSeconds,
    option,
    refuse_any,
    require_amount,
    switch,
    with_data_flags,
)
from millpond.cli.help import COSTS, DATA, HEADINGS
from millpond.cli.remote import Objective, connect
from millpond.cli.terminal import FAILED, INTERRUPTED, Terminal
from millpond.client import Client
from millpond.installation import require_whole_product
from millpond.job_names import job_or_location
from millpond.sources.arguments import Source
from millpond.sources.locate import Sides, locate
from millpond.subjects import subjects_of, take_request
from millpond.sweeps import Sweep
from millpond_platform.common.data_parts import as_scored
from millpond_platform.common.errors import InputError, RunInterruptedError
from millpond_platform.common.units import price, usd
from millpond_platform.results.scoreboard import Scoreboard, scoreboard
from millpond_platform.spec.evaluation_request import MAX_SCORED_ROWS
from millpond_platform.wire.sweeps import SweepQuote

_SCORING = HEADINGS["evaluation"]
_FLAGS_OF_TRAIN = {
    *("prompt_column", "completion_column", "encoding", "skip_bad_rows", "max_length"),
    *("max_examples", "chat_template", "template_kwargs", "workers", "precision", "quantize"),
    *("answer_regex", "reward", "grader", "reward_model"),
}
_Names = Annotated[
    list[str],
    typer.Argument(
        metavar="JOB_OR_DIR_OR_MODEL... DATA",
        help="Jobs, folders of runs, adapters or models, or base models' names. The last word is "
        "the data: a file, a folder, hf://datasets/ORG/NAME, s3:// or gs://.",
    ),
]


def _with_flags_of_train(command: Handler) -> Handler:
    """Gives the command those of `train`'s flags that bear on scoring, and splits off its data."""
    own = signature(command).parameters
    read_flags: Any = with_data_flags()(lambda flags: flags)
    borrowed = signature(read_flags).parameters

    @functools.wraps(command)
    def wrapper(*, names: list[str], **arguments: Any) -> int | None:
        *subjects, data = names
        if not subjects:
            raise InputError("Name what to score, and then the data: millpond eval RUN DATA.")
        kept = {name: arguments.pop(name) for name in own.keys() & arguments.keys()}
        flags = read_flags(**dict.fromkeys(borrowed) | arguments | {"data": [data]})
        return command(flags=flags, names=subjects, **kept)

    parameters = [
        *(one.replace(kind=Parameter.KEYWORD_ONLY) for one in own.values() if one.name != "flags"),
        *(one for one in borrowed.values() if one.name in _FLAGS_OF_TRAIN),
    ]
    wrapper.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper


@_with_flags_of_train
def evaluate(
    terminal: Terminal,
    flags: DataFlags,
    names: _Names,
    out: Annotated[
        Path | None, option("DIR", "A new folder in which to keep each row's scores and replies.")
    ] = None,
    submit: Annotated[
        bool, switch("--submit", "Run on the service, under --max-usd, and wait for the scores.")
    ] = False,
    model: Annotated[
        str | None,
        option("NAME", "The adapters' base model. [default: what each names]", under=DATA),
    ] = None,
    method: Annotated[
        Literal["sft", "dpo", "kto", "grpo"] | None,
        option(
            "sft|dpo|kto|grpo",
            "Read the data as this method would. [default: by its first rows]",
            under=DATA,
        ),
    ] = None,
    samples: Annotated[
        int | None,
        option(
            "N",
            "Generate replies to only the first N rows. [default: all, but none for plain text or "
            "preferences without a grader]",
            under=_SCORING,
            min=0,
            max=MAX_SCORED_ROWS,
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        option(
            "N",
            "The most tokens in a reply. [default: 1024 or twice the expected reply, and 512 for "
            "prompts alone]",
            under=_SCORING,
            min=1,
            max=32_768,
        ),
    ] = None,
    gpu: Gpu = None,
    objective: Objective = None,
    max_usd: Annotated[
        float | None, option("USD", "The most that all the subjects may cost.", under=COSTS, min=0)
    ] = None,
    max_seconds: MaxSeconds = None,
    hourly_usd: HourlyUsd = None,
) -> int:
    """Score adapters and models on any data, and compare each with the first.

    It scores every row, with the built-in metrics and any graders, and gives each difference with
    a paired 95% interval. A reward model scores the data's own replies.
    """
    require_amount("--max-usd", max_usd)
    if not submit:
        refuse_any("evaluation", "Add --submit, or leave it out.", objective=objective)
        require_whole_product("`millpond eval` on this machine", "Or add --submit.")
    else:
        refuse_any("evaluation", "Leave out either it or --submit.", hourly_usd=hourly_usd)
        if max_usd is None:
            raise InputError("--submit makes jobs, which need a spending cap. Give --max-usd.")
    # The flags are checked once, as if for prompts, which need no column of replies.
    shared = replace(flags, settings=flags.settings | {"model": "any", "method": "grpo"})
    recipe = replace(shared, is_check=True).recipe(terminal).model_dump(mode="json")
    recipe["method"] = "sft"
    asked: dict[str, Any] = {"method": method, "samples": samples, "max_new_tokens": max_new_tokens}
    if out:
        scoreboard_view.make_room(out := out.expanduser())
    if submit:
        asked |= {"gpu": gpu, "objective": objective, "max_seconds": max_seconds, "model": model}
        asked |= {"recipe": recipe, "max_usd": max_usd}
        board = _on_the_service(terminal, names, flags.sources.train, asked)
    else:
        located = [(name, job_or_location(name)) for name in names]
        subjects = subjects_of(located, model, _recipe_of_job)

        from millpond.cli.local.evaluate import LocalEvaluation

        data = as_scored(locate(Sides((), flags.sources.train), terminal, terminal), terminal.note)
        here = LocalEvaluation(terminal, gpu, max_usd, max_seconds, hourly_usd)
        board = scoreboard(here.score(subjects, data, recipe, take_request(asked), out))
    return _finish(terminal, board, out)


def _recipe_of_job(job_id: str) -> dict[str, Any]:
    with Client() as client:
        return client.describe(job_id).recipe


def _on_the_service(
    terminal: Terminal, names: list[str], data: Sequence[Source], asked: dict[str, Any]
) -> Scoreboard:
    client = connect(terminal)

    def show_quote(quote: SweepQuote) -> None:
        for name, one in zip(names, quote.jobs, strict=True):
            terminal.note(f"{name}: {cost_view.summary(one.quote.estimate)}")
        if len(names) > 1 and quote.expected_usd is not None:
            total = price(quote.expected_usd)
            terminal.note(f"That is {total} in all, under a cap of {usd(asked['max_usd'])}.")

    def follow(queued: Sweep) -> None:
        terminal.note(f"Submitted. To see the scores again: millpond compare {queued.id}")
        try:
            for name, job in zip(names, queued, strict=True):
                terminal.note(f"\n{name}: {job.id}")
                job_view.follow(terminal, client, job.id)
        except KeyboardInterrupt:
            terminal.note(f"`millpond cancel {queued.id}` ends the whole evaluation.")
            raise

    terminal.status("Uploading and checking the data")
    return client.evaluate(names, data, on_quote=show_quote, on_queued=follow, **asked)


def _finish(terminal: Terminal, board: Scoreboard, out: Path | None) -> int:
    try:
        saved = out and scoreboard_view.save(board, out)
    finally:  # the scores are paid for, so they are shown even if they cannot be saved
        scoreboard_view.show_scoreboard(terminal, board)
    if saved:
        terminal.note(f"Each row's scores and replies are in {saved}.")
    codes = {one.error.code for one in board.subjects if one.error}
    return INTERRUPTED if RunInterruptedError.code in codes else FAILED if codes else 0
