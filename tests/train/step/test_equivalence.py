"""The fast paths against plain transformers + PEFT, on a GPU too where there is one."""

import gc
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch

from millpond_platform.models.architecture import read_shape
from millpond_platform.models.layout import empty_model, linear_layers
from millpond_platform.packing.fast_paths import (
    BLOCK_QUERIES,
    LOGIT_CHUNK_ROWS,
    SOFTMAX_ROWS,
    FastPath,
    usable,
)
from millpond_platform.packing.forest import Example, Segment, pack
from millpond_train.step import attention, path_attention, projection
from millpond_train.step.batch import forest_of, to_device
from millpond_train.step.lora import add_adapter, add_parent, lora_config
from millpond_train.step.model import StepModel
from millpond_train.step.probe import drop_wrong_paths
from support.families import build_family
from support.models import build_model
from support.oracle import log_probs, mean_loss
from support.steps import (
    COMMON_PATHS,
    LLAMA_PATHS,
    assert_same,
    examples_under_one_prefix,
    fast,
    forking_examples,
    plain,
)

FUSED_ARCHITECTURES = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gemma4_text", "phi3")
]
FOREST_ARCHITECTURES = [*FUSED_ARCHITECTURES, "gpt2", "granite", "cohere", "gpt_oss"]


@pytest.mark.parametrize("architecture", FOREST_ARCHITECTURES)
def test_the_forest_gives_the_plain_loss_and_gradients(
    architecture, load, device, tmp_path, monkeypatch
):
    # Small enough that these short examples span several blocks and chunks.
    monkeypatch.setitem(BLOCK_QUERIES, device.type, 4)
    monkeypatch.setattr(path_attention, "KEPT_ATTENTION_KEYS", 8)
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, device.type, 9)
    monkeypatch.setitem(SOFTMAX_ROWS, device.type, 4)
    adapted, examples = load(architecture), forking_examples()
    expected, under_a_stem = plain(adapted, examples), plain(adapted, examples_under_one_prefix())

    shape = read_shape(architecture, tmp_path)
    assert shape.forest_obstacle is None
    assert shape.has_fusable_blocks == (architecture in FUSED_ARCHITECTURES)
    model = StepModel(adapted, LLAMA_PATHS if shape.has_fusable_blocks else COMMON_PATHS)
    assert drop_wrong_paths(model, model, device) == {}
    for budget in (4096, 40, 1):
        assert_same(fast(model, examples, device, budget), expected)
    assert_same(fast(model, examples_under_one_prefix(), device, 24), under_a_stem)


_SCALED_BY_POSITION = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 4,
    "llama_4_scaling_beta": 0.5,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma 4 unified", {"use_bidirectional_attention": "vision"}),
        ("Gemma 4", {}),
        ("Ministral 3", {"rope_parameters": _SCALED_BY_POSITION, "max_position_embeddings": 64}),
        ("GLM-4.7-Flash", {"v_head_dim": 24}),
    ],
    ids=["a mask by place in the row", "shared keys", "scaled queries", "wider values"],
)
def test_a_stem_that_is_longer_than_its_followers(family, changes, device, dtype):
    adapted = add_adapter(
        build_family(family, **changes).to(device, dtype),
        rank=4,
        alpha=8,
        dropout=0,
        targets=["o_proj"],
        seed=1,
    )
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    rows = [np.array([*range(1, 21), *[token] * 4], np.int32) for token in (30, 40, 50)]
    examples = [Example(row, np.arange(len(row)) > 0) for row in rows]
    [[stem, *followers]] = pack(examples, budget=24, stems=True)
    assert stem.tokens.size > max(follower.tokens.size for follower in followers)
    expected = plain(adapted.eval(), examples)
    model = StepModel(adapted, COMMON_PATHS)
    model.checkpoint_activations()
    assert_same(fast(model, examples, device, 24), expected)


