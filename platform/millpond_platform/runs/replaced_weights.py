"""Reads what a parent adapter holds in place of its base's own weights, and its added tokens.

PEFT saves a module of `modules_to_save` whole, and the rows of `trainable_token_indices`. After a
resize it also saves the embeddings and the head, trained or not.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from millpond_platform.chat.added_tokens import text_of
from millpond_platform.results.adapter import TOKENIZER_CONFIG, TOKENIZER_FILE
from millpond_platform.runs.tensor_files import Weights
from millpond_platform.spec.targets import PEFT_PREFIX, TOKEN_ROWS
from millpond_platform.spec.vocabulary import AddedToken

_COPIES = (".original_module.", ".modules_to_save.")
_WRAPPERS = (".token_adapter.base_layer.", ".base_layer.")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_TOKENS = TypeAdapter(tuple[AddedToken, ...])
_IDS = TypeAdapter(list[int])


class Replaced(NamedTuple):
    """Names are the model's own, without PEFT's prefix and wrappers."""

    weights: Weights
    trained: frozenset[str]  # the modules of those that were trained, and not merely saved
    rows: Mapping[str, tuple[list[int], Any]]  # by module: token ids, and their values
    is_tied: bool  # as its config asks
    tokens: tuple[AddedToken, ...] | None  # with the base's own, and None without a tokenizer


NOTHING_REPLACED = Replaced({}, frozenset(), {}, False, ())


def read_replaced(
    stored: Weights, config: dict[str, Any], plan: dict[str, Any], document: Callable[[str], Any]
) -> Replaced:
    """Takes the tensors that are not LoRA's. It raises what a malformed document would."""
    if not stored:
        return NOTHING_REPLACED
    weights, rows, indices = Weights(), {}, config.get("trainable_token_indices")
    for key, values in stored.items():
        name = key.removeprefix(PEFT_PREFIX)
        if name.endswith(TOKEN_ROWS):
            module = name.removesuffix(TOKEN_ROWS)
            ids = indices
            if isinstance(indices, dict):  # a tied head has the embeddings' ids
                own = (one for target, one in indices.items() if module.endswith(target))
                ids = next(own, next(iter(indices.values()), None))
            rows[module] = _IDS.validate_python(ids), values
        elif not any(copy in name for copy in _COPIES):
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, ".")
            weights[name] = values
    saved = tuple(config.get("modules_to_save") or ())
    modules = {name.rpartition(".")[0] for name in weights}
    trained = frozenset(name for name in modules if name.endswith(saved))
    is_tied = bool(config.get("ensure_weight_tying"))
    return Replaced(weights, trained, rows, is_tied, _tokens(plan, document))


def _tokens(plan: dict[str, Any], document: Callable[[str], Any]) -> tuple[AddedToken, ...] | None:
    if "vocabulary" in plan:  # whose rows are trained by now, and need no pieces to start from
        return _TOKENS.validate_python(
            [one | {"pieces": ()} for one in plan["vocabulary"]["tokens"]]
        )
    config = document(TOKENIZER_CONFIG)
    listed = document(TOKENIZER_FILE).get("added_tokens")
    if listed is None:
        if "added_tokens_decoder" not in config:
            return None
        listed = [one | {"id": number} for number, one in config["added_tokens_decoder"].items()]
    roles = {role: text_of(config.get(role)) for role in _ROLES}
    return _TOKENS.validate_python(
        [one | {"roles": [r for r in roles if roles[r] == one["content"]]} for one in listed]
    )
