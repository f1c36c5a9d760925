"""Counts the weights that added tokens, and modules that are trained whole, bring to a run."""

from typing import NamedTuple

from millpond_platform.models.shape import ModelShape
from millpond_platform.spec.plan import Plan


class VocabularySizes(NamedTuple):
    """Counts of weights."""

    added: int = 0  # that the base gains, by growing or by an untied head
    trained: int = 0  # beside an adapter


def sizes_of(plan: Plan, shape: ModelShape) -> VocabularySizes:
    if not (vocabulary := plan.vocabulary):
        return VocabularySizes()
    width, copies = shape.head.inputs, 1 if shape.head_is_tied else 2
    added = (copies + vocabulary.unties) * vocabulary.size - copies * vocabulary.base_size
    rows = len(vocabulary.by_rows) * len(vocabulary.ids)
    rows += len({*vocabulary.whole} & {*vocabulary.matrices}) * vocabulary.size
    norms = sum(size for name, size in shape.norms if name.rpartition(".")[0] in vocabulary.whole)
    return VocabularySizes(added * width, 0 if plan.is_full else rows * width + norms)
