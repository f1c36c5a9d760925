"""Which teachers are refused, and what a plan pins of the others."""

import json
import shutil

import pytest

from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import InputError, ModelError
from millpond_platform.common.progress import Observer
from millpond_platform.planning.check import check_with_parent
from millpond_platform.planning.prepare import make_plan
from millpond_platform.runs.adapter_files import read_folder
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.teachers import TeacherFiles
from millpond_platform.spec.recipe_input import build_recipe
from millpond_platform.system.settings import Settings
from millpond_platform.system.storage import Storage
from support.adapters import save_random_adapter, save_random_model
from support.models import save_model
from support.runs import prepare


@pytest.fixture
def planned(tiny_model, sums):
    def call(teacher, parent=None, **flags):
        flags |= {"model": str(tiny_model), "method": "opd", "teacher": str(teacher)}
        recipe, observer, notes = (
            build_recipe(None, flags | {"max_steps": 1}, print),
            Observer(),
            [],
        )
        observer.note = notes.append
        checked = check_with_parent(recipe, DataPaths([sums], ()), parent, Settings(), observer)
        plan = make_plan(checked, observer=observer, parent=parent).plan
        return plan, " ".join(note for note in notes if "teacher" in note)

    return call


@pytest.fixture(scope="module")
def sft(tiny_model, sums):
    return prepare(tiny_model, sums, rank=4)[1]


def edit(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def test_heads_of_other_sizes_work_and_other_tokens_do_not(planned, tmp_path):
    teacher = save_model(tmp_path / "padded", vocab_size=576)
    plan, notes = planned(teacher, max_new_tokens=8)
    assert (plan.teacher.name, plan.teacher.adapter, notes) == (str(teacher), None, "")

    edit(teacher / "tokenizer.json", lambda own: own["model"]["merges"].pop())
    with pytest.raises(ModelError, match="their merges differ") as refused:
        planned(teacher)
    assert refused.value.field == "recipe.millpond.teacher"

    def swap(own):
        ids = own["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]

    edit(teacher / "tokenizer.json", swap)
    with pytest.raises(ModelError, match="is 'a' for the student and 'b' for the teacher"):
        planned(teacher)


def test_a_student_is_told_of_the_tokens_that_its_teacher_added(
    planned, sft, tiny_model, sums, tmp_path
):
    added = prepare(tiny_model, sums, rank=4, add_tokens=["<sum>"])[1].plan
    teacher = save_random_adapter(tmp_path, added, sft.template, seed=0)
    with pytest.raises(ModelError, match="with --add-tokens '<sum>'"):
        planned(teacher)
    assert planned(teacher, add_tokens=["<sum>"], max_new_tokens=8)[0].teacher.adapter.rank == 4


def test_a_teacher_must_read_the_whole_reply_and_should_stop_as_its_student(planned, tmp_path):
    teacher = save_model(tmp_path, max_position_embeddings=128, hidden_size=48)
    with pytest.raises(ModelError, match=r"reads at most 128 tokens.*--max-new-tokens"):
        planned(teacher, max_new_tokens=128)
    (teacher / "chat_template.jinja").unlink()  # as a base model, which ends a text otherwise
    edit(teacher / "tokenizer_config.json", lambda own: own.update(eos_token="<|im_start|>"))
    assert (
        "ends a reply with <|im_start|>, and the student with <|im_end|>"
        in (planned(teacher, max_new_tokens=8)[1])
    )


def test_a_teacher_that_is_the_student_is_noted(planned, tiny_model, sft, tmp_path):
    adapter = save_random_adapter(tmp_path, sft.plan, sft.template, seed=0)
    parent = read_folder(Storage.at(adapter))
    cases = [(tiny_model, None), (adapter, parent), (adapter, None), (tiny_model, parent)]
    notes = [planned(*case, max_new_tokens=8)[1] for case in cases]
    assert ["nothing to learn" in note for note in notes] == [True, True, False, False]


def test_what_cannot_teach_is_refused_in_the_teachers_name(planned, tiny_model, sft, tmp_path):
    scorer = sft.plan.model_copy(update={"method": "reward_model"})
    save_random_adapter(tmp_path / "scorer", scorer, sft.template, seed=0)
    classifier = shutil.copytree(tiny_model, tmp_path / "classifier")
    classes = {"architectures": ["LlamaForSequenceClassification"]}
    edit(classifier / "config.json", lambda own: own.update(classes))
    for name, cause in [
        ("scorer", "is a reward model"),
        ("classifier", "is a reward model"),
        ("absent", "holds no adapter_model"),
        ("x" * 300, ""),
    ]:
        with pytest.raises(InputError, match=f"The teacher cannot be used.*{cause}"):
            planned(tmp_path / name)


def test_a_teacher_that_has_changed_is_refused_on_resuming(planned, sft, tmp_path):
    whole = sft.plan.model_copy(update={"parameterization": "full", "lora": None})
    savers = {
        "adapter": lambda at, n: save_random_adapter(at, sft.plan, sft.template, seed=n),
        "model": lambda at, n: save_random_model(at, whole, initializer_range=0.01 + n / 10),
    }
    for name, save in savers.items():
        save(folder := tmp_path / f"{name} run" / name, 0)
        pin, run = planned(folder.parent, max_new_tokens=8)[0].teacher, RunFolder(str(tmp_path))
        assert bool(TeacherFiles.of(pin, run).fetched().adapter) == (name == "adapter")
        save(folder, 1)
        with pytest.raises(ModelError, match="changed"):
            TeacherFiles.of(pin, run).fetched()
