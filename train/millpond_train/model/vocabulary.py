"""Gives a loaded base the rows and the whole modules that a plan trains, or that an adapter holds.

No weight is written to, since a warm worker's kept base has the same values. Each is replaced.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from millpond_platform.common.errors import ModelError
from millpond_platform.spec.targets import PEFT_PREFIX, TOKEN_IDS, TOKEN_ROWS
from millpond_platform.spec.vocabulary import Vocabulary
from millpond_train.step.token_rows import add_rows

Gathered = Callable[[list[Tensor]], AbstractContextManager[object]]

_ROWS_IN_A_MEAN = 4_096
_BLANK = 1e-3  # of a usual row's norm. Makers leave some reserved tokens' rows at about zero


def put_in(base: Any, vocabulary: Vocabulary | None, values: Mapping[str, Any]) -> None:
    """Resizes a model that will not be trained, and gives it these of an adapter's weights."""
    if vocabulary:
        _replace(base, vocabulary, _weights(base, vocabulary, values, nullcontext, starts=False))


def start_from(
    base: Any,
    vocabulary: Vocabulary,
    parent: Mapping[str, Any],
    gathered: Gathered,
    *,
    is_full: bool,
) -> dict[str, Tensor]:
    """Readies a model for training, and returns the first values of the rows, by matrix.

    Within `gathered`, weights that are sharded are whole.
    """
    if vocabulary.tied_head and not is_full and not _stays_tied(base, vocabulary):
        raise ModelError(
            "The model's config.json ties the head to the embeddings, but its weights differ from "
            "theirs. Set tie_word_embeddings to false there."
        )
    weights = _weights(base, vocabulary, parent, gathered, starts=True)
    rows = {name: weights[f"{name}.weight"][[*vocabulary.ids]] for name in vocabulary.by_rows}
    if not (is_full or vocabulary.grows):
        weights = {name: one for name, one in weights.items() if _module(name) in vocabulary.whole}
    _replace(base, vocabulary, weights)
    return rows


def make_trainable(base: Any, vocabulary: Vocabulary, rows: Mapping[str, Tensor]) -> None:
    """Must follow the adding of adapters, for which PEFT freezes every other weight."""
    for name in vocabulary.whole:
        base.get_submodule(name).requires_grad_(True)
    for name, values in rows.items():
        trained = nn.Parameter(values)
        for layer in filter(None, (name, vocabulary.tied_head)):
            add_rows(base.get_submodule(layer), vocabulary.ids, trained)


def _module(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]


@torch.no_grad()
def _weights(
    base: Any,
    vocabulary: Vocabulary,
    values: Mapping[str, Any],
    gathered: Gathered,
    *,
    starts: bool,
) -> dict[str, Tensor]:
    """Returns copies of the matrices, at the plan's size, and of the norms, with `values` in."""
    matrices, found = _matrices(base), {}
    for module in dict.fromkeys([*matrices, *vocabulary.whole]):
        for name, weight in base.get_submodule(module).named_parameters(module, recurse=False):
            if name == f"{matrices[1]}.weight" and _stays_tied(base, vocabulary):
                continue
            with gathered([weight]):
                size = vocabulary.size if module in matrices else len(weight)
                copy = found[name] = weight.new_zeros(size, *weight.shape[1:])
                copy[: len(weight)] = weight
                if size > len(weight) and weight.ndim == 1:  # as transformers grows a head's bias
                    copy[len(weight) :] = weight.float().mean()
            if (saved := values.get(PEFT_PREFIX + name)) is not None:
                copy[: len(saved)] = torch.as_tensor(saved)
            if copy.ndim == 2 and starts:
                _start_rows(copy, vocabulary)
            if (
                copy.ndim == 2
                and (rows := values.get(PEFT_PREFIX + module + TOKEN_ROWS)) is not None
            ):
                ids = values.get(PEFT_PREFIX + module + TOKEN_IDS, vocabulary.ids)
                copy[[*map(int, ids)]] = torch.as_tensor(rows).to(copy)
    return found


def _start_rows(matrix: Tensor, vocabulary: Vocabulary) -> None:
    """Starts a new token at the mean of its old pieces, and a blank row at the mean of all."""
    some = matrix[: vocabulary.base_size : -(-vocabulary.base_size // _ROWS_IN_A_MEAN)].double()
    ids = torch.tensor(vocabulary.ids, dtype=torch.long, device=matrix.device)
    is_blank = matrix[ids].double().norm(dim=1) < _BLANK * some.norm(dim=1).median()
    matrix[ids[is_blank]] = some.mean(0).to(matrix)
    for token in vocabulary.tokens:
        if token.pieces:
            matrix[token.id] = matrix[[*token.pieces]].double().mean(0)


def _matrices(base: Any) -> list[str]:
    names = {module: name for name, module in base.named_modules()}
    return [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]


def _stays_tied(base: Any, vocabulary: Vocabulary) -> bool:
    is_tied = base.get_output_embeddings().weight is base.get_input_embeddings().weight
    return is_tied and not vocabulary.unties


def _replace(base: Any, vocabulary: Vocabulary, weights: Mapping[str, Tensor]) -> None:
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    stays_tied = _stays_tied(base, vocabulary)
    for name, values in weights.items():
        module, _, kind = name.rpartition(".")
        setattr(base.get_submodule(module), kind, nn.Parameter(values))
    if stays_tied:
        head.weight = embedding.weight
    embedding.num_embeddings = head.out_features = vocabulary.size
    text = base.config.get_text_config()
    text.vocab_size = vocabulary.size
    if vocabulary.unties:
        base.config.tie_word_embeddings = text.tie_word_embeddings = False
        base.all_tied_weights_keys.pop(f"{_matrices(base)[1]}.weight", None)
