"""`millpond export`: its flags, and its steps in order."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer

from millpond.cli.flags import option, switch
from millpond.cli.terminal import Terminal
from millpond_platform.common.errors import InputError
from millpond_platform.results.adapter import VALUE_HEAD_FILE
from millpond_platform.spec.plan import Plan

_GGUF, _DEFAULT_GGUF = "--gguf", "f16"


def with_gguf_type(args: list[str], parser: Any) -> list[str]:
    """Gives a bare --gguf its default type, since Typer cannot declare an optional value."""
    end = args.index("--") if "--" in args else len(args)
    typed = [f"{_GGUF}={_DEFAULT_GGUF}" if word == _GGUF else word for word in args[:end]]
    typed += args[end:]
    # The next word is a type only if the command has its JOB_OR_DIR without that word.
    _, spare, _ = parser.parse_args(list(typed))
    for place, word in enumerate(args[: end - 1] if spare else ()):
        if word == _GGUF and not args[place + 1].startswith("-"):
            typed[place] = word
    return typed


def export(
    terminal: Terminal,
    name: Annotated[
        str, typer.Argument(metavar="JOB_OR_DIR", help="A job's name or id, or a run folder.")
    ],
    out: Annotated[
        Path | None, option("DIR", "The folder to write, which must be new or empty.")
    ] = None,
    merged: Annotated[bool, switch("--merged", "Merge the adapter into its model.")] = False,
    gguf: Annotated[
        str | None,
        option("[TYPE]", "Write a GGUF, such as f16 (the default) or q4_k_m, and a Modelfile."),
    ] = None,
    precision: Annotated[
        Literal["fp32", "bf16"] | None,
        option("fp32|bf16", "The precision of a whole model. [default: fp32, or as fully tuned]"),
    ] = None,
    model: Annotated[
        str | None, option("FOLDER", "The base model's folder, if it has moved.")
    ] = None,
    push: Annotated[
        str | None, option("REPO", "Upload to this private repository on the Hugging Face Hub.")
    ] = None,
    public: Annotated[bool, switch("--public", "Let --push make or use a public one.")] = False,
) -> None:
    """Export an adapter, a merged or fully tuned model, or a GGUF.

    It writes a folder with a model card, and prints the command that serves it. With --push, it
    uploads that folder, and needs no --out.
    """
    if out is None and push is None:
        raise InputError("Give --out a folder to write, --push a repository on the Hub, or both.")
    if public and push is None:
        raise InputError("--public is for --push. Add that, or leave it out.")

    from millpond.cli.local.export import folder as files
    from millpond.cli.local.export import whole_model
    from millpond.cli.local.export.gguf import Converter
    from millpond.cli.local.export.push import Repository
    from millpond.cli.local.export.vllm import vllm_command
    from millpond.cli.local.folders import adapter_of
    from millpond.cli.local.tuned_models import fetched_base
    from millpond_platform.runs.published import PublishedModel, read_published
    from millpond_platform.runs.tokenizer_files import is_saved_again

    repository = None if push is None else Repository.checked(push, may_be_public=public)
    is_kept = out is not None
    out = out or Path(terminal.enter_context(TemporaryDirectory()), str(push).rpartition("/")[2])
    out, drift = out.expanduser().resolve(), None
    notes: list[str] = []
    whole_in: str | None = None  # the precision of a whole model, if one is written
    converter = None if gguf is None else Converter.find(gguf, files.served_name(out))
    only_gguf = converter and not merged
    terminal.status("Fetching the weights")
    with files.atomic_folder(out) as staging, adapter_of(name) as source:
        published, scratch = read_published(source), staging.parent
        plan = published.plan
        _refuse_misfits(plan, merged=merged, gguf=gguf, precision=precision, model=model)
        if repository:
            repository.create()
        (folder := scratch / "merged" if only_gguf else staging).mkdir(exist_ok=True)

        if isinstance(published, PublishedModel):
            whole_model.describe(published, folder)
            whole_in = precision or whole_model.precision_of(folder)
            terminal.status("Copying the model")
            exported = whole_model.add_weights(
                published, folder, whole_in, notes.append, is_scratch=folder != staging
            )
        else:
            exported = files.copy_adapter(published, folder)
            model = fetched_base(plan.base_job) if model is None else model
            if model is not None:
                exported = files.with_moved_base(exported, folder, model)
            if merged or converter:
                exported, base = files.fit_to_base(exported, folder, is_merged=True)
                if converter:
                    terminal.status("Trying llama.cpp's converter")
                    converter.check(exported.plan, folder, base, scratch)
                terminal.status("Merging")
                drift = files.merge(exported, folder, whole_in := precision or "fp32")
            elif model is not None or is_saved_again(folder):
                notes += files.update_adapter(exported, folder)
        if whole_in and (head := folder / VALUE_HEAD_FILE).exists():
            head.unlink()  # a server may load every safetensors file as part of the model
            notes.append(f"Left out {VALUE_HEAD_FILE}, which only PPO's training uses.")
        if converter:
            terminal.status("Converting to GGUF")
            converter.write(exported, folder, scratch, staging)

    commands = converter.commands(out) if converter and is_kept else {}
    if (
        is_kept
        and not only_gguf
        and (vllm := vllm_command(exported.plan, out, whole_in, notes.append))
    ):
        commands["vllmCommand"] = vllm
    pushed = None
    if repository:
        if is_kept:  # which it is even if the upload fails
            terminal.note(f"Wrote {out}.")
        terminal.status(f"Uploading to {repository.id}")
        pushed = repository.push(out, exported.plan, notes.append)
    if drift is not None:
        terminal.note(f"Merging changed no logit by more than {drift:.1e} of the largest logit.")
    for note in notes:
        terminal.note(note)
    if terminal.as_json:
        path = str(out) if is_kept else None
        facts = {"path": path, "merged": merged, "logitDrift": drift, "notes": notes}
        gguf_file = str(out / converter.file_name) if converter and is_kept else None
        terminal.print_json(
            facts | {"gguf": gguf_file, "vllmCommand": None, "hub": pushed} | commands
        )
    else:
        opening = f"Wrote {out}."
        if pushed:
            access = "private" if pushed["private"] else "public"
            opening = f"Pushed to {pushed['url']}, which is {access}."
        terminal.print(
            "\n\n".join([opening + " To serve it:" * bool(commands), *commands.values()])
        )


def _refuse_misfits(
    plan: Plan, *, merged: bool, gguf: str | None, precision: str | None, model: str | None
) -> None:
    """Refuses the flags that do not apply to what the run has published."""
    from millpond_platform.runs.published import NEEDS_NO_BASE

    if plan.heads and gguf is not None:
        raise InputError(
            "A reward model cannot be a GGUF: llama.cpp's converter has no place for its score "
            "head. Leave --gguf out, and score with the code in the export's README.md."
        )
    if plan.is_full and model is not None:
        raise InputError(NEEDS_NO_BASE)
    if precision and not (merged or plan.is_full) and gguf is None:
        raise InputError("--precision is for a merged model. Add --merged, or leave it out.")
