"""Another trainer's config gives a recipe that means the same, and an account of every key."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.main import get_command

from millpond.cli.app import app
from millpond_platform.spec.recipe_input import build_recipe
from millpond_platform.spec.schedule import Schedule
from millpond_platform.spec.settings import SETTINGS

COMMANDS = get_command(app).commands
AXOLOTL = "base_model: acme/m\nlearning_rate: 1e-4\ndatasets: [{path: acme/chats}]\n"
FACTORY = "model_name_or_path: acme/m\ndataset: acme/chats\ndataset_dir: ONLINE\n"
TRL = "model_name_or_path: acme/m\ndataset_name: acme/chats\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def imported(millpond):
    """Imports a config, loads its recipe and parses its command."""

    def call(text, *flags, name="config.yaml"):
        Path(name).write_bytes(text.encode())
        status, out, _ = millpond("import", name, "--json", *flags)
        said = json.loads(out)
        assert status == 0, said
        recipe = build_recipe(file := Path(said["recipeFile"]), {}, print, is_check=True)
        words = shlex.split(said["command"])
        verb, *rest = words[words.index("millpond") + 1 :]
        written, document = file.read_text(), recipe.model_dump(mode="json")
        file.unlink()
        return SimpleNamespace(
            said=said,
            written=written,
            recipe=recipe,
            settings={name: one.value_in(document) for name, one in SETTINGS.items()}
            | {"replies_only": recipe.dataset.completion_only},
            given=COMMANDS[verb].make_context(verb, rest).params,
            status={one["key"]: one["status"] for one in said["keys"]},
        )

    return call


def sources(given):
    return [str(one) for one in given]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            AXOLOTL,
            {"full": True, "epochs": 1, "batch_size": 1, "lr_schedule": "cosine", "seed": 42}
            | {"warmup_ratio": 0.03, "max_length": 512, "replies_only": True, "lr": 1e-4},
        ),
        (
            FACTORY,
            {"full": False, "rank": 8, "alpha": 16, "lr": 5e-5, "epochs": 3, "batch_size": 8}
            | {"warmup_ratio": 0, "max_length": 2048, "target_modules": ["all-linear"]},
        ),
        (
            TRL + "use_peft: true",
            {"rank": 16, "alpha": 32, "dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}
            | {"lr": 2e-5, "max_length": 1024, "replies_only": False},
        ),
        (TRL + "assistant_only_loss: true\nuse_peft: no", {"replies_only": True, "full": True}),
        (TRL + "num_processes: 4\nmax_length: null", {"batch_size": 32, "max_length": 32_768}),
        (TRL + "lr_scheduler_type: constant\nwarmup_ratio: 0.1", {"warmup_ratio": 0}),
        (TRL + "warmup_steps: 0.2\nwarmup_ratio: 0.1", {"warmup_ratio": 0.2}),
        (TRL + "eval_steps: 5", {"eval_every": None}),
        (TRL + "eval_steps: 0.25\neval_strategy: steps\nmax_steps: 10", {"eval_every": 3}),
        (
            TRL + "beta: 0.2\nloss_type: [ipo, sft]\nloss_weights: [2, 1]\nuse_peft: true",
            {"method": "dpo", "beta": 0.2, "dpo_loss": "ipo", "sft_weight": 0.5, "dropout": 0},
        ),
        (TRL + "desirable_weight: 2", {"method": "kto", "desirable_weight": 2, "lr": 1e-6}),
        (TRL + "lora_task_type: SEQ_CLS", {"method": "reward_model", "lr": 1e-4}),
        (
            TRL + "num_generations: 4\ngradient_accumulation_steps: 3\nbeta: 0.04\n"
            "num_iterations: 2\nimportance_sampling_level: sequence",
            {"method": "grpo", "batch_size": 6, "grad_accum": 1, "group_size": 4, "kl": 0.04}
            | {"grpo_loss": "gspo", "clip_range": 0.2},
        ),
        (
            FACTORY + "stage: dpo\npref_loss: hinge\npref_ftx: 0.1\nquantization_bit: 4",
            {"method": "dpo", "dpo_loss": "hinge", "sft_weight": 0.1, "quantize": "nf4"},
        ),
        (FACTORY + "stage: kto\nkto_rejected_weight: 2", {"undesirable_weight": 2}),
        (FACTORY + "stage: rm\nfinetuning_type: full", {"method": "reward_model", "full": True}),
        (
            FACTORY + "train_on_prompt: true\nlora_target: q_proj, o_proj\nearly_stopping_steps: 2",
            {"replies_only": False, "target_modules": ["q_proj", "o_proj"], "early_stopping": 2},
        ),
        (AXOLOTL + "rl: ipo\nrl_beta: 0.3", {"method": "dpo", "dpo_loss": "ipo", "beta": 0.3}),
        (
            TRL + "early_stopping_patience: 2\nload_best_model_at_end: false",
            {"early_stopping": 2, "publish": "last"},
        ),
        (AXOLOTL + "reward_model: true", {"method": "reward_model"}),
        (AXOLOTL + "micro_batch_size: 2\nbatch_size: 8", {"batch_size": 2, "grad_accum": 4}),
        (
            AXOLOTL + "adapter: lora\nlora_target_modules: 'model.layers.\\d+.mlp.(up|down)_proj'",
            {"target_modules": ["up_proj", "down_proj"]},
        ),
        (
            AXOLOTL + "adapter: lora\ntokens: ['<a,b>']\nlora_modules_to_save: [lm_head]",
            {"add_tokens": ["<a,b>"], "train_head": True, "train_embeddings": False},
        ),
    ],
)
def test_a_recipe_means_what_the_config_does(imported, config, expected):
    settings = imported(config).settings
    assert {name: settings[name] for name in expected} == expected


def test_the_defaults_are_those_of_the_installed_trl(imported):
    from trl import DPOConfig, GRPOConfig, KTOConfig, ModelConfig, RewardConfig, SFTConfig

    kinds = {"sft": SFTConfig, "dpo": DPOConfig, "kto": KTOConfig, "grpo": GRPOConfig}
    names = {"lr": "learning_rate", "epochs": "num_train_epochs", "warmup_ratio": "warmup_steps"}
    names |= {"lr_schedule": "lr_scheduler_type", "max_new_tokens": "max_completion_length"}
    names |= {"group_size": "num_generations"}
    names |= {name: name for name in ("seed", "max_length", "max_grad_norm", "weight_decay")}
    for method, kind in (kinds | {"reward_model": RewardConfig}).items():
        ours = imported(TRL + "use_peft: true", "--method", method).settings
        theirs = {name: getattr(kind, key) for name, key in names.items() if hasattr(kind, key)}
        theirs |= {"rank": ModelConfig.lora_r, "alpha": ModelConfig.lora_alpha}
        assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("warmup", [1, 7, 100, 200])
def test_max_steps_outlasts_the_epochs_and_fixes_the_warm_up(imported, warmup):
    recipe = imported(TRL + f"num_train_epochs: 1\nmax_steps: 300\nwarmup_steps: {warmup}").recipe
    schedule = Schedule(40, recipe.optimizer, recipe.millpond.optimizer_options)
    assert schedule.steps == 300
    assert max(range(1, 301), key=schedule.learning_rate) == warmup


def test_every_key_is_accounted_for(imported, millpond):
    config = """\ufeffbase_model: acme/m\r
