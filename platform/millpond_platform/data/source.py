"""Reads the data files, as the rows to train on and the rows to hold out."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from millpond_platform.common.data_files import (
    Columns,
    DataPaths,
    check_reading,
    is_named_as_held_out,
)
from millpond_platform.common.data_parts import Part, find_parts
from millpond_platform.common.errors import BadRowError, DataError, blaming
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted, listed
from millpond_platform.data.preferences.reader import LeftOut, PreferenceReader
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.data.readers.files import ReadOptions, holds_more_than, read_file
from millpond_platform.data.readings import parsed_rows, readings_of
from millpond_platform.data.selection import Ranking
from millpond_platform.data.source_rows import Reader, Source, each_of, group_of
from millpond_platform.spec.recipe import MAX_EXAMPLES, Recipe

_ENOUGH_TO_REFUSE = 1_000  # rows, if none has a shape that the method reads


def grades_held_out_rows(recipe: Recipe) -> bool:
    """Says whether graders score the held-out replies of a method that does not need them."""
    return bool(recipe.graders) and recipe.method in ("sft", "dpo", "kto")


def read_options(recipe: Recipe, data: DataPaths, max_bytes: int) -> ReadOptions:
    asked, own = recipe.dataset, recipe.millpond
    columns = Columns(own.prompt_column, own.completion_column, recipe.method)
    check_reading(columns, own.encoding)
    return ReadOptions(
        columns,
        own.encoding,
        max_bytes,
        asked.completion_only,
        data.names,
        data.unit,
        own.skip_bad_rows,
        keeps_columns=grades_held_out_rows(recipe),
        is_scored=bool(own.evaluate),
    )


def open_sources(
    recipe: Recipe, data: DataPaths, max_bytes: int, observer: Observer, stack: ExitStack
) -> list[Source]:
    """Opens the training rows, without any that is held out, and then the held-out rows, if any."""
    asked, options = recipe.dataset, read_options(recipe, data, max_bytes)
    parts = find_parts(data, observer.note)
    trained = _files_of(parts.train)
    named = [file for file in trained if is_named_as_held_out(file) and file in data.train]
    if named and len(named) < len(trained) and not options.is_scored:
        note = "{file} is trained on, as it was named. To hold it out, use {--eval}."
        observer.note(say(note, file=options.name(named[0])))
    opened = partial(
        open_source,
        options=options,
        seed=asked.selection_seed,
        observer=observer,
        dataset_hash=data.dataset_hash,
    )
    held_out = []
    if parts.held_out:
        with blaming("data.heldOut", DataError):
            held_out = [stack.enter_context(opened(parts.held_out, split=asked.validation_split))]
    with blaming("data.keptOut", DataError):
        unscored = set(_groups_in(parts.kept_out, options, observer))
    train = opened(
        parts.train,
        split=asked.validation_split if options.is_scored else asked.train_split,
        most=asked.max_examples if asked.max_examples < MAX_EXAMPLES else None,
        held_out=unscored | {row.group for source in held_out for row in source.rows},
    )
    return [stack.enter_context(train), *held_out]


@contextmanager
def open_source(
    parts: Sequence[Part],
    options: ReadOptions,
    *,
    seed: int,
    split: str,
    observer: Observer,
    most: int | None = None,
    held_out: Collection[bytes] = (),
    dataset_hash: str | None = None,
) -> Iterator[Source]:
    """Reads the sources, and keeps up to `most` rows whose groups are not in `held_out`."""
    for_training = split == "train"
    readings = readings_of(parts, options, for_training=for_training)
    room = MAX_EXAMPLES  # for the rows that nothing limits
    unlimited = [part for part, own, _ in readings if own is options and not part.source.rows]
    if not most and holds_more_than(room, _files_of(unlimited), options):
        raise _too_many_rows(for_training=for_training)
    with tempfile.TemporaryFile() as spool:
        source = Source(spool, options, held_out)
        for part, own, reader in readings:
            source.start_part(part.source, reader)
            is_unlimited = not (most or part.source.rows)
            for file in part.files:
                source.start_file(file)
                for row in read_file(file, own, observer, observer.note):
                    if (room := room - is_unlimited) < 0:
                        raise _too_many_rows(for_training=for_training)
                    source.add(row)
                    if source.rows_read == _ENOUGH_TO_REFUSE and not options.skips_bad_rows:
                        source.refuse_if_unusable()
        source.refuse_if_unusable()
        side = "training" if for_training else "scored" if options.is_scored else "held-out"
        _note_columns(source.readers, side, options.columns.method, observer)
        among = source.within_limits(seed, split)
        if not most and len(among) > MAX_EXAMPLES and any(part.source.rows for part in parts):
            raise _too_many_rows(for_training=for_training)
        ranking = Ranking(dataset_hash or source.content_hash, seed, split)
        source.choose(among, most or MAX_EXAMPLES, ranking, observer)
        yield source


def _files_of(parts: Sequence[Part]) -> list[Path]:
    return [file for part in parts for file in part.files]


def _note_columns(readers: Sequence[Reader], side: str, method: str, observer: Observer) -> None:
    ignored = dict.fromkeys(name for reader in readers for name in reader.ignored)
    if ignored and method in ("opd", "opsd", "sdft"):  # which may have no graders
        observer.note(
            f"Neither the student nor its teacher will see {counted(len(ignored), 'column')} of "
            f"the {side} data: {listed(ignored)}."
        )
    elif ignored and isinstance(readers[0], PromptReader):
        observer.note(
            f"Only the graders will see {counted(len(ignored), 'column')} of the {side} data: "
            f"{listed(ignored)}."
        )
    elif ignored:
        observer.note(
            f"Ignoring {counted(len(ignored), 'column')} of the {side} data, which the model "
            f"will not see: {listed(ignored)}."
        )
    for column, rows in sum((reader.empty_prompts for reader in readers), Counter[str]()).items():
        observer.note(
            f"{listed([column])} is empty in {counted(rows, 'row')} of the {side} data, so the "
            "prompt there has only the other columns."
        )
    if longer := sum(one.longer_chats for one in readers if isinstance(one, PromptReader)):
        observer.note(
            f"Using only the last reply in {counted(longer, 'chat')} of the {side} data. Earlier "
            "replies stay in the prompt. To learn one, give it a row that ends with it."
        )
    if narrowed := sum(one.narrowed for one in readers if isinstance(one, PreferenceReader)):
        observer.note(
            f"Using only the best and the worst replies of {counted(narrowed, 'row')} "
            + say("of the {side} data. {--method} reward_model uses them all.", side=side)
        )


def _groups_in(parts: Sequence[Part], options: ReadOptions, observer: Observer) -> Iterator[bytes]:
    """Yields the good rows' groups. A bad row, such as one with no answer, has no good copy."""
    for part, own, reader in readings_of(parts, options, for_training=False):
        for row in parsed_rows(part.files, own, observer):
            with suppress(BadRowError):
                if not isinstance(found := reader.read(row)[1], LeftOut):
                    yield from (group_of(one, one.to_bytes()) for one in each_of(found))


def _too_many_rows(*, for_training: bool) -> DataError:
    if for_training:
        return DataError(
            f"The training data has more than {MAX_EXAMPLES:,} rows, the most that a run takes. "
            + say("Choose some of them with a {--max-examples} below that, or split the data and ")
            + say("train each part {--from} the one before.")
        )
    return DataError(
        f"The held-out data has more than {MAX_EXAMPLES:,} rows, the most that a run takes. Give "
        + say("{--eval} a part of it.")
    )
