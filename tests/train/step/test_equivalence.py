"""The fast paths against plain transformers + PEFT, on a GPU too where there is one."""

import gc
import weakref

import numpy as np
import pytest
import torch

from millpond_platform.runs.architecture import read_shape
from millpond_platform.runs.fast_paths import LOGIT_CHUNK_ROWS, FastPath
from millpond_platform.runs.packing import Example, pack
from millpond_train.step import attention
from millpond_train.step.batch import Branch, to_device
from millpond_train.step.lora import FusedLinear, add_adapter
from millpond_train.step.model import StepModel, load_base
from millpond_train.step.probe import drop_wrong_paths
from support.models import build_model
from support.oracle import mean_loss

FOREST_ARCHITECTURES = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gemma4_text", "gpt2"),
    *("phi3", "granite", "cohere"),
]
DEVICES = [torch.device(name) for name in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]


@pytest.fixture(params=DEVICES, ids=str)
def device(request):
    return request.param


@pytest.fixture
def load(tmp_path, device):
    def load(architecture, dropout=0.0, dtype=torch.float32, targets=("all-linear",)):
        build_model(architecture).save_pretrained(tmp_path)
        names = read_shape(architecture, tmp_path).resolve_targets(targets)
        base, _ = load_base(tmp_path, dtype)
        adapted = add_adapter(base, rank=4, alpha=6, dropout=dropout, targets=names, seed=1)
        for name, weight in adapted.named_parameters():
            if "lora_B" in name or name.endswith("bias"):  # both start at zero, which hides faults
                torch.nn.init.normal_(weight, std=0.1)
        return adapted.to(device).eval()

    return load


def forking_examples():
    """They fork at several depths; one repeats, one is another's start, one shares nothing."""
    random = np.random.default_rng(0)

    def more(start, count):
        return np.concatenate([start, random.integers(500, size=count)]).astype(np.int32)

    trunk = more([], 12)
    bough = more(trunk, 9)
    twig = more(bough, 6)
    rows = [twig, twig, bough, more(bough, 4), more(trunk, 3), more(trunk[:2], 20), more([], 7)]
    examples = []
    for tokens in rows:
        trained = random.random(len(tokens)) < 0.6
        trained[0], trained[-1] = False, True
        examples.append(Example(tokens, trained))
    return examples


def gradients(model):
    found = {name: p.grad.float() for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return found


def plain(adapted, examples):
    assert not any(isinstance(layer, FusedLinear) for layer in adapted.modules())
    loss = mean_loss(adapted, examples)
    loss.backward()
    return loss.item(), gradients(adapted)


def fast(model, examples, device, budget=4096):
    trained = sum(int(example.trained.sum()) for example in examples)
    [batches] = pack(examples, budget=budget, forest=FastPath.FOREST in model.fast_paths)
    total = 0.0
    for batch in batches:
        loss = model(to_device(batch, device)).total / trained
        loss.backward()
        total += loss.item()
    return total, gradients(model.adapted)


def assert_same(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    assert all(gradient.abs().max() > 0 for gradient in expected[1].values())
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("architecture", FOREST_ARCHITECTURES)
def test_the_forest_gives_the_plain_loss_and_gradients(
    architecture, load, device, tmp_path, monkeypatch
):
    # Small enough that these short examples span several blocks and chunks.
    monkeypatch.setattr(attention, "_CPU_BLOCK", 4)
    monkeypatch.setattr(attention, "_GPU_BLOCK", 4)
    monkeypatch.setattr(attention, "_KEPT_UP_TO", 8)
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, device.type, 9)
    adapted, examples = load(architecture), forking_examples()
    expected = plain(adapted, examples)

    model = StepModel(adapted, list(FastPath))
    assert read_shape(architecture, tmp_path).forest_obstacle is None
    assert drop_wrong_paths(model, model, device) == {}
    assert any(isinstance(layer, FusedLinear) for layer in model.modules())
    for budget in (4096, 40, 1):
        assert_same(fast(model, examples, device, budget), expected)


@pytest.mark.parametrize("paths", [[], *([path] for path in FastPath)], ids=str)
def test_each_fast_path_is_right_alone(paths, load, device):
    adapted, examples = load("gemma2"), forking_examples()
    expected = plain(adapted, examples)
    assert_same(fast(StepModel(adapted, paths), examples, device), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_the_route_through_attention_kernels(architecture, load, device, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda query: True)
    adapted, examples = load(architecture), forking_examples()
    expected = plain(adapted, examples)
    assert_same(fast(StepModel(adapted, list(FastPath)), examples, device), expected)


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_5_text", "bloom"])
def test_an_architecture_that_cannot_follow_a_forest_falls_back(
    architecture, load, device, tmp_path
):
    adapted, examples = load(architecture), forking_examples()
    expected = plain(adapted, examples)
    assert read_shape(architecture, tmp_path).forest_obstacle

    model = StepModel(adapted, list(FastPath))
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.FOREST]
    assert_same(fast(model, examples, device), expected)


def test_the_probe_catches_attention_that_the_config_does_not_give_away(load, device, tmp_path):
    adapted, examples = load("gpt_oss", targets=["q_proj", "v_proj"]), forking_examples()
    expected = plain(adapted, examples)
    assert read_shape("gpt_oss", tmp_path).forest_obstacle is None

    model = StepModel(adapted, list(FastPath))
    assert FastPath.FOREST in drop_wrong_paths(model, model, device)
    assert_same(fast(model, examples, device), expected)


def test_attention_sinks_are_not_taken_for_rounding_in_bf16(device):
    base = build_model("gpt_oss", initializer_range=0.02).to(device, torch.bfloat16)
    adapted = add_adapter(base, rank=4, alpha=8, dropout=0, targets=["q_proj"], seed=1)
    model = StepModel(adapted, list(FastPath))
    assert "s_aux" in drop_wrong_paths(model, model, device)[FastPath.FOREST]


def test_large_scores_lose_nothing_in_bf16(device, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda query: False)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 64, 16, device=device).bfloat16()
    query, key = query + 2, key + 20  # as a large bias would make them
    branches = (Branch(0, 64, torch.arange(64, device=device)),)
    found, _ = attention._attend(None, query, key, value, None, branches=branches)
    exact = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), is_causal=True
    ).transpose(1, 2)
    assert (found - exact).norm() / exact.norm() < 0.005