shared: &usual {type: chat_template, field_messages: dialog}
datasets:
  - {<<: *usual, path: acme/chats, name: main, revision: v1, split: "train[:20%]", shards: 2}
  - {path: "it's here.jsonl", type: mine.transform}
test_datasets: [{path: json, data_files: [held.jsonl], split: train}]
adapter: qlora
load_in_4bit: yes
load_in_8bit: false
lora_r: 512
learning_rate: "2e-4"
sample_packing: true
gradient_checkpointing: true
peft_use_dora: true
comet_api_key: hunter2
lerning_rate: false
wandb_project: a $(b)
wandb_entity:
hub_model_id: acme/tuned
output_dir: my run
"""
    found = imported(config, "--gpus", 2)
    by_status = {
        "translated": "base_model adapter load_in_4bit learning_rate wandb_project hub_model_id "
        "output_dir datasets[0].path datasets[0].name datasets[0].revision datasets[1].path "
        "datasets[0].field_messages test_datasets[0].path test_datasets[0].data_files",
        "approximated": "sample_packing datasets[0].split",
        "not_needed": "load_in_8bit gradient_checkpointing wandb_entity datasets[0].type "
        "test_datasets[0].split",
        "no_equivalent": "shared lora_r peft_use_dora comet_api_key lerning_rate "
        "datasets[0].shards datasets[1].type",
    }
    assert found.status == {key: one for one, keys in by_status.items() for key in keys.split()}
    assert (found.settings["lr"], found.settings["batch_size"]) == (2e-4, 2)
    assert sources(found.given["data"]) == [
        "hf://datasets/acme/chats@v1#config=main,split=train,weight=0.2,completion=dialog",
        "it's here.jsonl",
    ]
    assert (sources(found.given["held_out"]), found.given["out"]) == (["held.jsonl"], "my run")
    assert found.said["command"].startswith("WANDB_PROJECT='a $(b)' millpond train ")
    assert (found.given["wandb"], found.given["mlflow"]) == (True, False)
    assert found.said["exportCommand"] == "millpond export 'my run' --push acme/tuned"
    assert "# peft_use_dora (no equivalent)" in found.written

    printed = millpond("import", "config.yaml")[1]
    assert [key for key in found.status if key not in printed] == []
    assert "hunter2" not in printed + found.written + str(found.said)


def test_llama_factorys_datasets_are_looked_up_and_can_be_read(imported, check):
    Path("data").mkdir()
    rows = [{"ask": f"What is {n} + 1?", "say": str(n + 1)} for n in range(9)]
    Path("data/sums.json").write_text(json.dumps(rows))
    info = {
        "sums": {"file_name": "sums.json", "columns": {"prompt": "ask", "response": "say"}},
        "far": {"hf_hub_url": "acme/far", "subset": "en", "columns": {"images": "pictures"}},
    }
    Path("data/dataset_info.json").write_text(json.dumps(info))
    found = imported("model_name_or_path: acme/m\ndataset: sums, far\nmax_samples: 4")
    near, far = sources(found.given["data"])
    assert far == "hf://datasets/acme/far#config=en,split=train,rows=4"
    assert found.status["dataset_info.json: far.columns.images"] == "no_equivalent"
    checked = check(near)
    assert (checked["exit"], [one["rows"] for one in checked["sources"]]) == (0, [4])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("{field_output: answer}", "#prompt=instruction,completion=answer"),
        ("{field_instruction: ask}", "#prompt=ask,completion=output"),
        ("completion", "#completion=text"),
        ("completion, field: body", "#completion=body"),
    ],
)
def test_a_type_names_both_columns_or_else_plain_text(imported, kind, shape):
    found = imported(f"base_model: acme/m\ndatasets: [{{path: acme/rows, type: {kind}}}]")
    assert sources(found.given["data"]) == [f"hf://datasets/acme/rows{shape}"]


def test_a_slice_of_the_training_data_is_not_held_out_whole(imported):
    found = imported(
        AXOLOTL + "test_datasets: [{path: acme/chats, split: 'train[90%:]'}, "
        "{path: acme/chats, split: 'test[:9]'}]"
    )
    assert sources(found.given["held_out"]) == ["hf://datasets/acme/chats#split=test,rows=9"]
    assert found.status["test_datasets[0].split"] == "approximated"
    found = imported(TRL + "eval_strategy: epoch\ndataset_test_split: 'train[-5%:]'")
    assert not found.given["held_out"]


@pytest.mark.parametrize(
    ("pace", "status"), [("eval_steps: 9", "translated"), ("evals_per_epoch: 1", "approximated")]
)
def test_a_patience_means_the_same_only_at_the_same_pace(imported, pace, status):
    found = imported(AXOLOTL + f"early_stopping_patience: 2\n{pace}")
    assert found.status["early_stopping_patience"] == status


def test_rewards_and_a_parent_go_in_the_command(imported):
    found = imported(
        AXOLOTL + "rl: grpo\nsequence_len: 100\nmicro_batch_size: 8\ntrl: {max_completion_length: "
        "20, reward_funcs: [my.rewards.short, built_in], reward_weights: [0.5, 1], top_k: 5}",
        *("--max-usd", 3),
    )
    assert [*found.given["reward"]] == [f"{Path('my/rewards.py')}:short=0.5", "FILE.py:built_in"]
    assert (found.status["trl.reward_funcs"], found.status["trl.top_k"]) == ("no_equivalent",) * 2
    assert (found.given["max_usd"], found.settings["max_length"]) == (3, 120)

    Path("old").mkdir()
    own = {"r": 4, "lora_alpha": 6, "target_modules": ["k_proj"]}
    Path("old/adapter_config.json").write_text(json.dumps(own))
    found = imported(FACTORY + "adapter_name_or_path: old\nlora_rank: 32")
    assert (found.given["parent"], found.status["lora_rank"]) == ("old", "not_needed")
    assert [found.settings[name] for name in ("adapter_mode", "rank", "alpha")] == ["shared", 4, 6]


@pytest.mark.parametrize(
    ("name", "config", "expected", "differing"),
    [
        (
            "a.yaml",
            TRL + "teacher_model_name_or_path: acme/big\nteacher_model_revision: v2\nbeta: 0",
            {"method": "opd", "teacher": "acme/big@v2", "divergence": 0, "group_size": 1},
            set(),
        ),
        (
            "gkd.yaml",
            TRL + "teacher_model_name_or_path: acme/big\nlmbda: 0.5\nseq_kd: false",
            {"method": "opd", "divergence": 0.5, "temperature": 0.9, "max_new_tokens": 128},
            {"lmbda"},
        ),
        (
            "sdft.yaml",
            TRL + "num_generations: 4\ndistillation_alpha: 1\ndistillation_mode: full_logits",
            {"method": "sdft", "batch_size": 2, "divergence": 1, "teacher_rate": 0, "top_k": 0},
            set(),
        ),
        (
            "a.yaml",
            TRL + "reward_funcs: [my.right]\ndistillation_mode: topk_logits\ndistillation_topk: 20",
            {"method": "sdpo", "top_k": 20, "teacher_rate": 0.05, "success_reward": 1},
            {"distillation_topk"},
        ),
        (
            "ppo.yaml",
            TRL + "kl_coef: 0\nlam: 1\nnum_mini_batches: 2\ntotal_episodes: 81",
            {"kl": 0, "gae_lambda": 1, "iterations": 4, "minibatch_size": 4, "max_steps": 11},
            {"num_mini_batches", "total_episodes"},
        ),
        (
            "a.yaml",
            FACTORY + "stage: ppo\nreward_model: rm\nppo_buffer_size: 3\nmax_new_tokens: 64",
            {"method": "ppo", "minibatch_size": 8, "grad_accum": 3, "max_length": 2_048 + 64},
            {"reward_model"},
        ),
    ],
)
def test_distillation_and_ppo_mean_the_same(imported, name, config, expected, differing):
    found = imported(config, name=name)
    assert {key: found.settings[key] for key in expected} == expected
    alike = ("translated", "not_needed")
    assert {key for key, status in found.status.items() if status not in alike} == differing


def test_the_light_client_gets_a_command_that_it_has(imported, monkeypatch):
    monkeypatch.setattr("millpond.cli.import_config.is_light_client", lambda: True)
    assert imported(TRL + "report_to: wandb").said["command"].startswith("millpond estimate ")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AXOLOTL + "rl: orpo", "rl asks for orpo"),
        (FACTORY + "finetuning_type: freeze", "asks for freeze"),
        (FACTORY + "do_train: false", "trains nothing"),
        (AXOLOTL + "learning_rate: 2e-4", 'duplicate key "learning_rate"'),
        (TRL + "learning_rate: 1,5e-4", "learning_rate should be a number"),
        (TRL + "learning_rate: .nan", "learning_rate should be a number"),
        (TRL + "max_steps: true", "max_steps should be a whole number"),
        (TRL + "reward_funcs: [a.b]\nreward_weights: [1, 2]", "a list of 1 numbers"),
        (TRL + "loop: &loop [*loop]", "over 10,000 values"),
        (TRL + "run: !!python/object/apply:os.getcwd []", "not valid JSON or YAML"),
        ("lora: {rank: 8}", "has neither"),
        ("", "holds no config"),
    ],
)
def test_a_bad_config_is_refused_and_writes_nothing(millpond, config, cause):
    Path("config.yaml").write_text(config)
    status, out, _ = millpond("import", "config.yaml", "--json")
    assert (status, cause in json.loads(out)["error"]["message"]) == (2, True)
    assert [*map(str, Path().iterdir())] == ["config.yaml"]


def test_no_file_is_overwritten(millpond):
    Path("config.yaml").write_text(TRL)
    assert millpond("import", "config.yaml", "--out", "config.yaml")[0] == 2
    assert Path("config.yaml").read_text() == TRL
