import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_nothing_shadows_the_standard_librarys_platform():
    assert (ROOT / "platform/millpond_platform").is_dir()
    assert not (ROOT / "platform/__init__.py").exists()
    assert not (ROOT / "tests/platform/__init__.py").exists()


def test_help_loads_no_heavy_library():
    script = """
import sys
from millpond.cli.app import run
assert run(["train", "--help"]) == 0
assert not {"ray", "torch", "transformers", "pyarrow"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--target-modules" in done.stdout
