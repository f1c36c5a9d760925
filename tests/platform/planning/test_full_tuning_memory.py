"""How full tuning and the preference methods are fitted into a GPU and its host."""

import dataclasses

import numpy as np
import pytest
from pydantic import TypeAdapter
from transformers import LlamaConfig

from millpond_platform.common.errors import CapacityError
from millpond_platform.common.units import GIB
from millpond_platform.data.tokens import Tokens, token_counts
from millpond_platform.models.architecture import read_shape
from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS
from millpond_platform.packing.forest import CHOSEN, REJECTED, Example
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.fallbacks import (
    is_at_minimum_memory,
    memory_fallbacks,
    reduce_memory,
)
from millpond_platform.runs.folder import Run
from millpond_platform.spec.execution import Hardware
from millpond_platform.spec.run_options import RunOptions
from support.runs import prepare


def gpu(gib, host_gib=None):
    host = host_gib and host_gib * GIB
    return Hardware("cuda", "a GPU", gib * GIB, native_bf16=True, cores=16, host_bytes=host)


@pytest.fixture(scope="module")
def choose(tiny_model, sums, tmp_path_factory):
    """Plans a model of 3.2B weights, and gives the run."""
    folder = tmp_path_factory.mktemp("llama-3b")
    sizes = {"hidden_size": 3072, "num_hidden_layers": 28, "intermediate_size": 8192}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}
    LlamaConfig(vocab_size=128_256, **sizes, **heads).save_pretrained(folder)
    shape = read_shape("llama-3b", folder)
    checked, prepared = prepare(tiny_model, sums, batch_size=8, max_steps=1)

    def choose(hardware, *, full=True, method="sft", length=512, limits=None, notes=None, **given):
        labels = [None] if method == "sft" else [CHOSEN, REJECTED]
        ids = np.random.default_rng(0).integers(500, size=(8, len(labels), length), dtype=np.int32)
        trained = np.arange(length) > (length - 2 if method == "reward_model" else 0)
        tokens = Tokens.of(
            [[Example(one, trained, label=labels[n]) for n, one in enumerate(row)] for row in ids]
        )
        changes = {"train": token_counts(tokens), "method": method}
        changes |= {"parameterization": "full", "lora": None} if full else {}
        plan, options = prepared.plan.model_copy(update=changes), RunOptions.model_validate(given)
        limits = checked.recipe.resource_limits.model_copy(update=limits)
        notify = ([] if notes is None else notes).append
        execution = choose_execution(plan, tokens, shape, hardware, options, limits, notify)
        return Run.model_construct(plan=plan, settings=options, execution=execution)

    return choose


def stage_of(run):
    return run.execution.zero, run.execution.offload


def test_the_optimizer_is_offloaded_only_when_nothing_else_fits(choose):
    alone = [stage_of(choose(gpu(gib))) for gib in (80, 40, 20)]
    assert alone == [(2, False), (2, True), (3, True)]
    assert stage_of(choose(gpu(80), offload=True)) == (2, True)
    assert stage_of(choose(gpu(48), workers=2)) == (2, False)


def test_zero_1_is_chosen_where_it_fits_and_saves_reducing_after_each_pass(choose):
    assert choose(gpu(80), workers=2).execution.zero == 2
    assert choose(gpu(80), workers=2, tokenBudget=512).execution.zero == 1
    assert choose(gpu(48), workers=2, tokenBudget=512).execution.zero == 2
    assert choose(gpu(80), workers=2, tokenBudget=512, full=False).execution.zero == 2


def test_a_refusal_suggests_what_full_tuning_can_use(choose):
    with pytest.raises(CapacityError, match=r"--workers 2.*leave out --full") as refusal:
        choose(gpu(8))
    assert "nf4" not in str(refusal.value)
    with pytest.raises(CapacityError, match="--offload would move"):
        choose(gpu(40), offload=False)


def test_a_host_that_is_known_to_be_too_small_is_refused(choose):
    with pytest.raises(CapacityError, match="host's memory, to hold the optimizer"):
        choose(gpu(40, host_gib=32))
    with pytest.raises(CapacityError, match="host's memory, to write the model"):
        choose(gpu(80, host_gib=8))
    notes = []
    run = choose(gpu(40, host_gib=128), notes=notes, limits={"memory_bytes": GIB})
    assert run.execution.offload
    assert "past resourceLimits.memoryBytes" in notes[0]


def test_after_running_out_a_retry_holds_less_and_a_running_engine_keeps_its_stage(choose):
    run = choose(gpu(80), workers=2, tokenBudget=512)
    assert {(one.zero, one.offload) for one in memory_fallbacks(run)} == {(1, False)}
    stages = [stage_of(run)]
    while not is_at_minimum_memory(run):
        run = run.model_copy(update={"execution": reduce_memory(run)})
        stages.append(stage_of(run))
    assert stages == [(1, False), (2, False), (2, False), (3, False), (3, True)]
    fixed = choose(gpu(80), tokenBudget=512, activationCheckpointing=True, offload=False, zero=2)
    smaller = fixed.model_copy(update={"execution": reduce_memory(fixed)})
    assert (stage_of(smaller), is_at_minimum_memory(smaller)) == ((2, False), True)


def test_the_budget_lets_a_pair_fit_one_pass_if_memory_allows(choose):
    def budget(gib, method):
        return choose(gpu(gib), full=False, method=method, length=5000).execution.token_budget

    assert budget(80, "sft") < 2 * 4999 <= budget(80, "dpo")
    assert budget(28, "dpo") < 2 * 4999


def test_a_reward_model_needs_no_room_for_logits(choose, monkeypatch):
    def peaks():
        return [
            choose(gpu(80), full=False, method=method, length=64).execution.predicted_peak_bytes
            for method in ("dpo", "reward_model")
        ]

    dpo, reward_model = peaks()
    assert dpo > reward_model
    monkeypatch.setitem(LOGIT_CHUNK_ROWS, "cuda", LOGIT_CHUNK_ROWS["cuda"] + 1024)
    larger_dpo, same = peaks()
    assert (larger_dpo - dpo > 1024 * 128_256 * 2, same) == (True, reward_model)


def test_a_gpus_host_is_stored_only_where_it_is_known():
    adapter = TypeAdapter(Hardware)
    assert "host_bytes" not in adapter.dump_python(gpu(80))
    known = dataclasses.replace(gpu(80), host_bytes=GIB)
    assert adapter.validate_json(adapter.dump_json(known)) == known
