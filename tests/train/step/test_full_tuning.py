"""Every weight's gradient by the fast paths, against plain transformers."""

import pytest
import torch

from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS, SOFTMAX_ROWS, FastPath
from millpond_platform.spec.targets import BUCKET_HEAD, SCORE_HEAD
from millpond_train.step import block_parts, loss
from millpond_train.step.model import StepModel
from millpond_train.step.probe import drop_wrong_paths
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


@pytest.mark.parametrize(
    ("architecture", "paths"),
    [
        ("qwen2", LLAMA_PATHS),  # biases, and a head that is tied
        ("qwen3", LLAMA_PATHS),  # norms of the queries and keys
        ("gemma2", LLAMA_PATHS),  # capped logits, and norms that add one to their weight
        ("gemma4_text", LLAMA_PATHS),  # a norm with no weight, and per-layer embeddings
        ("phi3", LLAMA_PATHS),  # projections that are stored joined
        ("cohere", COMMON_PATHS),  # scaled logits
        ("gpt_oss", COMMON_PATHS),  # experts, and attention sinks
    ],
)
def test_all_weights_get_the_plain_gradients_of_any_loss(
    architecture, paths, device, dtype, tmp_path, monkeypatch
):
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, device.type, 9)
    monkeypatch.setitem(SOFTMAX_ROWS, device.type, 4)
    whole, examples = load_whole(tmp_path, device, architecture, dtype), examples_under_one_prefix()
    weights, weighted = any_loss(examples)
    expected, model = plain(whole, examples, weighted), StepModel(whole, paths)
    assert drop_wrong_paths(model, model, device) == {}
    for budget in (4096, 24):
        assert_same(fast(model, examples, device, budget, weights), expected)


def norm_grads_with(of_weight, rightly=block_parts._norm_grads):
    def stand_in(*given):
        of_input, right = rightly(*given)
        return of_input, of_weight(right)

    return stand_in


@pytest.mark.parametrize(
    ("module", "name", "stand_in", "path"),
    [
        (block_parts, "_norm_grads", norm_grads_with(lambda _: None), FastPath.FUSED_BLOCK),
        (block_parts, "_norm_grads", norm_grads_with(torch.zeros_like), FastPath.FUSED_BLOCK),
        (loss, "_TrainedHead", loss._FrozenHead, FastPath.CHUNKED_LOSS),
    ],
)
def test_the_probe_drops_a_path_that_leaves_a_weight_without_its_gradient(
    module, name, stand_in, path, device, dtype, tmp_path, monkeypatch
):
    model = StepModel(load_whole(tmp_path, device, "llama", dtype), LLAMA_PATHS)
    monkeypatch.setattr(module, name, stand_in)
    dropped = drop_wrong_paths(model, model, device)
    assert (list(dropped), "gradient" in dropped[path]) == ([path], True)


def test_the_probe_sees_through_a_reward_head_that_starts_at_zero(
    device, dtype, tmp_path, monkeypatch
):
    whole = load_whole(tmp_path, device, "llama", dtype)
    model = StepModel(whole, LLAMA_PATHS, [SCORE_HEAD, BUCKET_HEAD])
    assert drop_wrong_paths(model, model, device) == {}
    assert not any(weight.any() for weight in model.heads.parameters())
    monkeypatch.setattr(block_parts, "_norm_grads", norm_grads_with(torch.zeros_like))
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.FUSED_BLOCK]
