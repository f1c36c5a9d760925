"""Turns a recipe and data into tokens and a plan, and refuses whatever can be refused early."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

from millpond_platform.chat.tokenizer import ChatTokenizer, chat_tokenizer
from millpond_platform.chat.variables import merged
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import DataError, ModelError, RecipeError
from millpond_platform.common.messages import joined, say
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted
from millpond_platform.data.dataset import Dataset, tokenise
from millpond_platform.data.held_out_tasks import held_out_tasks
from millpond_platform.data.mix import Mix, mix_of
from millpond_platform.data.preferences.mismatched import with_mismatched
from millpond_platform.data.scored_rows import placed_tasks
from millpond_platform.data.source import grades_held_out_rows, open_sources
from millpond_platform.data.tokens import Tokens, token_counts
from millpond_platform.models.architecture import read_shape
from millpond_platform.models.files import ModelFiles, find_model, find_tokenizer, verify_revision
from millpond_platform.models.scorers import scorer_of
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning.answers import check_answers
from millpond_platform.planning.evaluating import require_few_enough
from millpond_platform.planning.input_budget import require_within_input_budget
from millpond_platform.planning.lesson_notes import lesson_notes
from millpond_platform.planning.preference_notes import preference_notes, why_nothing_is_left
from millpond_platform.planning.reward_models import with_folders_pinned
from millpond_platform.planning.teacher import FoundTeacher
from millpond_platform.planning.teacher_fit import teacher_notes
from millpond_platform.planning.template_use import kept_variables, note_template
from millpond_platform.planning.vocabulary import (
    plan_vocabulary,
    require_no_lora_on_the_head,
    unused_tokens_note,
)
from millpond_platform.results.data_report import BadRow, CommonFault
from millpond_platform.results.sources import source_lines
from millpond_platform.runs.adapter_files import Adapter, as_parent
from millpond_platform.runs.evaluation import check_evaluation, rows_scored
from millpond_platform.runs.replaced_weights import NOTHING_REPLACED
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.plan import Experts, Parent, Plan
from millpond_platform.spec.protocol_recipes import MAX_EPOCHS
from millpond_platform.spec.recipe import MAX_EXAMPLES, MAX_STEPS, BaseModelPin, Lora, Recipe
from millpond_platform.spec.recipe_input import DEFAULT_LENGTH, UNPINNED
from millpond_platform.spec.vocabulary import AddedToken
from millpond_platform.system.settings import Settings
from millpond_platform.system.storage import Storage

_FAULTS_IN_A_MESSAGE = 10


@dataclass(frozen=True)
class TokenisedData:
    """The data as tokens, bad rows and all, before any held-out split."""

    recipe: Recipe  # with its length and targets fitted to the model
    model: ModelFiles
    shape: ModelShape
    tokenizer: ChatTokenizer
    train: Dataset
    held_out: Dataset | None
    mix: Mix
    overlap: int  # held-out rows that are in the training files too
    kept_out: int  # training rows that are left out for being held out, scored or not
    held_out_tasks: Sequence[bytes] = ()  # where the tokens have none, and there are graders
    teacher: FoundTeacher | None = None

    @property
    def datasets(self) -> list[Dataset]:
        return [self.train, self.held_out] if self.held_out else [self.train]

    @property
    def bad_rows(self) -> int:
        return sum(dataset.bad_rows for dataset in self.datasets)

    @property
    def problems(self) -> list[BadRow]:
        return [problem for dataset in self.datasets for problem in dataset.problems]

    @property
    def faults(self) -> list[CommonFault]:
        return [fault for dataset in self.datasets for fault in dataset.faults]


@dataclass(frozen=True)
class RunInputs:
    plan: Plan
    train: Tokens
    held_out: Tokens
    template: str
    parent: bytes | None


def check(
    recipe: Recipe,
    data: DataPaths,
    settings: Settings,
    observer: Observer,
    parents_tokens: Sequence[AddedToken] = (),
) -> TokenisedData:
    """Reads and tokenises the data for the recipe's model, and notes what was left out."""
    recipe, pin = with_folders_pinned(recipe), recipe.base_model
    model = find_model(pin.id, pinned_value(pin.revision))
    shape = read_shape(model.id, model.folder)
    recipe = _fitted(recipe, shape, observer)
    is_new_scorer = recipe.method == "reward_model" and recipe.millpond.trains
    if is_new_scorer and not scorer_of(model.folder).stock:
        observer.note(
            "AutoModelForSequenceClassification cannot load a reward model of this family. The "
            "model card will define a class that does."
        )
    tokenizer_files = find_tokenizer(model, pinned_value(pin.tokenizer_revision))

    with ExitStack() as stack:
        sources = open_sources(recipe, data, settings.max_data_bytes, observer, stack)
        tokenizer = chat_tokenizer(
            tokenizer_files,
            model,
            recipe.millpond.chat_template,
            recipe.millpond.template_kwargs,
            has_reasoning=any(source.has_reasoning for source in sources),
            new_tokens=recipe.millpond.add_tokens,
            parents_tokens=parents_tokens,
        )
        if recipe.method == "reward_model":  # whose users score with the template's own defaults
            asked = recipe.millpond.template_kwargs
            tokenizer = replace(tokenizer, variables=asked, switch_follows_rows=False)
        if METHODS[recipe.method].samples:  # whose policy thinks on every prompt, or on none
            tokenizer = replace(tokenizer, switch_follows_rows=False)
        _verify_tokenizer(recipe, tokenizer, tokenizer_files)
        if recipe.millpond.evaluate:
            require_few_enough(len(sources[0].rows))
        cache = Storage.at(settings.cache("tokens"))
        train, *held_out = (
            tokenise(source, tokenizer, recipe, cache, observer) for source in sources
        )
        mix = mix_of(train, next(iter(held_out), None), recipe)
        tasks = []
        if grades_held_out_rows(recipe):
            scored = held_out[0] if held_out else train
            rows = range(len(scored.rows)) if held_out else mix.split_off
            tasks = [*held_out_tasks(sources[-1], scored, rows, recipe.method, tokenizer.tokenizer)]
        if recipe.millpond.evaluate:
            tasks = [*placed_tasks(train, tasks or train.tokens.tasks)]
    usage = merged(part.usage for part in (train, *held_out))
    note_template(tokenizer, usage, observer, is_scored=recipe.method == "reward_model")
    shared = set(sources[0].kept_out)
    checked = TokenisedData(
        recipe,
        model,
        shape,
        replace(tokenizer, variables=kept_variables(tokenizer, usage)),
        train,
        mix.held_out,
        mix,
        overlap=sum(row.group in shared for part in held_out for row in part.rows),
        kept_out=len(sources[0].kept_out),
        held_out_tasks=tasks,
    )
    size = max(shape.head.outputs, len(tokenizer.tokenizer) * bool(tokenizer.added))
    if any(part.tokens.ids.max(initial=0) >= size for part in checked.datasets):
        raise ModelError(
            f"The tokenizer of {model.id} makes tokens that the model has no embedding for. Use "
            "the tokenizer that the model was made with."
        )
    _note_row_changes(checked, observer)
    answers = (lesson.answer for lesson in train.tokens.each_lesson())
    if note := unused_tokens_note(recipe, tokenizer, chain([train.tokens.ids], answers)):
        observer.note(note)
    return checked


