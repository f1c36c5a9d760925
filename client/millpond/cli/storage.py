"""The commands that list and delete what a team keeps on a service."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from millpond.cli.flags import switch
from millpond.cli.remote import connect
from millpond.cli.terminal import Terminal
from millpond.client import Client
from millpond.sweeps import sweep_named
from millpond_platform.common.errors import ConflictError, NotFoundError, RequestError
from millpond_platform.common.units import file_size
from millpond_platform.results.holdings import HeldJob, HeldUpload, JobDeletion, some_ids

Yes = Annotated[bool, switch("--yes", "Do not ask for a confirmation.", "-y")]

_UPLOAD_ID = re.compile("(file|bundle|upload)-[0-9a-f]{16}")
_USERS_NAMED = 2


def files(terminal: Terminal) -> None:
    """List your team's uploads and jobs, with the storage that they take."""
    held = connect(terminal).files()
    if terminal.as_json:
        terminal.print_json(held.model_dump())
        return
    if held.uploads:
        header = ["Upload", "Name", "Size", "Expires", "Used by"]
        terminal.print_table(header, map(_row, held.uploads))
        terminal.print()
    if held.jobs:
        header = ["Job", "Name", "Size", "Weights", "Expires", "Model used by"]
        terminal.print_table(header, map(_row, held.jobs))
        terminal.print()
    terminal.print(held.team.summary)


def _row(one: HeldUpload | HeldJob) -> list[str]:
    sizes = [file_size(one.bytes)]
    if isinstance(one, HeldJob):
        has_ended = one.state.is_terminal
        sizes = [*sizes, file_size(one.model_bytes)] if has_ended else [f"{sizes[0]} reserved", ""]
    expiry = f"{one.expires_at[:16]}Z" if one.expires_at else ""
    return [one.id, one.name, *sizes, expiry, some_ids(one.used_by, _USERS_NAMED)]


def delete(
    terminal: Terminal,
    names: Annotated[
        list[str],
        typer.Argument(metavar="JOB_OR_UPLOAD...", help="Jobs, sweeps, or uploads' ids."),
    ],
    model_only: Annotated[
        bool, switch("--model-only", "Delete only the jobs' weights and checkpoints.")
    ] = False,
    keep_uploads: Annotated[
        bool, switch("--keep-uploads", "Keep the uploads that no other job uses.")
    ] = False,
    cancel: Annotated[bool, switch("--cancel", "First cancel a job that has not ended.")] = False,
    yes: Yes = False,
) -> None:
    """Delete jobs, their models, or uploads, for good."""
    client, names = connect(terminal), list(dict.fromkeys(name.strip() for name in names))
    upload_ids = list(filter(_UPLOAD_ID.fullmatch, names))
    if model_only and (upload_ids or cancel):
        message = "--model-only takes only jobs that have ended, and neither uploads nor --cancel."
        raise RequestError("invalid_request", message)
    job_ids = [job for one in names if one not in upload_ids for job in _jobs_named(client, one)]
    plans = client.preview_deletion(*job_ids, model_only=model_only, keep_uploads=keep_uploads)
    for plan in plans:
        if not (plan.state.is_terminal or cancel):
            fix = "Wait for it to end" if model_only else "Add --cancel to end it first"
            message = f"{plan.id} is still {plan.state}, so nothing was deleted. {fix}."
            raise ConflictError("job_not_finished", message)
    known = {one.id: one for one in client.files().uploads} if upload_ids else {}
    if unknown := [name for name in upload_ids if name not in known]:
        raise NotFoundError.of("upload", unknown[0])
    going = {one.id for plan in plans for one in plan.uploads}
    uploads = [known[name] for name in upload_ids if name not in going]
    things: list[JobDeletion | HeldUpload] = [*plans, *uploads]
    confirm(terminal, [line for one in things for line in one.consequences], "yes", given=yes)
    done = []
    for plan in plans:
        terminal.status(f"Deleting {plan.id}")
        if model_only:
            done.append(client.delete_model(plan.id))
        else:
            done.append(client.delete_job(plan.id, keep_uploads=keep_uploads, cancel=cancel))
        _report(terminal, f"{'the model of ' * model_only}{plan.id}")
    for upload in uploads:
        client.delete_file(upload.id)
        _report(terminal, upload.id)
    if terminal.as_json:
        jobs, described = ([one.model_dump() for one in side] for side in (done, uploads))
        terminal.print_json({"jobs": jobs, "uploads": described})


def _jobs_named(client: Client, name: str) -> list[str]:
    return [job.id for job in sweep] if (sweep := sweep_named(client, name)) else [name]


def _report(terminal: Terminal, what: str) -> None:
    (terminal.note if terminal.as_json else terminal.print)(f"Deleted {what}.")


def confirm(terminal: Terminal, consequences: Sequence[str], word: str, *, given: bool) -> None:
    """Says what will be deleted, and refuses unless --yes was given or `word` is typed."""
    for line in consequences:
        terminal.note(line)
    if given:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        message = "Nothing was deleted, since there is no terminal to ask on. Add --yes."
        raise RequestError("not_confirmed", message)
    terminal.note(f"This cannot be undone. Type {word} to go on:")
    if sys.stdin.readline().strip() != word:
        raise RequestError("not_confirmed", "Nothing was deleted.")
