"""Says in words what each source gives to a run."""

from collections.abc import Sequence

from millpond_platform.common.sources import SourceCounts
from millpond_platform.common.text import counted
from millpond_platform.spec.methods import METHODS, MethodName

MAX_SOURCES_SHOWN = 20


def source_lines(sources: Sequence[SourceCounts], method: MethodName) -> list[str]:
    """Returns a line for each source, with its share of the training where there are several."""
    sizes = [_size(one, method) for one in sources]
    is_mix = sum(not one.is_held_out for one in sources) > 1
    lines = [
        f"{one.name}: {describe_source(one, method)}"
        + (f" ({size / sum(sizes):.1%} of all)." if is_mix and size else ".")
        for one, size in zip(sources[:MAX_SOURCES_SHOWN], sizes, strict=False)
    ]
    if more := len(sources) - len(lines):
        lines.append(f"The JSON has the counts of {counted(more, 'more source')}.")
    return lines


def describe_source(source: SourceCounts, method: MethodName) -> str:
    noun = METHODS[method].row
    used = counted(source.rows, noun)
    if source.rows != source.rows_read:
        used += f" from the {source.rows_read:,} read"
    if source.is_held_out:
        return f"{used}, held out"
    used += f", {source.held_out_rows:,} of them held out" * bool(source.held_out_rows)
    weight = f"at weight {source.weight:g}, " * (source.weight != 1)
    tokens = counted(
        _size(source, method), "trained token" if _trains_its_rows(method) else "token"
    )
    return f"{used}; {weight}an epoch has {counted(source.trained_rows, noun)} and {tokens}"


def _size(source: SourceCounts, method: MethodName) -> int:
    return source.trained_tokens if _trains_its_rows(method) else source.tokens


def _trains_its_rows(method: MethodName) -> bool:
    return not METHODS[method].samples and method != "reward_model"
