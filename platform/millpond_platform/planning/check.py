"""Checks the data under a recipe and any parent adapter, and reports what was found."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from millpond_platform.chat.tokenizer import chat_tokenizer
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import DataError, ModelError, ParentError
from millpond_platform.common.hashes import sha256
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.data.dataset import Dataset
from millpond_platform.data.preferences.reader import LeftOut
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.trial import try_graders
from millpond_platform.models.files import find_model, find_tokenizer
from millpond_platform.packing.forest import CHOSEN, REJECTED
from millpond_platform.planning.answers import expected_answers
from millpond_platform.planning.evaluating import fitted_to_data
from millpond_platform.planning.preference_notes import true_and_false
from millpond_platform.planning.prepare import TokenisedData, check, pinned_value, why_untrainable
from millpond_platform.planning.teacher import find_teacher
from millpond_platform.planning.teacher_fit import require_same_tokens
from millpond_platform.results.adapter import TEMPLATE_FILE
from millpond_platform.results.data_report import (
    LengthBand,
    PreferenceCounts,
    Report,
    Shown,
    Summary,
    TeacherCounts,
)
from millpond_platform.results.result import Failure
from millpond_platform.runs.adapter_files import Adapter, Setup, TunedBase
from millpond_platform.spec.methods import METHODS, SAMPLING, MethodName
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import UNPINNED
from millpond_platform.system.settings import Settings


def check_with_parent(
    recipe: Recipe,
    data: DataPaths,
    parent: Adapter | None,
    settings: Settings,
    observer: Observer,
    teacher_location: str | None = None,
) -> TokenisedData:
    """Runs `check` with any parent's set-up, and adds any teacher."""
    name = recipe.millpond.teacher
    teacher = find_teacher(name, teacher_location) if name else None
    checked = _check_inheriting(recipe, data, parent, settings, observer)
    if not teacher:
        return checked
    require_same_tokens(teacher, checked.tokenizer.tokenizer)
    return replace(checked, shape=replace(checked.shape, teacher=teacher.shape), teacher=teacher)


def _check_inheriting(
    recipe: Recipe, data: DataPaths, parent: Adapter | None, settings: Settings, observer: Observer
) -> TokenisedData:
    """Runs `check` with the parent's set-up wherever the recipe gives none of its own."""
    if recipe.millpond.evaluate:
        size, has_head = settings.max_data_bytes, bool(parent and parent.heads)
        recipe = fitted_to_data(recipe, data, size, observer, is_reward_model=has_head)
    if not parent:
        return check(recipe, data, settings, observer)
    setup, asked, tokens = parent.setup, recipe.millpond, parent.replaced.tokens or ()
    recipe = _on_tuned_base(recipe, parent.base) if parent.base else recipe
    checked = check(_inheriting(recipe, setup), data, settings, observer, tokens)
    if base := parent.base:
        model = replace(checked.model, id=base.name, recorded_revision=base.revision)
        checked = replace(checked, model=model)
        if parent.weights or not asked.evaluate:
            observer.note(f"The base model is the fully tuned model of {base.name}.")
    tokenizer, own = checked.tokenizer, checked.recipe.millpond
    has_its_template = not asked.chat_template or asked.chat_template == setup.template
    if has_its_template:
        if not own.chat_template and setup.template_hash not in (None, tokenizer.template_hash):
            raise ParentError(
                "The parent was trained with a chat template that is not the model's, and has lost "
                f"its {TEMPLATE_FILE}. " + say("Put that back, or give it with {--chat-template}.")
            )
        known = (token for token in setup.stop_ids if token < len(tokenizer.tokenizer))
        stop_ids = tuple(dict.fromkeys([*known, *tokenizer.model_stop_ids]))
        checked = replace(checked, tokenizer=replace(tokenizer, model_stop_ids=stop_ids))
    taken = {
        "chat template": has_its_template and setup.template,
        "template variables": own.template_kwargs.keys() - asked.template_kwargs.keys(),
        "stop tokens": has_its_template and setup.stop_ids,
        "added tokens": any(one in tokens for one in tokenizer.added),
        "trained embeddings, head or norms": parent.replaced.trained,
        "4-bit base model": own.quantize and not asked.quantize,
    }
    if own.evaluate:  # nothing goes on from the parent, which is itself the subject
        return checked
    if names := [name for name, is_taken in taken.items() if is_taken]:
        observer.note(f"Taken over from the parent: {', '.join(names)}.")
    if parent.weights:
        observer.note(_resulting_rank(parent, recipe))
    if setup.quantize and recipe.is_full:
        observer.note(
            "The parent was trained on a 4-bit base model, and full tuning uses the unquantised "
            "one, so the first loss may differ from the parent's last."
        )
    return checked