def why_untrainable(checked: TokenisedData) -> str | None:
    """Returns why the data cannot be trained as it is, or None if it can."""
    bad_rows = checked.bad_rows
    if not checked.train.rows and checked.kept_out:
        return (
            "Every usable training row is held out too, so there is nothing to learn. Hold out "
            "other rows than those to train on, or none, and some are split off."
        )
    if not checked.train.rows:
        cause = why_nothing_is_left(checked.train, checked.recipe)
        if checked.recipe.millpond.evaluate:
            return "No row can be scored." + cause
        return "No row can be trained, so there is nothing to learn." + cause
    if checked.held_out and not checked.held_out.rows:
        cause = why_nothing_is_left(checked.held_out, checked.recipe)
        return say("No held-out row can be used. Correct them, or leave out {--eval}.") + cause
    if checked.mix.rows > MAX_EXAMPLES:
        return (
            f"With their weights, the sources give {checked.mix.rows:,} rows in an epoch, and a "
            f"run takes at most {MAX_EXAMPLES:,}. "
            + say("Lower the weights, and raise {--epochs}.")
        )
    if bad_rows and not checked.recipe.millpond.skip_bad_rows:
        rows, them = ("1 row is", "it") if bad_rows == 1 else (f"{bad_rows:,} rows are", "them")
        return f"{rows} bad. Correct {them}, or leave {them} out with " + say("{--skip-bad-rows}.")
    return None


