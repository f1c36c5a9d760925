"""`make demo`, on the real model. The one test that downloads anything."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_tuned_model_fills_in_the_form_and_the_base_model_does_not(tmp_path):
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = ["make", "demo", f"DEMO_OUT={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, env=online, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    result = json.loads((tmp_path / "result.json").read_text())
    assert result["finalLoss"] < result["baselineLoss"] / 10
    assert f"{result['baselineLoss']:.4f} before, {result['finalLoss']:.4f} after" in done.stdout
    assert len(result["samples"]) == 3
    for sample in result["samples"]:
        wanted, written = json.loads(sample["expected"]), json.loads(sample["after"])
        assert (written.keys(), written["order"]) == (wanted.keys(), wanted["order"])
        assert '"category"' not in sample["before"]
        assert sample["after"] in done.stdout
