"""A tuned teacher gives stock PEFT's log-probabilities, from a step's own fast paths."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from millpond_platform.packing.forest import Example
from millpond_platform.planning.passes import pack_for, teachers_execution
from millpond_platform.runs.teachers import TeacherFiles
from millpond_train.model.teacher import load_teacher
from millpond_train.step.model import StepModel
from millpond_train.step.passes import outputs_of
from support.adapters import save_random_adapter
from support.runs import make_run, prepare

CPU = torch.device("cpu")


def load(tmp_path, model, data, dtype, **flags):
    made = prepare(model, data, rank=4, **flags)[1]
    adapter = save_random_adapter(tmp_path / "tuned", made.plan, made.template, seed=1)
    folder = make_run(tmp_path / "run", model, data, method="opd", teacher=str(adapter))
    files = TeacherFiles.of(folder.run().plan.teacher, folder).fetched()
    return load_teacher(files, CPU, dtype), folder.run()


def test_an_adapter_teaches_as_stock_peft_runs_it(tmp_path, tiny_model, sums):
    loaded, run = load(tmp_path, tiny_model, sums, torch.float32)
    execution, tokens = (
        teachers_execution(run.plan, run.execution),
        np.arange(5, 25, dtype=np.int32),
    )
    model = StepModel(loaded, execution.fast_paths).eval()
    found = outputs_of(model, pack_for(execution, [Example(tokens, tokens > 5)])[0], 19, CPU)

    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    ids = torch.tensor(tokens).long()
    untuned = base(ids[None]).logits[0, :-1].log_softmax(1)[range(19), ids[1:]]
    tuned = PeftModel.from_pretrained(base, tmp_path / "tuned")(ids[None]).logits[0, :-1]
    expected = tuned.log_softmax(1)[range(19), ids[1:]]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (expected - untuned).abs().max() > 0.01


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter_lies_beside_the_base_that_it_learnt_on(quantize, tmp_path, tiny_model, sums):
    loaded, _ = load(tmp_path, tiny_model, sums, torch.bfloat16, quantize=quantize)
    layer = loaded.get_base_model().model.layers[0].mlp.up_proj
    assert not layer.merged
    assert layer.lora_B["default"].weight.dtype == torch.bfloat16
    assert layer.base_layer.weight.dtype == (torch.uint8 if quantize else torch.bfloat16)
