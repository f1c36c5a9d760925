from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from millpond_platform.runs.packing import Example, pack


@st.composite
def examples(draw):
    tokens = draw(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=9))
    middle = draw(st.lists(st.booleans(), min_size=len(tokens) - 2, max_size=len(tokens) - 2))
    return Example(np.array(tokens, np.int32), np.array([False, *middle, True]))


STEPS = st.lists(examples(), min_size=1, max_size=12)


def lessons(batch):
    """Each (context, target) pair that a micro-batch teaches."""
    flat, width = batch.tokens.ravel(), batch.tokens.shape[1]
    for place, target in zip(batch.places, batch.targets, strict=True):
        if batch.segments is None:
            context = flat[place - place % width : place + 1]
        else:
            [path] = [part.path for part in batch.segments if part.start <= place < part.end]
            context = flat[path[path <= place]]
        yield tuple(context), target


@given(STEPS, st.integers(1, 40), st.integers(1, 2), st.booleans())
def test_each_trained_token_is_taught_once_after_its_own_context(step, budget, workers, forest):
    shares = pack(step, budget=budget, workers=workers, forest=forest)
    assert len(shares) == workers
    assert len({len(share) for share in shares}) == 1
    real = [batch for share in shares for batch in share if batch.weight]
    expected = Counter(
        (tuple(example.tokens[:at]), example.tokens[at])
        for example in step
        for at in np.flatnonzero(example.trained)
    )
    assert Counter(lesson for batch in real for lesson in lessons(batch)) == expected
    longest = max(len(example.inputs) for example in step)
    assert all(batch.tokens.size <= max(budget, longest) for batch in real)


@given(STEPS)
def test_a_forest_holds_each_distinct_prefix_once(step):
    [[batch]] = pack(step, budget=1000)
    prefixes = {tuple(e.tokens[:end]) for e in step for end in range(1, len(e.tokens))}
    assert batch.tokens.size == len(prefixes)


def test_two_workers_get_even_shares():
    step = [Example(np.full(11, n, np.int32), np.arange(11) > 0) for n in range(8)]
    sizes = [[b.tokens.size for b in share] for share in pack(step, budget=1000, workers=2)]
    assert sizes == [[40], [40]]
