"""Decides which rows and which whole modules of the base model a run trains, and their start."""

from collections.abc import Iterable, Iterator

import numpy as np

from millpond_platform.chat.added_tokens import ids_of
from millpond_platform.chat.tokenizer import ChatTokenizer
from millpond_platform.common.errors import ParentError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.text import counted
from millpond_platform.models.shape import ModelShape
from millpond_platform.runs.replaced_weights import Replaced
from millpond_platform.runs.tensor_files import Weights
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.targets import PEFT_PREFIX, TOKEN_IDS, TOKEN_ROWS
from millpond_platform.spec.vocabulary import Vocabulary

_FIELD = "recipe.millpond.addTokens"
_TOKENS_IN_A_NOTE = 5


def plan_vocabulary(
    recipe: Recipe, shape: ModelShape, tokenizer: ChatTokenizer, parent: Replaced
) -> tuple[Vocabulary | None, Weights]:
    """Returns what the run trains of the base, if anything, and the parent's values for that.

    Whatever the parent has trained is trained further.
    """
    own, base_size = recipe.millpond, shape.head.outputs
    size = max(base_size, len(tokenizer.tokenizer))  # to which PEFT resizes it on loading
    embedding, head, has_head = shape.embedding, shape.head.name, recipe.method != "reward_model"
    parent = _fitted(parent, shape, size, has_head=has_head)
    unties = has_head and shape.head_is_tied and _has_untied(parent, embedding, head)
    is_tied = has_head and shape.head_is_tied and not unties

    whole = {*parent.trained}
    whole |= {embedding} if own.train_embeddings or unties else set()
    whole |= {head} if own.train_head or unties else set()
    whole = {embedding if is_tied and name == head else name for name in whole}
    inherited = {one.id for one in tokenizer.added if not one.pieces}
    inherited |= {number for ids, _ in parent.rows.values() for number in ids}
    ids = inherited | {ids_of(tokenizer.tokenizer, text)[0] for text in own.add_tokens}
    if not ids and not whole:
        return None, {}
    if size > base_size and shape.has_layer_embeddings:
        raise RecipeError(
            "This model has a second table of embeddings, which PEFT would fill at random for "
            + say("new tokens. Give {--add-tokens} some of its reserved ones, such as <unused0>.")
        ).at(_FIELD)
    vocabulary = Vocabulary(
        tokens=tokenizer.added,
        ids=tuple(sorted({*ids, *range(base_size, size)})),
        base_size=base_size,
        size=size,
        matrices=(embedding, head) if has_head and not is_tied else (embedding,),
        tied_head=head if is_tied else None,
        whole=tuple(sorted(whole)),
        unties=unties,
    )
    return vocabulary, dict(_start(parent, vocabulary, sorted(inherited)))


def require_no_lora_on_the_head(plan: Plan, shape: ModelShape) -> None:
    """Refuses a head that would be both adapted and replaced, which PEFT cannot load."""
    parents = plan.parent.target_modules if plan.parent else ()
    if not plan.vocabulary or not shape.head.matches(*plan.target_modules, *parents):
        return
    if shape.head.name in (*plan.vocabulary.by_rows, *plan.vocabulary.whole):
        fix = say("Leave it out of {--target-modules}. {--train-head} trains all of it.")
        if shape.head.matches(*parents):
            fix = say("The parent adapts it, so merge that with `millpond export` for {--model}.")
        raise RecipeError(
            f"{shape.head.name} cannot have both a LoRA and trained rows of its own. " + fix
        ).at("recipe.lora.targetModules")


def unused_tokens_note(
    recipe: Recipe, tokenizer: ChatTokenizer, train: Iterable[np.ndarray]
) -> str | None:
    """Names the asked tokens that the training data never holds, which are often mistyped."""
    texts = recipe.millpond.add_tokens
    if not texts:
        return None
    is_used = np.zeros(len(tokenizer.tokenizer), bool)
    for ids in train:
        is_used[ids] = True
    unused = [text for text in texts if not is_used[ids_of(tokenizer.tokenizer, text)[0]]]
    if not unused:
        return None
    shown = ", ".join(map(repr, unused[:_TOKENS_IN_A_NOTE]))
    return (
        f"The training data never holds {counted(len(unused), 'added token')}, which the model "
        f"then cannot learn: {shown}{' and more' * (len(unused) > _TOKENS_IN_A_NOTE)}."
    )


