"""The `millpond` command. Heavy libraries load inside its commands, so that `--help` is quick."""

import os
import sys
from typing import Annotated, Any

import typer

from millpond import __version__
from millpond.cli import (
    chat,
    check,
    evaluate,
    import_config,
    qualify,
    remote,
    results,
    storage,
    teams,
    track,
    usage,
)
from millpond.cli.flags import Handler, switch, with_terminal
from millpond.cli.help import Command, Group
from millpond.cli.local import backups, doctor, operator, train
from millpond.cli.local.export import command as export
from millpond.cli.terminal import INTERRUPTED, Terminal
from millpond.installation import require_whole_product
from millpond_platform.common.errors import InputError, MillpondError

_HINT = "`millpond --help` lists the commands, and `millpond COMMAND --help` lists their flags."

app = typer.Typer(
    cls=Group,
    help="Fine-tune a language model, with LoRA or in full, on Ray Train and DeepSpeed.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
keys = typer.Typer(cls=Group, help="Create, list and revoke API keys.")


class _LocalCommand(Command):
    """A command that the light client cannot run."""

    def invoke(self, ctx: Any) -> Any:
        require_whole_product(f"`{ctx.command_path}`")
        return super().invoke(ctx)


class _ExportCommand(_LocalCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, export.with_gguf_type(args, self.make_parser(ctx)))


def _add(heading: str, kind: type[Command], *commands: Handler) -> None:
    for command in commands:
        app.command(cls=kind, rich_help_panel=heading)(with_terminal(command))


_HERE, _SERVICE = "Train on this machine", "Train on a service"
_RESULTS, _OPERATOR = "Use the results", "Run a service"
_add("Check before training", Command, check.check, qualify.qualify)
app.command("import", cls=Command, rich_help_panel="Check before training")(
    with_terminal(import_config.import_)
)
_add(_HERE, _LocalCommand, train.train, train.resume, doctor.doctor)
_add(_SERVICE, Command, remote.gpus, remote.estimate, remote.submit, remote.jobs, remote.status)
_add(_SERVICE, Command, remote.logs, remote.stop, remote.cancel, remote.recover, usage.usage)
app.command("eval", cls=Command, rich_help_panel=_RESULTS)(with_terminal(evaluate.evaluate))
_add(_SERVICE, Command, storage.files, storage.delete)
_add(_RESULTS, Command, results.download, results.compare, track.track, chat.chat)
_add(_RESULTS, _ExportCommand, export.export)
_add(_OPERATOR, _LocalCommand, operator.serve, operator.balance)
_add(_OPERATOR, _LocalCommand, backups.backup, backups.restore)
app.add_typer(keys, name="keys", rich_help_panel=_OPERATOR)
keys.command("create", cls=_LocalCommand)(with_terminal(operator.create))
keys.command("list", cls=_LocalCommand)(with_terminal(operator.list_all))
keys.command("revoke", cls=_LocalCommand)(with_terminal(operator.revoke))
_teams = typer.Typer(cls=Group, help="List and delete teams, and set their quotas and retention.")
app.add_typer(_teams, name="teams", rich_help_panel=_OPERATOR)
_teams.command("list", cls=Command)(with_terminal(teams.list_all))
_teams.command("set", cls=Command)(with_terminal(teams.change))
_teams.command("delete", cls=Command)(with_terminal(teams.delete))


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    show_version: Annotated[bool, switch("--version", "Print the version.")] = False,
) -> None:
    if show_version or not context.invoked_subcommand:
        typer.echo(f"millpond {__version__}" if show_version else context.get_help())
        raise typer.Exit


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # --json is looked for before parsing, since a refusal of the arguments must be JSON too.
    with Terminal(as_json="--json" in arguments) as terminal:
        try:
            return app(arguments, prog_name="millpond", standalone_mode=False, obj=terminal) or 0
        except typer.TyperException as error:
            return terminal.fail(InputError(f"{error.format_message().rstrip('.')}. {_HINT}"))
        except MillpondError as error:
            return terminal.fail(error)
        except (KeyboardInterrupt, typer.Abort):
            return INTERRUPTED


def main() -> None:
    sys.exit(run(sys.argv[1:]))
