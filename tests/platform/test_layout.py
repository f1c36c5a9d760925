import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
assert not {"ray", "torch", "transformers", "pyarrow", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--target-modules" in done.stdout


def test_every_library_that_the_source_imports_is_declared():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    del extras["dev"]
    wanted = [*project["dependencies"], *(one for extra in extras.values() for one in extra)]
    declared = {canonicalize_name(Requirement(one).name) for one in wanted}
    packages = [
        ROOT / one for one in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    ]
    imported = set()
    for file in (file for package in packages for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    libraries = imported - sys.stdlib_module_names - {package.name for package in packages}
    libraries.discard("_typeshed")  # which only a type checker imports
    sources = packages_distributions()
    assert "torch" in libraries
    assert {
        one for one in libraries if not declared & {*map(canonicalize_name, sources[one])}
    } == set()
