"""`millpond backup` and `millpond restore`. They use the service's settings, and need no key."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from millpond.cli.flags import switch
from millpond.cli.terminal import Terminal
from millpond_platform.common.text import counted

if TYPE_CHECKING:
    from millpond_platform.backup.manifest import Manifest


def backup(
    terminal: Terminal,
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="A new folder, on disk or in a bucket.")
    ],
) -> None:
    """Copy the service's database and storage. It may be running."""
    from millpond_platform.backup.create import back_up
    from millpond_platform.system.settings import ServiceSettings

    _report(terminal, "saved", folder, back_up(ServiceSettings.read(), folder, terminal))


def restore(
    terminal: Terminal,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The folder of a backup.")],
    only_verify: Annotated[
        bool, switch("--verify", "Only check the backup's files, and restore nothing.")
    ] = False,
) -> None:
    """Restore a backup into an empty database and storage."""
    from millpond_platform.backup import restore as restoring
    from millpond_platform.system.settings import ServiceSettings

    if only_verify:
        return _report(terminal, "verified", folder, restoring.verify(folder, terminal))
    manifest = restoring.restore(ServiceSettings.read(), folder, terminal)
    _report(terminal, "restored", folder, manifest)
    terminal.note(
        "Revoke again any key that was revoked since then, and repeat any deletion. "
        "Unfinished jobs continue when you start the service."
    )


def _report(terminal: Terminal, status: str, folder: str, manifest: "Manifest") -> None:
    for name in manifest.lost_uploads:
        terminal.note(f"Warning: {name} was already missing or damaged in the service's storage.")
    files = len(manifest.files)
    if terminal.as_json:
        summary = manifest.model_dump(exclude={"format", "database", "files"})
        totals = {"files": files, "bytes": manifest.size}
        terminal.print_json({"status": status, "location": folder} | summary | totals)
    else:
        terminal.print(
            f"{status.capitalize()} {folder}, the service as of {manifest.created_at}: "
            f"{counted(manifest.jobs, 'job')} ({manifest.unfinished_jobs:,} unfinished), "
            f"{counted(files, 'file')}, {decimal(manifest.size)}."
        )
