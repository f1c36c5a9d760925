"""Says what was left out of preference data or cut in it, and how its labels are balanced."""

from collections.abc import Iterator, Sequence

import numpy as np

from millpond_platform.common.messages import say
from millpond_platform.common.text import counted
from millpond_platform.data.dataset import Dataset
from millpond_platform.data.mix import Mix
from millpond_platform.data.preferences.reader import LeftOut
from millpond_platform.packing.forest import CHOSEN
from millpond_platform.spec.methods import METHODS, MethodOptions
from millpond_platform.spec.recipe import Recipe

_REASONS = {
    LeftOut.EQUAL: "whose replies are the same",
    LeftOut.TIED: "in which no reply is preferred",
    LeftOut.EQUAL_ONCE_CUT: "whose replies differ only past the length limit",
}
_FAR_OFF = 2  # times the weight of the other label's rows
_MAX_WEIGHT = 1_000


def preference_notes(recipe: Recipe, datasets: Sequence[Dataset], mix: Mix) -> Iterator[str]:
    """Yields the notes on the training data, which is first, and any held-out data."""
    noun = METHODS[recipe.method].row
    for reason, words in _REASONS.items():
        if places := [place for one in datasets for place in one.left_out.get(reason, ())]:
            first = "the first at " if len(places) > 1 else "at "
            yield f"Left out {counted(len(places), noun)} {words}, {first}{places[0]}."
    if cut := sum(dataset.cut_replies for dataset in datasets):
        replies = "1 reply" if cut == 1 else f"{cut:,} replies"
        yield f"Cut the end off {replies}. To keep more, raise " + _limit(recipe)
    if recipe.method == "kto" and datasets[0].rows and recipe.millpond.trains:
        true, false = true_and_false(datasets[0])
        if mix.is_weighted:  # then it is an epoch's rows that have to balance
            true = int(mix.copies[datasets[0].tokens.labels == CHOSEN].sum())
            false = mix.rows - true
        yield _balance(true, false, recipe.millpond.method_options)


def true_and_false(dataset: Dataset) -> tuple[int, int]:
    true = int(np.count_nonzero(dataset.tokens.labels == CHOSEN))
    return true, dataset.tokens.rows - true


def why_nothing_is_left(dataset: Dataset, recipe: Recipe) -> str:
    """Returns a sentence for data whose rows were all left out, or else an empty string."""
    reasons = [words for reason, words in _REASONS.items() if dataset.left_out.get(reason)]
    if not reasons:
        return ""
    fix = " Raise " + _limit(recipe) if dataset.left_out.get(LeftOut.EQUAL_ONCE_CUT) else ""
    return f" Rows {' or '.join(reasons)} are left out." + fix


def _limit(recipe: Recipe) -> str:
    if recipe.dataset.max_completion_tokens:
        return "dataset.maxCompletionTokens."
    return say("{--max-length}.")


def _balance(true: int, false: int, options: MethodOptions) -> str:
    counts = f"The training data has {counted(true, 'true row')} and {counted(false, 'false row')}."
    if not true or not false:
        return counts + " KTO learns best from both kinds."
    desirable, undesirable = true * options.desirable_weight, false * options.undesirable_weight
    if desirable > _FAR_OFF * undesirable:
        flag, weight = say("{--undesirable-weight}"), desirable / false
    elif undesirable > _FAR_OFF * desirable:
        flag, weight = say("{--desirable-weight}"), undesirable / true
    else:
        return counts
    shown = f"{float(f'{min(weight, _MAX_WEIGHT):.3g}'):g}"
    return counts + say(" To weigh both alike, give {flag} {shown}.", flag=flag, shown=shown)