def _on_tuned_base(recipe: Recipe, base: TunedBase) -> Recipe:
    """Replaces the recipe's model and its pins, which are those of the model before its tuning."""
    unpinned = dict.fromkeys(("tokenizer_revision", "chat_template_hash"), UNPINNED)
    pin = recipe.base_model.model_copy(
        update={"id": base.location, "revision": base.revision, **unpinned}
    )
    return recipe.model_copy(update={"base_model": pin})


def _inheriting(recipe: Recipe, setup: Setup) -> Recipe:
    asked, pin = recipe.millpond, recipe.base_model
    template = asked.chat_template or setup.template
    is_replaced = template != setup.template
    variables = {
        name: value
        for name, value in setup.variables.items()
        if not is_replaced or name in str(template)
    }
    own = asked.model_copy(
        update={
            "chat_template": template,
            "template_kwargs": variables | asked.template_kwargs,
            "quantize": asked.quantize if recipe.is_full else asked.quantize or setup.quantize,
        }
    )
    if template and not asked.chat_template and not _is_pinned_to(recipe, template):
        _require_pinned_to_the_models_own(recipe, template)
        pin = pin.model_copy(update={"chat_template_hash": UNPINNED})
    return recipe.model_copy(update={"millpond": own, "base_model": pin})


def _is_pinned_to(recipe: Recipe, template: str) -> bool:
    pinned = recipe.base_model.chat_template_hash
    return pinned == UNPINNED or sha256(template.encode()).startswith(pinned.lower())


def _require_pinned_to_the_models_own(recipe: Recipe, parents: str) -> None:
    """Accepts a pin to the model's own template, since a submission has to pin some template."""
    pin = recipe.base_model
    model = find_model(pin.id, pinned_value(pin.revision))
    tokenizer_files = find_tokenizer(model, pinned_value(pin.tokenizer_revision))
    own = chat_tokenizer(tokenizer_files, model, None, {}, has_reasoning=False)
    if not _is_pinned_to(recipe, own.source):
        raise ModelError(
            f"The recipe's baseModel.chatTemplateHash is {pin.chat_template_hash}, but the "
            f"parent's template hashes to {sha256(parents.encode())}, and the model's to "
            f"{own.template_hash}. Correct the recipe."
        )


def _resulting_rank(parent: Adapter, recipe: Recipe) -> str:
    if recipe.is_full:
        return "The parent's adapter is added into the model's weights, and all are then trained."
    if recipe.millpond.adapter_mode == "shared":
        return f"The adapter will have rank {parent.rank}, as its parent has."
    return (
        f"The adapter will have rank {parent.rank + recipe.lora.rank}: the parent's {parent.rank}, "
        f"and {recipe.lora.rank} more."
    )


def check_graders(checked: TokenisedData, observer: Observer, *, is_sandboxed: bool) -> None:
    """Tries the recipe's graders on a few of the rows that they will be given."""
    if not checked.recipe.graders:
        return
    observer.status("Trying the graders")
    is_graded = METHODS[checked.recipe.method].is_graded  # or else they score only held-out rows
    tasks = checked.held_out_tasks or checked.datasets[0 if is_graded else -1].tokens.tasks
    encode = partial(checked.tokenizer.tokenizer.encode, add_special_tokens=False)
    try_graders(checked.recipe, tasks, encode, observer.note, is_sandboxed=is_sandboxed)


