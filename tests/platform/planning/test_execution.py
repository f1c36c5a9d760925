import dataclasses
import sys

import numpy as np
import pytest
from transformers import LlamaConfig, Qwen3Config

from millpond_platform.common.errors import CapacityError, RecipeError
from millpond_platform.common.units import GIB
from millpond_platform.data.tokens import Tokens, token_counts
from millpond_platform.models.architecture import read_shape
from millpond_platform.packing.fast_paths import GPU_PATHS, FastPath
from millpond_platform.packing.forest import Example
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.memory import Largest, MemoryModel
from millpond_platform.spec.execution import Hardware
from millpond_platform.spec.run_options import RunOptions
from support.runs import CPU, prepare


def gpu(gib):
    return Hardware("cuda", "a GPU", gib * GIB, native_bf16=True, cores=16)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-8b")
    LlamaConfig(
        vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8
    ).save_pretrained(folder)
    return read_shape("llama-8b", folder)


@pytest.fixture(scope="module")
def planned(tiny_model, sums):
    return prepare(tiny_model, sums)


@pytest.fixture(scope="module")
def choose(planned, llama_8b):
    checked, prepared = planned

    def choose(
        hardware, *, shape=llama_8b, length=1024, shared=0, limits=None, notes=None, **options
    ):
        ids = np.random.default_rng(0).integers(500, size=(16, length), dtype=np.int32)
        ids[:, :shared] = 0
        tokens = Tokens.of([[Example(row, np.arange(length) > shared)] for row in ids])
        return choose_execution(
            prepared.plan.model_copy(
                update={"train": token_counts(tokens), "quantize": options.get("quantize")}
            ),
            tokens,
            shape or checked.shape,
            hardware,
            RunOptions.model_validate(options),
            checked.recipe.resource_limits.model_copy(update=limits),
            ([] if notes is None else notes).append,
        )

    return choose


def test_the_shape_is_read_without_weights(llama_8b):
    assert llama_8b.parameters == 8_030_261_248
    assert llama_8b.adapter_parameters(16, llama_8b.resolve_targets(["all-linear"])) == 41_943_040


def test_attention_may_be_wider_than_the_model(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    Qwen3Config(hidden_size=1024, num_hidden_layers=28, **heads).save_pretrained(tmp_path)
    assert read_shape("qwen3", tmp_path).attention_width == 28 * 16 * 128


def test_flex_attentions_padding_and_a_followers_keys_are_counted(llama_8b, planned):
    def padding(largest):
        def peak(paths):
            memory = MemoryModel(planned[1].plan, llama_8b, "cuda", 2, frozenset(paths), 1)
            return memory.peak_bytes(zero=2, checkpointing=False, largest=largest)

        return peak(FastPath) - peak({*FastPath} - {FastPath.KERNEL_ATTENTION})

    a_row, its_keys = 32 * (2 * 4096 + 2 * 1024) * 2, 32 * 2 * 1024 * 2
    assert padding(Largest(8300, 0, 0)) == 0
    assert 1 < padding(Largest(8300, 0, 8200)) / (156 * a_row + 8200 * its_keys) < 1.3


def test_memory_is_saved_only_as_far_as_it_must_be(choose):
    roomy, tight = choose(gpu(141)), choose(gpu(32))
    assert (roomy.zero, roomy.activation_checkpointing, roomy.token_budget) == (2, False, 8192)
    assert (tight.zero, tight.activation_checkpointing) == (2, False)
    assert 1023 <= tight.token_budget < 8192
    long = choose(gpu(24), length=4096)
    assert (long.zero, long.activation_checkpointing) == (2, True)


def test_stage_3_only_when_the_model_fits_only_sharded(choose):
    assert choose(gpu(24), workers=2).zero == 2
    assert choose(gpu(16), workers=2).zero == 3
    with pytest.raises(CapacityError, match="--max-length, --workers 2"):
        choose(gpu(16))


def test_the_budget_grows_only_to_keep_a_shared_prefix_shared(choose):
    assert choose(CPU, shape=None, length=200).token_budget == 1024
    without_stems = choose(CPU, shape=None, length=700, shared=600, zero=3)
    assert "sharedStem" not in without_stems.fast_paths
    assert 1400 <= without_stems.token_budget < 1800


def test_the_gpus_paths_are_chosen_only_there(choose, llama_8b):
    assert GPU_PATHS - {*choose(gpu(80)).fast_paths} == {FastPath.HYBRID_KERNELS}
    hybrid = dataclasses.replace(llama_8b, has_delta_rule=True)
    assert {*choose(gpu(80), shape=hybrid).fast_paths} >= GPU_PATHS
    assert not {*choose(CPU, shape=None, precision="bf16").fast_paths} & GPU_PATHS
    without_forest = choose(gpu(80)).without(["forest"])
    assert without_forest.fast_paths == ("fusedLora", "chunkedLoss", "compiledLoss")


def test_a_refusal_says_when_4_bits_would_fit(choose):
    with pytest.raises(CapacityError, match="would fit in 4 bits") as refusal:
        choose(gpu(12))
    execution = choose(gpu(12), quantize="nf4", activationCheckpointing=True, tokenBudget=1023)
    assert f"about {execution.predicted_peak_bytes / GIB:.1f} GiB: add --quantize" in str(
        refusal.value
    )
    assert 7 * GIB < execution.predicted_peak_bytes < 11 * GIB
    for options in ({}, {"quantize": "nf4", "workers": 2}):
        with pytest.raises(CapacityError, match=r"more memory\.$"):
            choose(gpu(6), **options)


def test_4_bits_are_refused_where_they_cannot_work(choose, monkeypatch):
    with pytest.raises(RecipeError, match="ZeRO 3"):
        choose(gpu(80), quantize="nf4", workers=2, zero=3)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(RecipeError, match=r"pip install .\.\[nf4\]"):
        choose(gpu(80), quantize="nf4")


def test_what_the_user_asks_for_is_granted(choose):
    execution = choose(
        gpu(141), zero=1, precision="fp32", tokenBudget=77, activationCheckpointing=True
    )
    assert (execution.zero, execution.precision) == (1, "fp32")
    assert (execution.token_budget, execution.activation_checkpointing) == (77, True)


def test_bf16_only_where_it_is_native(choose):
    assert choose(CPU, shape=None).precision == "fp32"
    assert choose(dataclasses.replace(CPU, native_bf16=True), shape=None).precision == "bf16"
    with pytest.raises(CapacityError, match="--precision fp32"):
        choose(dataclasses.replace(gpu(80), native_bf16=False), precision="bf16")


def test_the_limits_are_ceilings(choose):
    assert choose(gpu(80), workers=2).threads == 8
    assert choose(gpu(80), limits={"cpu_threads": 3}).threads == 3
    big = dataclasses.replace(CPU, memory_bytes=256 * GIB)
    assert not choose(big).activation_checkpointing
    assert choose(big, limits={"memory_bytes": 36 * GIB}).activation_checkpointing


def test_a_fast_path_that_does_not_apply_is_off_with_its_reason(choose, llama_8b):
    notes = []
    shape = dataclasses.replace(llama_8b, fixed_rope_length=512)
    execution = choose(gpu(80), shape=shape, notes=notes)
    assert "forest" not in execution.fast_paths
    assert execution.token_budget == 1
    assert "longest example" in notes[0]
