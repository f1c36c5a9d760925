"""The work, the memory and the calibration of the distillations and of PPO."""

from dataclasses import replace

import pytest
from transformers import LlamaConfig

from millpond_platform.common.errors import CapacityError
from millpond_platform.common.units import GIB
from millpond_platform.models.architecture import read_shape
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.work import Work, count_work
from millpond_platform.pricing.forecast import forecast
from millpond_platform.pricing.records import timing_record_of
from millpond_platform.pricing.timing import Part, correction, modelled_seconds
from millpond_platform.results.events import Evaluated, Stepped
from millpond_platform.spec.execution import Hardware
from support.models import save_model
from support.runs import CPU, prepare

METHODS = ("opd", "opsd", "sdft", "sdpo", "ppo")
RUN = {"batch_size": 4, "max_new_tokens": 16, "max_steps": 2, "samples": 2}
RATES = CPU.rates


@pytest.fixture(scope="module")
def counted(tiny_model, sums, tmp_path_factory):
    teacher = str(save_model(tmp_path_factory.mktemp("teacher"), num_hidden_layers=8))
    graded = {"answer_regex": r"\d+"}
    own = {"opd": {"teacher": teacher}, "sdpo": graded | {"group_size": 2}, "ppo": graded}
    made = {m: prepare(tiny_model, sums, method=m, **RUN | own.get(m, {})) for m in METHODS}

    def call(method, reshape=lambda shape: shape, hardware=CPU, **changes):
        checked, inputs = made[method]
        options, shape = checked.recipe.millpond.model_copy(update=changes), reshape(checked.shape)
        plan = inputs.plan.model_copy(update={"method_options": options.method_options})
        limits = checked.recipe.resource_limits
        execution = choose_execution(plan, inputs.train, shape, hardware, options, limits, print)
        return count_work(plan, inputs.train, inputs.held_out, shape, execution, options)

    return call


@pytest.fixture(scope="module")
def works(counted):
    return {method: counted(method) for method in METHODS}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_has_a_whole_forecast_which_its_own_steps_calibrate(method, works):
    work, is_graded = works[method], method in ("sdpo", "ppo")
    found = forecast(work, RATES, [], None)
    assert found.least_seconds < found.recommended_seconds > found.total.high
    assert found.once[Part.EVALUATION].expected > 0
    assert (found.once[Part.SAMPLING].expected > 0) == (not is_graded)
    assert found.once[Part.GRADING].high == 0 or is_graded
    assert Work.model_validate_json(work.model_dump_json()) == work
    training, spread = found.once[Part.TRAINING], 2
    shortest = modelled_seconds(Part.TRAINING, work.with_replies_of(1), RATES, 0) / spread
    assert (training.low == pytest.approx(shortest)) == (method != "sdpo")

    own = {"replyTokens": 8, "cutOffShare": 0, "samplingSeconds": 1, "gradingSeconds": 0}
    own |= {"noSignalShare": 0} if is_graded else {}
    figures = {"loss": 0, "gradient_norm": 1, "learning_rate": 1, "peak_memory_bytes": 1}
    seconds = 1 + 3 * training.expected / work.steps
    reported = [Stepped(step=n, tokens=1, seconds=seconds, metrics=own, **figures) for n in (1, 2)]
    reported.append(Evaluated(step=2, loss=1, seconds=1))
    record = timing_record_of(work, reported, 0, 100, is_on_hub=False)
    assert correction(Part.TRAINING, work, [record], RATES).factor == pytest.approx(3)
    assert (Part.EVALUATION in record.parts) == (method in ("opsd", "sdft"))
    phases = {one.phase: one.is_measured for one in forecast(work, RATES, [record], None).phases}
    assert phases["rollouts"] == (not is_graded)


def test_another_model_is_counted_by_its_own_shape(counted, works):
    work = works["opd"]
    small = counted("opd", lambda shape: replace(shape, teacher=replace(shape, teacher=None)))
    more = work.teacher_parameters - small.teacher_parameters
    # It reads each token once, as the student does, and most of its weights are products.
    for load, less in [(work.training, small.training), (work.first_step, small.first_step)]:
        assert load.flops - less.flops == pytest.approx(2 * more * load.tokens / 2, rel=0.35)
    assert work.evaluation.flops > small.evaluation.flops
    assert work.sampling == small.sampling

    def download(**at_hand):
        return modelled_seconds(Part.DOWNLOAD, work.with_at_hand(**at_hand), RATES, 2)

    assert download(student=True, teacher=False) == work.teacher_parameters
    assert download(student=False, teacher=False) == work.teacher_parameters + work.parameters


def test_a_self_teacher_reads_more_and_its_average_is_held_and_saved(counted, works):
    moving, frozen = works["sdft"], counted("sdft", teacher_rate=0)
    assert moving.training.tokens > 1.2 * works["opd"].training.tokens
    size = moving.adapter_parameters
    assert (moving.checkpoint_bytes, frozen.checkpoint_bytes) == (16 * size, 12 * size)
    peaks = [one.execution.predicted_peak_bytes for one in (moving, frozen)]
    assert peaks[0] - peaks[1] == pytest.approx(2 * 4 * size, abs=2)  # and its copy to be saved


def test_ppo_scores_twice_and_updates_for_each_minibatch(counted, works):
    plain = counted("ppo", kl=0, iterations=1)
    assert works["ppo"].training.tokens == pytest.approx(2 * plain.training.tokens)
    by_ones = counted("ppo", kl=0, iterations=1, minibatch_size=1)
    updates = 3 * plain.steps * 64 * plain.adapter_parameters
    assert by_ones.training.memory_bytes - plain.training.memory_bytes > updates


def test_a_gpu_must_hold_the_whole_teacher(counted, tmp_path):
    sizes = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
    LlamaConfig(**sizes).save_pretrained(tmp_path)
    large = read_shape("Llama 3 8B", tmp_path)

    def peak(gib, **changes):
        gpu = Hardware("cuda", "a GPU", gib * GIB, native_bf16=True, cores=16)
        work = counted("opd", lambda shape: replace(shape, teacher=large), gpu, **changes)
        return work.execution.predicted_peak_bytes - 2 * large.parameters

    assert 1.8 * GIB < peak(24) < 2.5 * GIB
    assert 1.8 * GIB < peak(24, workers=2, zero=3) < 2.5 * GIB
    with pytest.raises(CapacityError, match=r"teacher's weights take 15\.0 GiB"):
        peak(16)
