"""Tokenises a source's rows in batches, and caches the result by their content."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version

from pydantic import Field

from millpond_platform.chat.tokenizer import ChatTokenizer
from millpond_platform.chat.variables import VariableUsage
from millpond_platform.common.documents import Document, StoredMessage
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.hashes import canonical_json
from millpond_platform.common.progress import Observer
from millpond_platform.data.examples import ExampleMaker, TokenisedRow
from millpond_platform.data.preferences.examples import (
    ComparisonMaker,
    Outcome,
    TokenisedComparison,
)
from millpond_platform.data.preferences.limits import Limits
from millpond_platform.data.preferences.reader import LeftOut
from millpond_platform.data.prompts.examples import PromptLimits, PromptMaker, TokenisedPrompt
from millpond_platform.data.prompts.wording import WORDING
from millpond_platform.data.rows import MAX_PROBLEMS_KEPT, Problems
from millpond_platform.data.source_rows import PartRead, Source, SourceRow
from millpond_platform.data.tokens import FORMAT, RULES_VERSION, Tokens
from millpond_platform.packing.forest import Example
from millpond_platform.results.data_report import BadRow, CommonFault, Place
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import Recipe
from millpond_platform.system.storage import Storage

TOKENISING = "Tokenising"
_BATCH_ROWS = 512
_BATCH_BYTES = 2 << 20


@dataclass(frozen=True)
class Dataset:
    """The good rows with their tokens, in the order of the files, and what was wrong."""

    rows: list[SourceRow]
    tokens: Tokens
    trimmed: int
    problems: list[BadRow]  # the first few
    faults: list[CommonFault]
    bad_rows: int
    rows_read: int
    parts: list[PartRead]
    shapes: list[str]
    dataset_hash: str
    usage: VariableUsage
    # Of preference data.
    left_out: dict[LeftOut, list[Place]]
    cut_replies: int
    prompt_lengths: list[int]  # of each row

    @cached_property
    def duplicates(self) -> int:
        return len(self.rows) - len({row.digest for row in self.rows})


class _CacheEntry(Document):
    """What is cached with the tokens. Rows go by index, since their lines may move."""

    tokens_sha256: str
    trimmed: int
    faults: dict[int, tuple[str | None, StoredMessage]]
    usage: VariableUsage
    left_out: dict[int, LeftOut] = Field(default_factory=dict)
    cut_replies: int = 0
    prompt_lengths: list[int] = Field(default_factory=list)


def tokenise(
    source: Source,
    tokenizer: ChatTokenizer,
    recipe: Recipe,
    cache: Storage,
    observer: Observer,
) -> Dataset:
    key = _cache_key(source, tokenizer, recipe)
    try:
        entry = _CacheEntry.model_validate_json(cache.read(f"{key}.json"))
        tokens = Tokens.from_arrow(cache.read(f"{key}.arrow"), entry.tokens_sha256)
    except (OSError, ValueError):
        tokens, entry = _tokenise(source, tokenizer, recipe, observer)
        try:
            cache.write(f"{key}.arrow", tokens.to_arrow())
            cache.write(f"{key}.json", entry.to_json())
        except OSError as error:
            observer.note(f"The tokens could not be cached under MILLPOND_HOME: {error.strerror}.")

    late = Problems()
    for index, fault in entry.faults.items():
        late.add(source.rows[index].place, BadRowError(*fault))

    left_out = {reason: list(places) for reason, places in source.left_out.items()}
    for index, reason in entry.left_out.items():
        left_out.setdefault(reason, []).append(source.rows[index].place)
    unused = entry.faults.keys() | entry.left_out.keys()

    def order(row: BadRow) -> tuple[int, int]:
        return source.files.index(row.file), row.line

    problems = sorted(source.problems.first + late.first, key=order)
    faults = [*source.problems.faults.values(), *late.faults.values()]
    return Dataset(
        rows=[row for index, row in enumerate(source.rows) if index not in unused],
        tokens=tokens,
        trimmed=entry.trimmed,
        problems=problems[:MAX_PROBLEMS_KEPT],
        faults=sorted(faults, key=order),
        bad_rows=source.problems.count + late.count,
        rows_read=source.rows_read,
        parts=source.parts,
        shapes=source.shapes,
        dataset_hash=source.dataset_hash,
        usage=entry.usage,
        left_out=left_out,
        cut_replies=entry.cut_replies,
        prompt_lengths=entry.prompt_lengths,
    )


def _tokenise(
    source: Source,
    tokenizer: ChatTokenizer,
    recipe: Recipe,
    observer: Observer,
) -> tuple[Tokens, _CacheEntry]:
    maker: ExampleMaker | ComparisonMaker | PromptMaker
    outcomes: Iterator[TokenisedRow | TokenisedPrompt | Outcome]
    method, settings = recipe.method, recipe.dataset
    batches = _batches(source.rows)
    if method == "sft":
        limit = settings.max_sequence_length
        maker = ExampleMaker(tokenizer, limit=limit, completion_only=settings.completion_only)
        outcomes = maker.tokenise(list(map(source.chat, batch)) for batch in batches)
    elif METHODS[method].samples:
        maker = PromptMaker(tokenizer, PromptLimits.of(recipe), method)
        outcomes = maker.tokenise(list(map(source.prompt, batch)) for batch in batches)
    else:
        maker = ComparisonMaker(tokenizer, Limits.of(settings), is_scored=method == "reward_model")
        outcomes = maker.tokenise(list(map(source.comparison, batch)) for batch in batches)
    parts: list[Tokens] = []  # flat, since an example by itself weighs more than its tokens
    rows: list[list[Example]] = []
    tasks: list[bytes] = []
    lessons: list[bytes] = []
    faults: dict[int, tuple[str | None, str]] = {}
    left_out: dict[int, LeftOut] = {}
    prompt_lengths: list[int] = []
    trimmed = cut_replies = 0
    with observer.progress(TOKENISING, len(source.rows)) as advance_to:
        for index, row in enumerate(outcomes):
            if isinstance(row, BadRowError):
                faults[index] = row.field, row.reason
            elif isinstance(row, LeftOut):
                left_out[index] = row
            else:
                rows.append(row.examples)
                trimmed += row.trimmed
            if isinstance(row, TokenisedComparison):
                cut_replies += row.cut_replies
                prompt_lengths.append(row.prompt_length)
            if isinstance(row, TokenisedPrompt):
                tasks.append(row.task)
                lessons += filter(None, [row.lesson])
            if index % _BATCH_ROWS == 0:
                parts.append(Tokens.of(rows))
                rows.clear()
                advance_to(index)
        advance_to(len(source.rows))
    tokens = replace(Tokens.joined([*parts, Tokens.of(rows)]), tasks=tasks, lessons=lessons)
    return tokens, _CacheEntry(
        tokens_sha256=tokens.sha256,
        trimmed=trimmed,
        faults=faults,
        usage=maker.usage(),
        left_out=left_out,
        cut_replies=cut_replies,
        prompt_lengths=prompt_lengths,
    )


def _batches(rows: list[SourceRow]) -> Iterable[list[SourceRow]]:
    batch: list[SourceRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.end - row.start
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _cache_key(source: Source, tokenizer: ChatTokenizer, recipe: Recipe) -> str:
    method, settings = recipe.method, recipe.dataset
    everything_else: list[list[object]] = [
        [FORMAT, RULES_VERSION, version("transformers")],
        [tokenizer.revision, tokenizer.template_hash, tokenizer.model_stop_ids],
        [repr(tokenizer.variables), tokenizer.switch_follows_rows, str(tokenizer.today)],
        [settings.max_sequence_length, settings.completion_only],
    ]
    if METHODS[method].samples:  # whose rows' digests cover their tasks
        everything_else.append([method, *PromptLimits.of(recipe)])
        everything_else += [[*WORDING]] * METHODS[method].teaches_itself
    elif method != "sft":
        everything_else.append([method, *Limits.of(settings)])
    if tokenizer.added:
        everything_else.append([one.model_dump(mode="json") for one in tokenizer.added])
    digest = hashlib.sha256(canonical_json(everything_else))
    for row in source.rows:
        digest.update(row.digest)
    return digest.hexdigest()