def _fitted(parent: Replaced, shape: ModelShape, size: int, *, has_head: bool) -> Replaced:
    """Gives a parent's modules this model's names, and refuses those that do not fit it."""
    width, norms, head = shape.head.inputs, dict(shape.norms), shape.head.name
    matrices = {name.rpartition(".")[2]: name for name in (shape.embedding, head)}

    def named(module: str) -> str:  # it may be from a multimodal model's text-only class
        if f"{module}.weight" in norms:
            return module
        leaf = module.rpartition(".")[2]
        return matrices.get(leaf) or f"{shape.decoder}.{module.removeprefix('model.')}"

    def misfit(name: str) -> ParentError:
        message = (
            "The parent's {name:.200} does not fit this model. Beside a plain LoRA, only the "
            "embeddings, the head and norms can be continued. Give {--model} the one that the "
            "parent was trained on."
        )
        return ParentError(say(message, name=name))

    weights = {}
    for key, values in parent.weights.items():
        module, _, kind = key.rpartition(".")
        name, expected = f"{named(module)}.{kind}", None
        if named(module) in matrices.values() and kind in ("weight", "bias"):
            expected = (*values.shape[:1], width) if kind == "weight" else (values.size,)
            if len(values) > size and parent.tokens is None:
                raise _without_its_tokenizer()
        elif name in norms:
            expected = (norms[name],)
        if values.shape != expected:
            raise misfit(key)
        weights[name] = values[:size] if name not in norms else values  # no token has the rest
    for module, (ids, values) in parent.rows.items():
        if named(module) not in matrices.values() or values.shape != (len(ids), width):
            raise misfit(module + TOKEN_ROWS)
        if not all(0 <= number < size for number in ids):
            raise _without_its_tokenizer()

    def is_used(name: str) -> bool:
        return has_head or not f"{name}.".startswith(f"{head}.")

    return parent._replace(
        weights={name: one for name, one in weights.items() if is_used(name)},
        trained=frozenset(filter(is_used, map(named, parent.trained))),
        rows={named(name): one for name, one in parent.rows.items() if is_used(named(name))},
    )


def _without_its_tokenizer() -> ParentError:
    return ParentError(
        "The parent has rows for tokens that neither the model's tokenizer nor its own folder "
        "names. Save the tokenizer that it was trained with into that folder."
    )


def _has_untied(parent: Replaced, embedding: str, head: str) -> bool:
    """Whether a tied model's two matrices have come apart, as they do in PEFT unless it is told."""
    if parent.trained & {embedding, head}:
        first, second = (parent.weights.get(f"{name}.weight") for name in (embedding, head))
        return not parent.is_tied and not np.array_equal(first, second)  # type: ignore[arg-type]
    if head not in parent.rows:
        return False
    ids, values = parent.rows.get(embedding, ([], []))
    return ids != parent.rows[head][0] or not np.array_equal(values, parent.rows[head][1])


def _start(
    parent: Replaced, vocabulary: Vocabulary, inherited: list[int]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the parent's whole modules, and of any other matrix, its rows and their ids."""
    for name, values in parent.weights.items():
        if name.rpartition(".")[0] in vocabulary.whole:
            yield PEFT_PREFIX + name, values
    for module in vocabulary.matrices:
        saved = () if module in vocabulary.whole else parent.weights.get(f"{module}.weight", ())
        rows = {number: saved[number] for number in inherited if number < len(saved)}
        rows |= zip(*parent.rows.get(module, ((), ())), strict=True)
        if rows:
            yield PEFT_PREFIX + module + TOKEN_IDS, np.array([*rows])
            yield PEFT_PREFIX + module + TOKEN_ROWS, np.stack([*rows.values()])
