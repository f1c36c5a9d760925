"""`millpond import`, which turns another trainer's config into a recipe and a command."""

from pathlib import Path
from typing import Annotated

import typer

from millpond.cli.flags import option, require_amount
from millpond.cli.terminal import Terminal, literal
from millpond.importing.imported import TITLES, Imported, Tool, import_config
from millpond.importing.translation import Status
from millpond.installation import is_light_client
from millpond_platform.common.errors import InputError
from millpond_platform.spec.methods import MethodName

_HEADINGS: dict[Status, str] = {
    "translated": "Translated",
    "not_needed": "Not needed",
    "approximated": "Approximated, so the run will differ",
    "no_equivalent": "No equivalent, so the run goes without",
}


def import_(
    terminal: Terminal,
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A config in YAML or JSON.")],
    out: Annotated[
        Path | None, option("FILE", "The new recipe. [default: CONFIG's name, as .millpond.yaml]")
    ] = None,
    gpus: Annotated[
        int | None,
        option("N", "How many GPUs the config ran on, which multiply its batch size.", min=1),
    ] = None,
    method: Annotated[
        MethodName | None, option("METHOD", "For TRL, the script's method. [default: inferred]")
    ] = None,
    tool: Annotated[
        Tool | None, option("axolotl|llama-factory|trl", "Whose config it is. [default: inferred]")
    ] = None,
    max_usd: Annotated[
        float | None, option("USD", "Give a `submit` command, with this cap.", min=0)
    ] = None,
) -> None:
    """Turn an Axolotl, LLaMA-Factory or TRL config into a recipe and a command.

    It lists what became of every key, and trains nothing.
    """
    require_amount("--max-usd", max_usd)
    out = (out or Path(f"{config.stem}.millpond.yaml")).expanduser()
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"The recipe is YAML. Give --out a name such as {out.stem}.yaml.")
    imported = import_config(
        config.expanduser(),
        out,
        tool=tool,
        method=method,
        gpus=gpus,
        verb="submit" if max_usd is not None else "estimate" if is_light_client() else "train",
        max_usd=max_usd,
    )
    text = imported.recipe_text()
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}). Give --out a new file.") from None
    if terminal.as_json:
        terminal.print_json(imported.model_dump())
    else:
        _show(terminal, imported)


def _show(terminal: Terminal, imported: Imported) -> None:
    """Prints what differs last, where it is read, and keys with the same verdict on one line."""
    sections = {f"{TITLES[imported.tool]}'s defaults, for what the config omits": imported.defaults}
    for status, heading in _HEADINGS.items():
        keys: dict[str, list[str]] = {}
        for one in imported.keys:
            if one.status == status:
                keys.setdefault(one.detail, []).append(one.key)
        sections[heading] = [f"{', '.join(names)} -> {detail}" for detail, names in keys.items()]
    for heading, lines in (sections | {"Notes": imported.notes}).items():
        if lines:
            terminal.print(heading, "bold")
            terminal.print(literal("".join(f"  {line}\n" for line in lines)))
    terminal.print(f"Wrote {imported.recipe_file}. To run it:\n\n{imported.command}")
    if imported.export_command:
        terminal.print(f"\nThen, to upload the result:\n\n{imported.export_command}")
