"""An installed Millpond, and not the checkout, trains."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_from_outside_the_checkout(source, tiny_model, sums, tmp_path):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The libraries are borrowed, which saves gigabytes; the editable install does not come along.
    packages = Path(output_of(python, "-c", "import site; print(site.getsitepackages()[0])"))
    output_of(python, "-m", "pip", "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    where = "import millpond_train; print(millpond_train.__file__)"
    assert Path(output_of(python, "-c", where, cwd=tmp_path)).is_relative_to(packages)
    flags = ["--model", tiny_model, "--out", "run", "--max-steps", "2", "--json"]
    python.with_name("bash").symlink_to(shutil.which("bash"))  # Ray starts its workers with it
    no_compiler = os.environ | {"PATH": str(python.parent)}
    printed = output_of(
        python.with_name("millpond"), "train", sums, *flags, cwd=tmp_path, env=no_compiler
    )
    assert json.loads(printed)["steps"] == 2
    assert (tmp_path / "run/adapter/adapter_model.safetensors").exists()