def make_plan(
    checked: TokenisedData, *, observer: Observer, parent: Adapter | None = None
) -> RunInputs:
    """Splits the tokens and pins the plan, or refuses data that cannot be trained."""
    if reason := why_untrainable(checked):
        faults = checked.faults
        shown = [f"{fault.places}: " + fault.message for fault in faults[:_FAULTS_IN_A_MESSAGE]]
        more = ["`millpond check` lists more."] * (len(faults) > len(shown))
        field = "data.heldOut" if faults and not checked.train.faults else "data.train"
        raise DataError(joined("\n  ", [reason, *shown, *more])).at(field)

    recipe, tokenizer = checked.recipe, checked.tokenizer
    revision = checked.model.revision()
    verify_revision(checked.model.id, "revision", recipe.base_model.revision, revision)
    parent_record, weights = None, None
    lora = None if recipe.is_full else recipe.lora
    replaced = parent.replaced if parent else NOTHING_REPLACED
    vocabulary, start = plan_vocabulary(recipe, checked.shape, tokenizer, replaced)
    if parent:
        parent_record, weights = as_parent(parent, recipe, checked.shape, revision, start)
    elif recipe.millpond.adapter_mode:
        message = say("{--adapter-mode} says how to go on from a parent. Name one with {--from}.")
        raise RecipeError(message)
    train, held_out = checked.mix.tokens()
    for line in source_lines(checked.mix.sources, recipe.method):
        observer.note(line)
    if not held_out.rows and not recipe.millpond.qualify_groups:
        advice = say("Give {--eval} to measure the run.")
        alike = "are the same" if recipe.method == "sft" else "have the same prompt"
        observer.note(f"All rows {alike}, so none is held out. " + advice)
    if recipe.method == "kto":  # only now, so that no held-out reply is trained on
        limit, seed = recipe.dataset.max_sequence_length, recipe.dataset.selection_seed
        train, held_out = (
            with_mismatched(one, limit=limit, seed=seed) for one in (train, held_out)
        )
    if checked.held_out_tasks:
        held_out = replace(held_out, tasks=checked.held_out_tasks)
    is_plain_sft = lora and recipe.method == "sft" and not vocabulary
    plan = Plan(
        format="millpond.plan.v1" if is_plain_sft else "millpond.plan.v2",
        method=recipe.method,
        method_options=recipe.millpond.method_options,
        parameterization=recipe.parameterization,
        base_model=BaseModelPin.model_validate(
            {
                "id": checked.model.id,
                "revision": revision,
                "tokenizerRevision": tokenizer.revision,
                "chatTemplateHash": tokenizer.template_hash,
            }
        ),
        template_kwargs=tokenizer.variables,
        template_date=tokenizer.today,
        stop_token_ids=tokenizer.stop_ids(),
        dataset=recipe.dataset,
        train=token_counts(train),
        held_out=token_counts(held_out),
        lora=lora,
        optimizer=recipe.optimizer,
        optimizer_options=recipe.millpond.optimizer_options,
        rslora=recipe.millpond.rslora,
        quantize="nf4" if recipe.millpond.quantize == "nf4" else None,
        parent=parent_record,
        experts=planned_experts(checked.shape, lora, parent_record) if lora else None,
        vocabulary=vocabulary,
        sources=checked.mix.sources,
        teacher=checked.teacher.pin if checked.teacher else None,
        graders=recipe.graders if METHODS[recipe.method].is_graded else (),
        scores_texts=recipe.method == "reward_model" and checked.train.usage.shared is None,
    )
    _refuse_cut_short(plan)
    if recipe.millpond.trains:
        require_within_input_budget(plan)
    require_no_lora_on_the_head(plan, checked.shape)
    if checked.teacher:
        for note in teacher_notes(checked.teacher, plan, tokenizer.tokenizer, parent):
            observer.note(note)
    if plan.samples and recipe.millpond.trains:
        _note_too_few_prompts(plan, observer)
    if plan.is_graded and (pattern := recipe.millpond.answer_regex):
        check_answers(pattern, train, observer)
    elif plan.samples and (pattern := recipe.millpond.answer_regex):
        scored = held_out.marked(range(rows_scored(plan, recipe.millpond)))
        check_answers(pattern, held_out.where(scored), observer, side="held-out")
    check_evaluation(plan, recipe.millpond, held_out, tokenizer.tokenizer, observer)
    return RunInputs(plan, train, held_out, tokenizer.source, weights)


