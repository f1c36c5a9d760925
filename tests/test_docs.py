"""The links, flags, variables and source files that the manual mentions exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from millpond.cli.app import app
from millpond_platform.system.settings import ExportSettings, ServiceSettings

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("benchmarks", "client", "examples", "platform", "serve", "tests", "train")
SOURCES = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
VARIABLE = re.compile(r"MILLPOND_[A-Z_]*[A-Z]\b")
SETTINGS = {
    f"MILLPOND_{name.upper()}"
    for name in ServiceSettings.model_fields | ExportSettings.model_fields
}
OTHER_PROGRAMS_FLAGS = {"--soft-delete-duration", "--unit", "--logdir"}


def on_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text())


def code_spans(page):
    return re.findall("`([^`]+)`", prose(page))


def shell_lines(page):
    scripts = (code for language, code in FENCED.findall(page.read_text()) if language == "sh")
    return [line for script in scripts for line in script.replace("\\\n", " ").splitlines()]


def anchors(page):
    """Returns the ids that GitHub gives the page's headings."""
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def flags_by_command(command, words="millpond"):
    yield words, {"--help", *(name for one in command.params for name in one.opts)}
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags_by_command(inner, f"{words} {name}")


@pytest.fixture(scope="module")
def commands():
    return dict(flags_by_command(get_command(app)))


@pytest.fixture(scope="module")
def other_flags():
    """The flags of the benchmarks, of the tests, and of the vLLM command that `export` prints."""
    files = [*ROOT.glob("benchmarks/**/*.py"), ROOT / "tests/conftest.py"]
    files += ROOT.glob("client/**/vllm.py")
    return {
        flag for file in files for flag in FLAG.findall(file.read_text())
    } | OTHER_PROGRAMS_FLAGS


@pytest.fixture(scope="module")
def variables():
    """The settings, and the variables that some code reads by name."""
    quoted = re.compile(r'"(MILLPOND_[A-Z_]+)"')
    return SETTINGS | {name for file in SOURCES for name in quoted.findall(file.read_text())}


@on_each([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@on_each(MANUAL)
def test_each_command_takes_the_flags_that_it_is_shown_with(page, commands):
    calls = re.compile(
        r"(?:^|[ ('])(millpond (?:(?:keys|teams) [a-z]+|[a-z]+))([^#|;`]*(?:\|\S[^#|;`]*)*)"
    )
    for line in [*shell_lines(page), *code_spans(page)]:
        for command, arguments in calls.findall(line):
            assert command in commands, line
            assert {*FLAG.findall(arguments)} <= commands[command], line


@on_each(MANUAL)
def test_flags_exist(page, commands, other_flags):
    benchmarks = [line for line in shell_lines(page) if "benchmarks/" in line or "gpu-dry" in line]
    named = {flag for text in [*code_spans(page), *benchmarks] for flag in FLAG.findall(text)}
    unknown = named - other_flags.union(*commands.values())
    assert not unknown


@on_each(MANUAL)
def test_variables_exist(page, variables):
    assert not {*VARIABLE.findall(page.read_text())} - variables


@on_each(MANUAL)
def test_source_files_exist(page):
    for path in re.findall(r"\b\w+/[\w/]+\.py\b", page.read_text()):
        assert any(file.match(path) for file in SOURCES), path


def test_every_setting_of_the_service_is_in_the_manual():
    assert not SETTINGS - {name for page in MANUAL for name in VARIABLE.findall(page.read_text())}


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