@pytest.mark.parametrize("missing", sorted(LLAMA_PATHS))
def test_the_other_paths_are_right_without_each(missing, load, device):
    adapted, examples = load("qwen3"), examples_under_one_prefix()
    expected = plain(adapted, examples)
    assert_same(fast(StepModel(adapted, LLAMA_PATHS - {missing}), examples, device, 24), expected)


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["down_proj"], ["o_proj", "up_proj"]], ids=str
)
def test_a_fused_block_with_only_some_layers_adapted(targets, load, device):
    adapted = load("llama", targets=targets, attention_bias=True, mlp_bias=True)
    examples = examples_under_one_prefix()
    expected = plain(adapted, examples)
    assert_same(fast(StepModel(adapted, LLAMA_PATHS), examples, device, 24), expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma 4", {"use_double_wide_mlp": True}),
        ("Gemma 4 unified", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("Phi-4", {"partial_rotary_factor": 0.5}),
    ],
    ids=["shared keys and per-layer embeddings", "keys as values", "partial rotation"],
)
def test_a_fused_block_of_another_layout(family, changes, device, dtype):
    base = build_family(family, **changes).to(device, dtype)
    for name, values in base.state_dict().items():
        if "norm" in name or "layer_scalar" in name:
            values += 0.1 * torch.randn_like(values)
    targets = {name.rpartition(".")[2] for name in linear_layers(base)}
    adapted = add_adapter(base, rank=4, alpha=8, dropout=0, targets=sorted(targets), seed=1)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    examples = examples_under_one_prefix()
    expected, model = plain(adapted.eval(), examples), StepModel(adapted, LLAMA_PATHS)
    assert_same(fast(model, examples, device), expected)
    model.checkpoint_activations()
    assert_same(fast(model, examples, device, 24), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_stem_that_trains_nothing_still_gets_its_gradients(checkpointing, load, device):
    examples = [
        Example(one.tokens, one.trained & (np.arange(len(one.tokens)) > 12))
        for one in examples_under_one_prefix()
    ]
    [[stem, *followers]] = pack(examples, budget=24, stems=True)
    assert (stem.is_stem, len(stem.targets)) == (True, 0)
    assert len(followers) > 1
    adapted = load("llama")
    expected = plain(adapted, examples)
    model = StepModel(adapted, LLAMA_PATHS)
    if checkpointing:
        model.checkpoint_activations()
    assert_same(fast(model, examples, device, 24), expected)


@pytest.mark.parametrize(
    ("architecture", "paths"),
    [("llama", LLAMA_PATHS), ("gemma2", COMMON_PATHS), ("llama", [FastPath.FOREST]), ("llama", [])],
    ids=["fused", "capped logits", "whole logits", "padded rows"],
)
def test_any_weights_give_autograds_gradient(architecture, paths, load, device, monkeypatch):
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, device.type, 9)
    monkeypatch.setitem(SOFTMAX_ROWS, device.type, 4)
    random, trunk = np.random.default_rng(0), [*range(1, 15)]
    rows = [trunk + end for end in ([20, 21, 22], [30, 31], [20, 40, 41], [20, 50], [60, 61, 62])]
    examples = [Example(np.array(row, np.int32), np.arange(len(row)) > 9) for row in rows]
    # Two pairs, whose weights cancel along the trunk and at its fork, and a row of no weight.
    weights = [
        np.full(e.trained_count, w) for e, w in zip(examples, [1, -1, 3, -3, 0], strict=True)
    ]
    by_token = np.concatenate(weights) * 1e-2

    def check(weights):
        def weighted(model, examples):
            outputs = torch.cat([log_probs(model, example) for example in examples])
            return -(outputs * outputs.new_tensor(weights)).sum()

        adapted = load(architecture)
        expected, model = plain(adapted, examples, weighted), StepModel(adapted, paths)
        for budget in (4096, 18, 1):
            loss, found = fast(model, examples, device, budget, weights)
            # Beside a constant, since a loss whose terms cancel has no relative error to speak of.
            assert_same((loss + 3, found), (expected.loss + 3, expected.gradients))

    assert [batch.is_stem for batch in pack(examples, budget=18, stems=True)[0]][:3] == [1, 0, 0]
    check(by_token)
    check(random.normal(size=len(by_token)) / len(by_token))


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_frozen_parent_and_dropout_in_a_fused_block_equal_pefts_own(dropout, load, device):
    adapted = load("llama", dropout=dropout, targets=["q_proj", "v_proj", "o_proj", "down_proj"])
    trained = {name for name, weight in adapted.named_parameters() if weight.requires_grad}
    config = lora_config(
        empty_model(adapted.config), rank=3, alpha=3, targets=["q_proj", "up_proj", "down_proj"]
    )
    add_parent(adapted, config, {})
    for name, weight in adapted.named_parameters():
        if "lora_B.parent" in name:
            torch.nn.init.normal_(weight, std=0.1)
    model, results = StepModel(adapted, []), []
    # With every row of logits, the last block leaves out no token and so draws the same masks.
    for paths in ([], [FastPath.FUSED_LORA], LLAMA_PATHS - {FastPath.CHUNKED_LOSS}):
        model.use([FastPath.FOREST, *paths])
        torch.manual_seed(5)
        results.append(fast(model, forking_examples(), device))
        assert_same(results[-1], results[0])
    assert results[0].gradients.keys() == trained


