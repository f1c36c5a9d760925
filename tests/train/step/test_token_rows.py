"""Trained rows of the embeddings and the head, against PEFT's own trainable tokens."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS, FastPath
from millpond_train.step import loss
from millpond_train.step.model import StepModel
from millpond_train.step.probe import drop_wrong_paths
from millpond_train.step.token_rows import add_rows
from support.steps import (
    COMMON_PATHS,
    LLAMA_PATHS,
    any_loss,
    assert_same,
    examples_under_one_prefix,
    fast,
    load_whole,
    plain,
)

EXAMPLES = examples_under_one_prefix()
# In the stem, on both sides of a fork, on one side of another, and in no example.
IDS = sorted(
    {int(EXAMPLES[row].tokens[at]) for row, at in [(0, 3), (0, 12), (4, 12), (3, 21)]} | {511}
)
for example in EXAMPLES:
    example.trained[1:] = True


def own_and_pefts(base):
    """The same model twice, with the same random rows."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    is_tied = layers[0].weight is layers[1].weight
    names = ["embed_tokens"] if is_tied else ["embed_tokens", "lm_head"]
    lora = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False}
    both = []
    for model, indices in [(deepcopy(base), dict.fromkeys(names, IDS)), (base, None)]:
        torch.manual_seed(0)
        config = LoraConfig(trainable_token_indices=indices, **lora)
        both.append(get_peft_model(model, config, autocast_adapter_dtype=False).eval())
    pefts, own = both
    rows = [one for name, one in pefts.named_parameters() if "trainable_tokens_delta" in name]
    copies = [torch.nn.Parameter(one.data.normal_(std=0.2).clone()) for one in rows]
    for layer, values in zip(layers, [copies[0], copies[-1]], strict=True):
        add_rows(layer, IDS, values)
    return own, pefts


@pytest.mark.parametrize(
    ("architecture", "paths"),
    [
        ("llama", LLAMA_PATHS),
        ("llama", frozenset()),
        ("gemma2", LLAMA_PATHS),  # scaled embeddings, a tied head and capped logits
        ("cohere", COMMON_PATHS),  # scaled logits
    ],
)
def test_the_rows_get_pefts_gradients_of_any_loss(
    architecture, paths, device, dtype, tmp_path, monkeypatch
):
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, device.type, 9)
    own, pefts = own_and_pefts(load_whole(tmp_path, device, architecture, dtype))
    weights, weighted = any_loss(EXAMPLES)
    expected, model = plain(pefts, EXAMPLES, weighted), StepModel(own, paths)
    for gradients in filter(None, (expected.gradients, expected.gradients.exact)):
        for name in [name for name in gradients if ".token_adapter." in name]:
            gradients[name.partition(".token_adapter.")[0] + ".own_rows"] = gradients.pop(name)
    assert drop_wrong_paths(model, model, device) == {}
    for budget in (4096, 24) if paths else (4096,):
        assert_same(fast(model, EXAMPLES, device, budget, weights), expected)


def test_the_probe_finds_a_loss_that_forgets_the_rows_at_forks(device, tmp_path, monkeypatch):
    monkeypatch.setattr(loss._Loss, "moved_at_forks", lambda *_: 0.0)
    model = StepModel(own_and_pefts(load_whole(tmp_path, device, "llama"))[0], LLAMA_PATHS)
    assert "gradients" in drop_wrong_paths(model, model, device)[FastPath.FOREST]