def report(checked: TokenisedData, *, show: int) -> Report:
    reason, method = why_untrainable(checked), checked.recipe.method
    return Report(
        **dict(_summary(checked.train, method)),
        held_out=_summary(checked.held_out, method) if checked.held_out else None,
        overlap=checked.overlap,
        method=method,
        template_kwargs=checked.tokenizer.variables,
        bad_rows=checked.bad_rows,
        problems=checked.problems,
        faults=checked.faults,
        shown=[
            shown
            for index in range(min(show, len(checked.train.rows)))
            for shown in _shown(checked.train, index, method)
        ],
        sources=checked.mix.sources,
        error=Failure.of(DataError(reason)) if reason else None,
    )


def _shown(dataset: Dataset, row: int, method: MethodName) -> Iterator[Shown]:
    examples, lesson = dataset.tokens.examples_of([row]), dataset.tokens.lesson_of(row)
    labels = [example.label for example in examples if example.label is not None]
    for example in examples:
        ids, trained = example.tokens, example.trained
        if method == "reward_model":  # the appended token only marks the one before it
            ids, trained = ids[:-1], trained[1:]
        yield Shown(
            **dataset.rows[row].place._asdict(),
            token_ids=ids.tolist(),
            trained=trained.astype(int).tolist(),
            label=None if example.label is None else _label_name(example.label, labels, method),
            task=dataset.tokens.task_of(row) if dataset.tokens.tasks else None,
            prompt_tokens=min(dataset.prompt_lengths[row], len(ids) - 1) if labels else 0,
            teacher_token_ids=lesson.prompt.tolist() if lesson else None,
            advice_at=lesson.advice_at if lesson and lesson.advice_room else None,
        )


def _label_name(label: int, labels: list[int], method: MethodName) -> str:
    if method == "kto":
        return "true" if label == CHOSEN else "false"
    rank = 1 + len({other for other in labels if other > label})
    name = {CHOSEN: "chosen", REJECTED: "rejected"}.get(label, f"rank {rank}")
    return name + ", tied" * (method == "reward_model" and labels.count(label) > 1)


def _summary(dataset: Dataset, method: MethodName) -> Summary:
    tokens = dataset.tokens
    lengths = tokens.lengths - int(method == "reward_model")
    by_power = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    shortest = int(np.argmax(by_power > 0)) if len(by_power) else 0
    return Summary(
        shapes=dataset.shapes,
        rows_read=dataset.rows_read,
        rows=tokens.rows,
        examples=len(tokens.lengths),
        tokens=int(lengths.sum()),
        trained_tokens=int(tokens.trained.sum()),
        trimmed_rows=dataset.trimmed,
        duplicate_rows=dataset.duplicates,
        lengths=[
            LengthBand(up_to=2**power, examples=count)
            for power, count in enumerate(by_power[shortest:].tolist(), shortest)
        ],
        preferences=None if method in ("sft", *SAMPLING) else _preference_counts(dataset, method),
        answered_rows=sum(1 for _ in expected_answers(tokens)) if method in SAMPLING else None,
        teacher=_teacher_counts(tokens),
    )


def _teacher_counts(tokens: Tokens) -> TeacherCounts | None:
    if not (first := tokens.lesson_of(0)):
        return None
    sizes = [len(lesson.prompt) for lesson in tokens.each_lesson()]
    return TeacherCounts(tokens=sum(sizes), longest=max(sizes), advice_room=first.advice_room)


def _preference_counts(dataset: Dataset, method: MethodName) -> PreferenceCounts:
    true, false = true_and_false(dataset) if method == "kto" else (None, None)
    return PreferenceCounts(
        equal_rows=len(dataset.left_out.get(LeftOut.EQUAL, ())),
        equal_once_cut_rows=len(dataset.left_out.get(LeftOut.EQUAL_ONCE_CUT, ())),
        tied_rows=len(dataset.left_out.get(LeftOut.TIED, ())),
        cut_replies=dataset.cut_replies,
        true_rows=true,
        false_rows=false,
    )