def test_a_fused_block_keeps_less_for_the_backward_pass(load, device, monkeypatch):
    monkeypatch.setattr(path_attention, "KEPT_ATTENTION_KEYS", 0)
    model = StepModel(load("llama"), COMMON_PATHS)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def kept_bytes():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            fast(model, forking_examples(), device)
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}
        return sum(size for address, size in sizes.items() if address not in weights)

    before = kept_bytes()
    model.use(LLAMA_PATHS)
    assert kept_bytes() < 0.7 * before


def test_the_probe_catches_a_block_that_is_not_llamas(load, device):
    model = StepModel(load("granite", residual_multiplier=0.5), LLAMA_PATHS)
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.FUSED_BLOCK]


def new_adapter(architecture, device, dtype=torch.float32, **changes):
    """As a run starts with it: B is zero."""
    base = build_model(architecture, **changes).to(device, dtype)
    return add_adapter(base, rank=4, alpha=8, dropout=0, targets=["q_proj", "up_proj"], seed=1)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_catches_an_adapter_that_is_scaled_wrongly(kind, device, monkeypatch):
    model, make = StepModel(new_adapter("llama", device, kind), LLAMA_PATHS), projection._Adapter
    before = {name: weight.clone() for name, weight in model.trained_parameters().items()}
    assert drop_wrong_paths(model, model, device) == {}

    def ten_times(*, scale, **others):
        return make(scale=10 * scale, **others)

    monkeypatch.setattr(projection, "_Adapter", ten_times)
    assert list(drop_wrong_paths(model, model, device)) == ["fusedLora", "fusedBlock"]
    torch.testing.assert_close(model.trained_parameters(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_catches_a_wrong_gradient_under_a_right_loss(kind, device, monkeypatch):
    rightly = projection.Projection.trained_grads

    def halving_that_of_a(*given):
        return [grad if at % 2 else grad / 2 for at, grad in enumerate(rightly(*given))]

    monkeypatch.setattr(projection.Projection, "trained_grads", halving_that_of_a)
    model = StepModel(new_adapter("llama", device, kind), LLAMA_PATHS)
    assert "lora_A" in drop_wrong_paths(model, model, device)[FastPath.FUSED_LORA]


@pytest.mark.parametrize("magnifier", [{"value_gain": 1000}, {"temperature": 0.05}], ids=str)
def test_the_probe_is_not_misled_by_magnified_rounding(magnifier, device):
    model = StepModel(new_adapter("llama", device, torch.bfloat16), LLAMA_PATHS, **magnifier)
    assert drop_wrong_paths(model, model, device) == {}


def test_the_probe_is_not_misled_by_a_large_parent_and_leaves_it_as_it_was(device):
    adapted = new_adapter("llama", device, torch.bfloat16)
    targets = ["q_proj", "k_proj", "down_proj"]
    add_parent(
        adapted, lora_config(empty_model(adapted.config), rank=3, alpha=3, targets=targets), {}
    )
    for name, weight in adapted.named_parameters():
        if "lora_B.parent" in name:
            torch.nn.init.normal_(weight, std=30)
    model = StepModel(adapted, LLAMA_PATHS)
    before = deepcopy(model.state_dict())
    assert drop_wrong_paths(model, model, device) == {}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text"])
def test_the_probe_crosses_a_window_however_long(architecture, device, monkeypatch):
    model = StepModel(new_adapter(architecture, device, sliding_window=1024), [FastPath.FOREST])
    assert drop_wrong_paths(model, model, device) == {}
    monkeypatch.setattr(attention, "Window", lambda size, is_chunked: None)
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.FOREST]
    sizes = {getattr(one, "sliding_window", None) for one in [*model.modules(), model.base.config]}
    assert sizes - {None} == {1024}


@pytest.mark.parametrize("paths", [[], *([path] for path in FastPath if usable([path]))], ids=str)
def test_each_fast_path_is_right_alone(paths, load, device):
    adapted, examples = load("gemma2"), forking_examples()
    expected = plain(adapted, examples)
    assert_same(fast(StepModel(adapted, paths), examples, device), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_the_route_through_attention_kernels(architecture, load, device, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *heads: True)
    adapted, examples = load(architecture), forking_examples()
    expected = plain(adapted, examples)
    for budget in (4096, 8):
        assert_same(fast(StepModel(adapted, COMMON_PATHS), examples, device, budget), expected)


@pytest.mark.parametrize("architecture", ["lfm2", "bloom"])
def test_an_architecture_that_cannot_follow_a_forest_falls_back(
    architecture, load, device, tmp_path
):
    adapted, examples = load(architecture), forking_examples()
    expected = plain(adapted, examples)
    assert read_shape(architecture, tmp_path).forest_obstacle

    model = StepModel(adapted, COMMON_PATHS)
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.FOREST, FastPath.SHARED_STEM]
    assert_same(fast(model, examples, device), expected)


def test_the_probe_catches_attention_that_the_config_does_not_give_away(device):
    def with_a_bias(_layer, given, named):
        return given, named | {"position_bias": torch.zeros(1, device=device)}

    base = build_model("gpt_oss", initializer_range=0.02).to(device, torch.bfloat16)
    base.model.layers[0].self_attn.register_forward_pre_hook(with_a_bias, with_kwargs=True)
    adapted = add_adapter(base, rank=4, alpha=8, dropout=0, targets=["q_proj"], seed=1)
    model = StepModel(adapted, COMMON_PATHS)
    assert "position_bias" in drop_wrong_paths(model, model, device)[FastPath.FOREST]


def test_large_scores_lose_nothing_in_bf16(device, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *heads: False)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 64, 16, device=device).bfloat16()
    query, key = query + 2, key + 20  # as a large bias would make them
    forest = forest_of((Segment(0, 64, np.arange(64)),), device)
    found, _ = attention.attend(None, query, key, value, None, forest=forest)
    exact = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), is_causal=True
    ).transpose(1, 2)
    assert (found - exact).norm() / exact.norm() < 0.005


