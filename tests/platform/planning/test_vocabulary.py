"""What `--add-tokens`, `--train-embeddings`, `--train-head` and such parents make of a plan."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load, save_file
from transformers import AutoTokenizer

from millpond_platform.chat.tokenizer import chat_tokenizer
from millpond_platform.common.errors import DataError, ParentError, RecipeError
from millpond_platform.common.progress import Observer
from millpond_platform.models.files import find_model
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.planning.memory import Largest, MemoryModel
from millpond_platform.planning.prepare import make_plan
from millpond_platform.planning.vocabulary_sizes import sizes_of
from millpond_platform.runs.tokenizer_files import copy_tokenizer
from support.rows import assistant, chat, user, write_jsonl
from support.runs import prepare
from support.tokenizers import build_tokenizer

SIZE = 390  # of the tiny model's tokenizer; its matrices have 512 rows
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def with_reserved(folder, model):
    """A copy whose tokenizer has a spare special token, and the files that makers publish."""
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|spare|>"]})
    tokenizer.save_pretrained(folder)
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    listed = {number: one.__getstate__() for number, one in tokenizer.added_tokens_decoder.items()}
    file.write_text(json.dumps(config | {"added_tokens_decoder": listed}))
    (folder / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<|spare|>"]}')
    return folder


def parent_with(folder, weights, tokenizer=None, **config):
    folder.mkdir()
    lora = {"lora_A.weight": (2, 32), "lora_B.weight": (32, 2)}
    shapes = {
        f"model.layers.0.self_attn.q_proj.{name}": one for name, one in lora.items()
    } | weights
    tensors = {f"base_model.model.{name}": np.ones(one, np.float32) for name, one in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, **config}))
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


def test_the_data_is_cut_by_the_new_tokens_and_other_plans_are_as_they_were(tiny_model, sums):
    plain = prepare(tiny_model, sums)[1].plan
    adding = prepare(tiny_model, sums, add_tokens="What is, Add the,What is")[1]
    assert [(one.id, one.content) for one in adding.plan.added_tokens] == [
        (SIZE, "What is"),
        (SIZE + 1, "Add the"),
    ]
    assert adding.plan.train.tokens < plain.train.tokens
    assert (plain.format, adding.plan.format) == ("millpond.plan.v1", "millpond.plan.v2")
    assert "vocabulary" not in plain.model_dump()
    assert prepare(tiny_model, sums)[1].plan == plain


def test_a_reserved_token_becomes_text_and_a_control_token_stays_one(tiny_model, tmp_path):
    model = with_reserved(tmp_path / "model", tiny_model)
    data = write_jsonl(tmp_path / "a.jsonl", [chat(user(n), assistant("<|spare|>")) for n in "ab"])
    with pytest.raises(DataError, match="No row can be trained"):
        prepare(model, data)
    checked, made = prepare(model, data, add_tokens=["<|spare|>", "<|im_end|>", "a", "<new>"])
    own = checked.tokenizer.tokenizer
    ids = own.convert_tokens_to_ids(["<|spare|>", "<|im_end|>", "a", "<new>"])
    assert made.plan.vocabulary.ids == tuple(sorted(ids))
    own.save_pretrained(tmp_path / "shipped")
    copy_tokenizer(model, tmp_path / "shipped", made.plan.added_tokens, is_merged=False)
    for tokenizer in (own, AutoTokenizer.from_pretrained(tmp_path / "shipped")):
        assert tokenizer("<|spare|><|im_end|>a<new>").input_ids == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == "<|spare|>a<new>"


def test_the_new_end_of_a_borrowed_templates_turn_is_the_stop_token(tmp_path):
    build_tokenizer("llama3").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    files, template = find_model(str(tmp_path)), build_tokenizer().chat_template
    new = ["<|im_start|>", "<|im_end|>"]
    made = chat_tokenizer(files, files, template, {}, has_reasoning=False, new_tokens=new)
    assert made.stop_ids()[0] == made.added[1].id == len(made.tokenizer) - 1


def test_check_names_a_token_that_the_data_lacks(millpond, tiny_model, sums):
    status, *said = millpond("check", sums, "--model", tiny_model, "--add-tokens", "What is,<x>")
    assert status == 0
    assert "never holds 1 added token" in (text := " ".join("".join(said).split()))
    assert "cannot learn: '<x>'." in text


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"add_tokens": "<a>,,<b>"}, "empty"),
        ({"add_tokens": ["x" * 201]}, "200"),
        ({"add_tokens": "<é>"}, "would come back as"),
        ({"add_tokens": "<a>", "target_modules": "lm_head"}, "--train-head trains all"),
        ({"train_head": True, "full": True}, "--train-head is for LoRA"),
        ({"train_head": True, "method": "reward_model"}, "no effect under --method"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, said, tiny_model, sums):
    with pytest.raises(RecipeError, match=said):
        prepare(tiny_model, sums, **flags)


def test_a_second_table_of_embeddings_is_not_grown(tiny_model, sums):
    checked, _ = prepare(tiny_model, sums, add_tokens="<a>")
    full = replace(checked.shape.head, outputs=SIZE)
    shape = replace(checked.shape, has_layer_embeddings=True)
    assert not make_plan(replace(checked, shape=shape), observer=Observer()).plan.vocabulary.grows
    with pytest.raises(RecipeError, match="reserved ones"):
        make_plan(replace(checked, shape=replace(shape, head=full)), observer=Observer())


def test_the_memory_model_counts_what_is_trained(tiny_model, sums):
    def sized(**flags):
        checked, made = prepare(tiny_model, sums, **flags)
        model = MemoryModel(made.plan, checked.shape, "cuda", 2, frozenset(FastPath), 1)
        peak = model.peak_bytes(zero=2, checkpointing=False, largest=Largest(64, 0, 0))
        return sizes_of(made.plan, checked.shape).trained, peak

    plain, rows, whole = sized(), sized(add_tokens="<a>,<b>"), sized(train_head=True)
    assert (plain[0], rows[0], whole[0]) == (0, 2 * 2 * 32, 512 * 32)
    for weights, peak in (rows, whole):  # at least a master, two moments and a gradient
        assert peak - plain[1] >= 16 * weights


@pytest.mark.parametrize("rows", [SIZE + 1, 576])
def test_a_parents_resized_matrix_and_new_end_token_are_taken_over(
    rows, tiny_model, sums, tmp_path
):
    (tokenizer := build_tokenizer()).add_special_tokens({"eos_token": "<|end|>"})
    saved = {f"{EMBEDDING}.weight": (rows, 32), f"{HEAD}.weight": (rows, 32)}
    parent = parent_with(tmp_path / "parent", saved, tokenizer, modules_to_save=["embed_tokens"])
    checked, made = prepare(tiny_model, sums, after=parent)
    vocabulary, start = made.plan.vocabulary, load(made.parent)
    assert (vocabulary.whole, vocabulary.by_rows, vocabulary.size) == ((EMBEDDING,), (HEAD,), 512)
    assert len(start[f"base_model.model.{EMBEDDING}.weight"]) == min(rows, 512)
    assert start[f"base_model.model.{HEAD}.token_ids"].tolist() == [SIZE]
    assert checked.tokenizer.tokenizer.eos_token_id == SIZE


@pytest.mark.parametrize(
    ("weights", "said"),
    [
        ({f"{EMBEDDING}.weight": (600, 32)}, "Save the tokenizer"),
        ({f"{EMBEDDING}.weight": (512, 16)}, "does not fit"),
        ({f"{EMBEDDING}.lora_embedding_A": (2, 512)}, "does not fit"),
        (
            {"model.layers.0.mlp.up_proj.weight": (64, 32)},
            "only the embeddings, the head and norms",
        ),
        ({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": (1, 32)}, "cannot be read"),
    ],
)
def test_a_parent_with_other_weights_is_refused(weights, said, tiny_model, sums, tmp_path):
    parent = parent_with(tmp_path / "parent", weights, modules_to_save=["embed_tokens", "up_proj"])
    with pytest.raises(ParentError, match=said):
        prepare(tiny_model, sums, after=parent)