def planned_experts(shape: ModelShape, lora: Lora, parent: Parent | None) -> Experts | None:
    """Returns the count and the rank of the experts, or None for a dense model."""
    if not shape.experts:
        return None
    continued = parent.expert_rank if parent and parent.mode == "shared" else 0
    return Experts(count=shape.experts[0].count, rank=continued or shape.expert_rank(lora.rank))


def pinned_value(value: str) -> str | None:
    return None if value == UNPINNED else value


def _fitted(recipe: Recipe, shape: ModelShape, observer: Observer) -> Recipe:
    """Returns the recipe with a length that the model can read, and with its targets resolved."""
    asked = recipe.dataset.max_sequence_length
    length = min(asked, shape.longest_sequence or asked)
    if length < asked != DEFAULT_LENGTH:
        observer.note(f"The model reads at most {length:,} tokens, so that is the length limit.")
    targets = recipe.lora.target_modules
    if not recipe.is_full:
        targets = shape.resolve_targets(targets)
    return recipe.model_copy(
        update={
            "dataset": recipe.dataset.model_copy(update={"max_sequence_length": length}),
            "lora": recipe.lora.model_copy(update={"target_modules": targets}),
        }
    )


def _verify_tokenizer(recipe: Recipe, tokenizer: ChatTokenizer, files: ModelFiles) -> None:
    pin = recipe.base_model
    verify_revision(pin.id, "tokenizerRevision", pin.tokenizer_revision, tokenizer.revision)
    pinned = pinned_value(pin.chat_template_hash)
    if pinned and not tokenizer.template_hash.startswith(pinned.lower()):
        # OpenPond's reward recipe has the hash of the tokenizer's file in this place.
        own = files.tokenizer_hashes() if recipe.method == "reward_model" else {}
        if pinned.lower() in own.values():
            return
        others = "".join(f", its {name} to {digest}" for name, digest in own.items())
        raise ModelError(
            f"The recipe's baseModel.chatTemplateHash is {pinned}, but the template of {pin.id} "
            f"hashes to {tokenizer.template_hash}{others}. Correct the recipe, or give the "
            + say("template that it means with {--chat-template}.")
        )


def _note_row_changes(checked: TokenisedData, observer: Observer) -> None:
    recipe, noun = checked.recipe, METHODS[checked.recipe.method].row
    if checked.bad_rows and recipe.millpond.skip_bad_rows:
        observer.note(f"Dropped {counted(checked.bad_rows, 'bad row')}.")
    if trimmed := sum(dataset.trimmed for dataset in checked.datasets):
        limit = f"{recipe.dataset.max_sequence_length:,} tokens"
        if most := recipe.dataset.max_prompt_tokens:
            limit += f", of which it may have {most:,}"
        observer.note(f"Trimmed the prompt in {trimmed:,} of the {noun}s to fit {limit}.")
    if checked.kept_out:
        cause = "being" if recipe.method == "sft" else "having a prompt that is"
        rows = counted(checked.kept_out, noun)
        observer.note(f"Kept {rows} out of training, for {cause} in the held-out data too.")
    if (duplicates := checked.train.duplicates) and not recipe.millpond.evaluate:
        copies = counted(duplicates, f"duplicate {noun}")
        observer.note(f"The training data has {copies}, all kept.")
    for note in lesson_notes(recipe, checked.train.tokens):
        observer.note(note)
    for note in (*checked.mix.notes(), *preference_notes(recipe, checked.datasets, checked.mix)):
        observer.note(note)


def _note_too_few_prompts(plan: Plan, observer: Observer) -> None:
    """Notes a run that its steps were to end, and that runs out of epochs first."""
    steps, optimizer = plan.schedule.steps, plan.optimizer
    if optimizer.epochs == MAX_EPOCHS and steps < optimizer.max_steps < MAX_STEPS:
        observer.note(
            f"The run ends after {steps:,} of its {optimizer.max_steps:,} steps, since it has then "
            f"made {MAX_EPOCHS} passes over the prompts. Add more prompts."
        )


def _refuse_cut_short(plan: Plan) -> None:
    """Refuses a run that MAX_STEPS would end early, since that value stands for no limit."""
    schedule = plan.schedule
    if plan.optimizer.max_steps == MAX_STEPS and schedule.rows_seen < schedule.rows_wanted:
        raise RecipeError(
            f"{plan.train.rows:,} rows at these settings take more than {MAX_STEPS:,} steps, the "
            "most that a run takes. "
            + say("Raise {--batch-size}, or lower {--epochs} or {--max-steps}.")
        )