def test_checkpointing_frees_keys_on_the_route_through_kernels(load, device, monkeypatch):
    keys, route = [], attention._attend_by_kernel

    def watched(query, key, *rest):
        keys.append(weakref.ref(key))
        return route(query, key, *rest)

    monkeypatch.setattr(attention, "has_flash_kernel", lambda *heads: True)
    monkeypatch.setattr(attention, "_attend_by_kernel", watched)
    model = StepModel(load("llama"), LLAMA_PATHS)
    model.checkpoint_activations()
    [[batch]] = pack(forking_examples(), budget=4096)
    loss = model(to_device(batch, device)).sum()
    gc.collect()
    assert [key() for key in keys] == [None, None]
    loss.backward()


@pytest.mark.parametrize("architecture", ["mamba", "llama4_text"])
def test_the_default_targets_are_those_that_peft_can_adapt(
    architecture, load, device, dtype, tmp_path
):
    adapted, examples = load(architecture), forking_examples()
    expected = mean_loss(adapted, examples).item()
    assert read_shape(architecture, tmp_path).forest_obstacle
    model = StepModel(adapted, [FastPath.FUSED_LORA, FastPath.CHUNKED_LOSS])
    assert drop_wrong_paths(model, model, device) == {}
    trained = sum(int(example.trained.sum()) for example in examples)
    [[batch]] = pack(examples, budget=4096, forest=False)
    assert -model(to_device(batch, device)).sum().item() / trained == pytest.approx(
        expected, rel=1e-5 if dtype == torch.float32 else 5e-3
    )