def test_checkpointing_frees_keys_on_the_route_through_kernels(load, device, monkeypatch):
    keys, route = [], attention._attend_by_kernel

    def watched(query, key, *rest):
        keys.append(weakref.ref(key))
        return route(query, key, *rest)

    monkeypatch.setattr(attention, "has_flash_kernel", lambda query: True)
    monkeypatch.setattr(attention, "_attend_by_kernel", watched)
    model = StepModel(load("llama"), list(FastPath))
    model.checkpoint_activations()
    [[batch]] = pack(forking_examples(), budget=4096)
    loss = model(to_device(batch, device)).total
    gc.collect()
    assert [key() for key in keys] == [None, None]
    loss.backward()


@pytest.mark.parametrize("architecture", ["mamba", "llama4_text"])
def test_the_default_targets_are_those_that_peft_can_adapt(architecture, load, device, tmp_path):
    adapted, examples = load(architecture), forking_examples()
    expected = mean_loss(adapted, examples).item()
    assert read_shape(architecture, tmp_path).forest_obstacle
    model = StepModel(adapted, [FastPath.FUSED_LORA, FastPath.CHUNKED_LOSS])
    assert drop_wrong_paths(model, model, device) == {}
    trained = sum(int(example.trained.sum()) for example in examples)
    [[batch]] = pack(examples, budget=4096, forest=False)
    assert model(to_device(batch, device)).total.item() / trained == pytest.approx(
        expected, rel=1e-5
    )


def test_the_probe_catches_an_unknown_rule_for_logits(load, device):
    model = StepModel(load("llama"), list(FastPath))

    def halve(module, inputs, output):
        output.logits = output.logits / 2

    model.base.register_forward_hook(halve)
    assert list(drop_wrong_paths(model, model, device)) == [FastPath.CHUNKED_LOSS]
    assert model.fast_paths == {FastPath.FOREST, FastPath.FUSED_LORA}


def test_activation_checkpointing_keeps_less_and_changes_nothing(load, device):
    model, examples = StepModel(load("llama", dropout=0.3), list(FastPath)), forking_examples()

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


def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(load, device):
    examples = forking_examples()
    adapted = load("llama")
    _, exact = plain(adapted, examples)
    for weight in adapted.parameters():
        weight.data = weight.data.bfloat16()

    def error(found):
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    loss, rounded = plain(adapted, examples)
    model = StepModel(adapted, list(FastPath))
    assert drop_wrong_paths(model, model, device) == {}
    fast_loss, fast_gradients = fast(model, examples, device)
    assert fast_loss == pytest.approx(loss, rel=5e-3)
    assert error(fast_gradients) < 1.5 * error(rounded)


@pytest.mark.parametrize("shared", [0, 4])
def test_packed_examples_do_not_see_each_other(shared, load, device):
    model = StepModel(load("llama"), list(FastPath))
    second = np.arange(200, 212, dtype=np.int32)

    def losses_of_second(*firsts):
        rows = [np.concatenate([second[:shared], first]).astype(np.int32) for first in firsts]
        examples = [Example(row, np.arange(len(row)) > shared) for row in (*rows, second)]
        [[batch]] = pack(examples, budget=4096)
        on_device = to_device(batch, device)
        return model(on_device).per_token[on_device.targets.ids >= 200]

    alone = losses_of_second()
    assert len(alone) == 11 - shared
    for first in (np.arange(10, 18), np.arange(50, 58)):
        torch.testing.assert_close(losses_of_second(first), alone)
