"""An installed Millpond, and not the checkout, trains."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def install(requirement, folder):
    """Gives the new environment's Python, and its packages."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    return python, Path(output_of(python, "-c", "import site; print(site.getsitepackages()[0])"))


def contents(packages):
    files = (one for one in packages.rglob("*") if one.is_file() and one.suffix != ".pyc")
    return {
        one.relative_to(packages): one.read_bytes()
        for one in files
        if one.name not in ("RECORD", "direct_url.json")  # which say where it came from
    }


def test_a_wheel_trains_outside_the_checkout_and_git_gives_the_same(tiny_model, sums, tmp_path):
    output_of("git", "clone", ROOT, tmp_path / "committed")
    output_of(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "committed")
    python, packages = install(*tmp_path.glob("*.whl"), tmp_path / "venv")
    assert contents(install(f"git+file://{ROOT}", tmp_path / "from git")[1]) == contents(packages)

    # The libraries are borrowed, which saves gigabytes; the editable install does not come along.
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