def test_the_probe_catches_an_unknown_rule_for_logits(load, device):
    model = StepModel(load("llama"), LLAMA_PATHS)

    def halve(module, inputs, output):
        output.logits = output.logits / 2

    model.base.register_forward_hook(halve)
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.CHUNKED_LOSS]
    assert model.fast_paths == LLAMA_PATHS - {FastPath.CHUNKED_LOSS}


def test_activation_checkpointing_keeps_less_and_changes_nothing(load, device):
    model, examples = StepModel(load("llama", dropout=0.3), LLAMA_PATHS), forking_examples()

    def measure():
        kept = []
        torch.manual_seed(5)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            return fast(model, examples, device), sum(t.numel() for t in kept if t.grad_fn)

    expected, kept_before = measure()
    model.checkpoint_activations()
    actual, kept_after = measure()
    assert_same(actual, expected)
    assert kept_after < kept_before / 3


def test_fused_dropout_equals_pefts_own(load, device):
    model, examples = StepModel(load("gpt2", dropout=0.3), []), forking_examples()
    results = []
    for paths, training in [([], True), ([FastPath.FUSED_LORA], True), ([], False)]:
        model.use(paths)
        model.train(training)
        torch.manual_seed(5)
        results.append(fast(model, examples, device))
    assert_same(results[1], results[0])
    assert results[2][0] != pytest.approx(results[0][0], rel=1e-4)


@pytest.mark.usefixtures("fp32_only")
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(load, device):
    examples = forking_examples()
    adapted = load("llama")
    _, exact = plain(adapted, examples)
    for weight in adapted.parameters():
        weight.data = weight.data.bfloat16()

    def error(found):
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    loss, rounded = plain(adapted, examples)
    model = StepModel(adapted, LLAMA_PATHS)
    assert drop_wrong_paths(model, model, device) == {}
    fast_loss, fast_gradients = fast(model, examples, device)
    assert fast_loss == pytest.approx(loss, rel=5e-3)
    assert error(fast_gradients) < 1.5 * error(rounded)


@pytest.mark.parametrize("shared", [0, 4])
def test_packed_examples_do_not_see_each_other(shared, load, device):
    model = StepModel(load("llama"), LLAMA_PATHS)
    second = np.arange(200, 212, dtype=np.int32)

    def losses_of_second(*firsts):
        rows = [np.concatenate([second[:shared], first]).astype(np.int32) for first in firsts]
        examples = [Example(row, np.arange(len(row)) > shared) for row in (*rows, second)]
        [[batch]] = pack(examples, budget=4096)
        on_device = to_device(batch, device)
        return model(on_device).detach()[on_device.targets.ids >= 200]

    alone = losses_of_second()
    assert len(alone) == 11 - shared
    for first in (np.arange(10, 18), np.arange(50, 58)):
        torch.testing.assert_close(losses_of_second(first), alone)
