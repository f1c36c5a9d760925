"""The sampler's cache in the memory model, the fallbacks and the memory trial."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import LlamaConfig

from millpond_platform.common.errors import CapacityError, TooLargeError
from millpond_platform.common.units import GIB
from millpond_platform.models.architecture import read_shape
from millpond_platform.packing.samples import SampleRequest
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.fallbacks import is_at_minimum_memory, reduce_memory
from millpond_platform.planning.order import rows_of
from millpond_platform.planning.rounds import least_cache
from millpond_platform.runs.folder import Placement, Run
from millpond_platform.spec.execution import Hardware
from millpond_platform.spec.graders import RewardModelGrader
from millpond_train.engine.memory_trial import fit_to_memory
from millpond_train.sampler.replies import replies_to
from millpond_train.sampler.shared_decoder import SharedDecoder
from support.runs import prepare


@pytest.fixture(scope="module")
def prepared(tiny_model, sums):
    return prepare(tiny_model, sums, method="grpo", answer_regex=".", max_new_tokens=8, samples=0)


@pytest.fixture(scope="module")
def plan_on(prepared, tmp_path_factory):
    """Plans Llama 3 8B, whose keys and values take 128 KiB for each token."""
    (checked, prompts), folder = prepared, tmp_path_factory.mktemp("llama")
    sizes = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
    LlamaConfig(**sizes).save_pretrained(folder)
    shape, limits = read_shape("llama", folder), checked.recipe.resource_limits

    def call(gib, made=prompts, **changes):
        options = checked.recipe.millpond.model_copy(update={"max_new_tokens": 1024} | changes)
        plan = made.plan.model_copy(update={"method_options": options.method_options})
        gpu = Hardware("cuda", "a GPU", gib * GIB, native_bf16=True, cores=16)
        execution = choose_execution(plan, made.train, shape, gpu, options, limits, print)
        placement = Placement(resource="GPU")
        return Run(
            plan=plan, limits=limits, settings=options, execution=execution, placement=placement
        )

    return call


def test_the_cache_holds_a_whole_rollout_if_it_can_and_no_more(plan_on, prepared):
    roomy = plan_on(80)
    prompts = prepared[1].train.examples_of(rows_of(roomy.plan.schedule, 1))
    replies = replies_to([SampleRequest(one.tokens, 1024, ()) for one in prompts for _ in range(8)])
    model = SimpleNamespace(base=SimpleNamespace(device=SimpleNamespace(type="cuda")))
    needed = SharedDecoder(model, 1).size(replies)
    assert needed <= roomy.execution.cache_tokens < 1.02 * needed
    assert roomy.execution.sampling_bytes > needed * 128 * 1024
    assert plan_on(80, workers=2).execution.cache_tokens < 0.52 * needed
    assert plan_on(80, workers=2, zero=3).execution.cache_tokens >= needed

    tight = plan_on(24).execution
    assert 8 * 1024 < tight.cache_tokens < needed / 2
    assert tight.predicted_peak_bytes == pytest.approx(0.92 * 24 * GIB, rel=0.001)
    assert tight.changes_from(tight.with_cache(9)).startswith("cacheTokens 9 to ")


def test_only_runs_that_generate_have_a_cache(plan_on, tiny_model, sums):
    sft = prepare(tiny_model, sums)[1]
    assert "cacheTokens" not in plan_on(80, sft).execution.model_dump()
    assert 1024 < plan_on(80, sft, samples=1).execution.cache_tokens < 1200


def test_the_reference_the_grader_and_the_replies_are_counted(plan_on):
    def peak(**changes):
        return plan_on(80, **changes).execution.predicted_peak_bytes

    assert peak(kl=0.1) - peak() == pytest.approx(2 * 41_943_040, abs=2)
    scorer = RewardModelGrader(name="scorer", location="job", parameters=10**9)
    assert 2e9 + GIB < peak(graders=(scorer,)) - peak() < 2e9 + 3 * GIB
    with pytest.raises(CapacityError, match=r"of 32,\d+ tokens.*lower --max-new-tokens or"):
        plan_on(24, max_new_tokens=32_000, group_size=2)


def test_running_out_of_memory_halves_the_cache_down_to_one_reply(plan_on):
    run, caches = plan_on(80), []
    while not is_at_minimum_memory(run):
        caches.append(run.execution.cache_tokens)
        run = run.model_copy(update={"execution": reduce_memory(run)})
    assert np.diff(np.log2(caches[:4])) == pytest.approx(-1, abs=0.01)
    assert 1024 < run.execution.cache_tokens == least_cache(run.plan, run.settings, run.execution)
    assert run.execution.activation_checkpointing


def test_the_trial_tries_full_passes_and_halves_a_cache_that_does_not_fit(plan_on, prepared):
    run, notes, tried = plan_on(80), [], []

    def fitted(free):
        def has_room_for(batches, more_bytes, shown=()):
            tried.extend(one.tokens.size for one in batches)
            return more_bytes <= free

        engine = SimpleNamespace(rank=0, execution=run.execution, has_room_for=has_room_for)
        engine.step_down = lambda execution: setattr(engine, "execution", execution)
        fit_to_memory(engine, run, prepared[1].train, notes.append)
        return engine.execution

    planned = run.execution
    assert (fitted(planned.sampling_bytes), notes) == (planned, [])
    assert 0.9 * planned.token_budget < max(tried) <= planned.token_budget
    assert fitted(planned.sampling_bytes // 3).cache_tokens == planned.cache_tokens // 4
    assert "did not fit in memory" in notes[0]
    with pytest.raises(TooLargeError, match="keys and values of one reply"):
        fitted(1)
