"""Makes a GGUF of a merged model with llama.cpp's converter, and a Modelfile for Ollama."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from tokenizers import Tokenizer

from millpond.cli.local.export.folder import Export
from millpond_platform.chat.template import ChatTemplate
from millpond_platform.common.errors import (
    BadRowError,
    InputError,
    MillpondError,
    ModelError,
    RunError,
)
from millpond_platform.models.files import TOKENIZER_AND_PROCESSOR_FILES, ModelFiles
from millpond_platform.results.adapter import PLAN_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG
from millpond_platform.runs.model_card import CARD_FILE, RECORD_FILE, gguf_card
from millpond_platform.runs.tokenizer_files import (
    portable_class,
    read_config,
    read_template,
    set_vocabulary,
    special_tokens,
    write_config,
)
from millpond_platform.spec.plan import Plan
from millpond_platform.system.settings import ExportSettings

MODELFILE = "Modelfile"
_MIN_CONTEXT = 4_096  # Ollama's own, on a small GPU
_MARK = "MillpondTurn"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_NEEDS_JINJA = "# No Go template can stand for this model's. Use an Ollama that reads the GGUF's."

_CONVERTED = ("f16", "bf16", "f32", "q8_0")
# Those of llama-quantize's types that need no importance matrix.
_QUANTIZED = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0"),
    *("iq4_nl", "iq4_xs", "mxfp4_moe", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
_SCRIPT, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_SETUP = (
    "Make an environment for it in llama.cpp's folder: `python -m venv .venv && .venv/bin/pip "
    "install -r requirements/requirements-convert_hf_to_gguf.txt`. Or set "
    "MILLPOND_LLAMA_CPP_PYTHON to a Python that has those."
)
_NEXT_LAYERS = "num_nextn_predict_layers"
_LINES_SHOWN = 2
_NOISE = re.compile(r"\s|INFO:|Traceback|During handling|The above exception")
_PLACE = re.compile(r'^  File ".*?([^/"]+)", line (\d+).*\n    (.+)', re.MULTILINE)


def modelfile(
    gguf: str, template: ChatTemplate | None, stops: Sequence[str], added_bos: str, longest: int
) -> str:
    """Returns Ollama's Modelfile. `added_bos` is what the tokenizer puts before any text, and
    `longest` is the length of the longest training example."""
    lines = [f"FROM ./{gguf}"]
    if template:
        go = go_template(template, added_bos)
        lines.append(f'TEMPLATE """{go}"""' if go else _NEEDS_JINJA)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not re.search(r'["\r\n]', stop)]
    # As `millpond chat` samples. Ollama's own penalty would fall on a reply that quotes its prompt.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if longest > _MIN_CONTEXT:  # or Ollama would cut the prompt
        lines.append(f"PARAMETER num_ctx {1 << (longest - 1).bit_length()}")
    return "\n".join(lines) + "\n"


def go_template(template: ChatTemplate, added_bos: str) -> str | None:
    """Returns a Go template that prompts plain chats as this one does, if fixed text around each
    turn can. Ollama prefers the GGUF's own template where that has tools or thinking."""

    def between(roles: str) -> list[str]:
        chat = [{"role": _ROLES[role], "content": _MARK} for role in roles]
        return template.render(chat, None, prompting=True).removeprefix(added_bos).split(_MARK)

    try:
        start, to_reply, to_user, end = between("uau")
        to_system, after_system, *rest = between("suauau")
        is_regular = (
            rest == [to_reply, to_user, to_reply, to_user, end]
            and between("u") == [start, end]
            and between("su") == [to_system, after_system, end]
        )
        # A reply that opens with reasoning or a channel needs a parser, which comes with Jinja.
        prompt, opening = template.opening([{"role": "user", "content": _MARK}], None)
    except (BadRowError, ValueError):
        return None
    if not is_regular or opening.strip() or prompt.rstrip().endswith("<think>"):
        return None
    return (
        f"{{{{ if .System }}}}{_text(to_system)}{{{{ .System }}}}{_text(after_system)}\n"
        f"{{{{- else }}}}{_text(start)}{{{{ end }}}}\n"
        '{{- range .Messages }}\n{{- if eq .Role "user" }}{{ .Content }}\n'
        '{{- else if eq .Role "assistant" }}'
        f"{_text(to_reply)}{{{{ .Content }}}}{_text(to_user)}\n"
        f"{{{{- end }}}}\n{{{{- end }}}}{_text(end)}"
    )


def _text(text: str) -> str:
    """Returns text as a Go string, in which neither braces nor quotes mean anything."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


@dataclass(frozen=True)
class Converter:
    """Runs llama.cpp to make a GGUF of one type."""

    name: str  # of the model, as it is served
    kind: str
    python: str
    script: Path
    quantizer: str | None  # None for a type that the script writes

    @classmethod
    def find(cls, kind: str, name: str) -> "Converter":
        if kind.lower() not in (*_CONVERTED, *_QUANTIZED):
            types = ", ".join((*_CONVERTED, *_QUANTIZED))
            raise InputError(f"--gguf has no type {kind!r}. Give none, or one of {types}.")
        settings = ExportSettings.read()
        kind, place = kind.lower(), settings.llama_cpp
        script = place / _SCRIPT if place and place.is_dir() else place
        if not script or not script.is_file():
            fault = f"there is no {script}" if script else "MILLPOND_LLAMA_CPP is not set"
            raise InputError(
                f"--gguf needs llama.cpp's {_SCRIPT}, and {fault}. Clone "
                "https://github.com/ggml-org/llama.cpp, and set MILLPOND_LLAMA_CPP to its folder."
            )
        own = shutil.which(script.parent / ".venv/bin/python")
        named = os.path.expanduser(settings.llama_cpp_python or own or sys.executable)  # noqa: PTH111
        if not (python := shutil.which(named)):
            raise InputError(f"MILLPOND_LLAMA_CPP_PYTHON is {named}, which cannot be run. {_SETUP}")
        if kind in _CONVERTED:
            return cls(name, kind, python, script, None)
        built = script.parent / "build/bin" / _QUANTIZER
        if not (quantizer := shutil.which(built) or shutil.which(_QUANTIZER)):
            raise InputError(
                f"--gguf {kind} needs {_QUANTIZER}, which is neither on the PATH nor in "
                f"{script.parent}/build/bin. Install or build llama.cpp, or give --gguf q8_0."
            )
        return cls(name, kind, python, script, quantizer)

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.kind}.gguf"

    def commands(self, folder: Path) -> dict[str, str]:
        """Returns the commands that serve the GGUF in that folder, by their keys in `--json`."""
        server = ["llama-server", "--model", str(folder / self.file_name), "--jinja"]
        ollama = ["ollama", "create", self.name, "--file", str(folder / MODELFILE)]
        return {"llamaServerCommand": shlex.join(server), "ollamaCommand": shlex.join(ollama)}

    def check(self, plan: Plan, folder: Path, base: ModelFiles, scratch: Path) -> None:
        """Converts the vocabulary alone, so that a refusal comes before the merge."""
        source = _converter_input(plan, folder, base, scratch / "vocabulary")
        options = ["--vocab-only", "--outfile", scratch / "vocabulary.gguf", "--outtype", "f16"]
        _run(_SCRIPT, [self.python, self.script, *_model_arguments(source), *options], ModelError)

    def write(self, export: Export, merged: Path, scratch: Path, folder: Path) -> None:
        """Writes the GGUF and its Modelfile into `folder`, with a card if it has none."""
        plan, file = export.plan, folder / self.file_name
        source = _converter_input(
            plan, merged, ModelFiles(self.name, merged, None), scratch / "model"
        )
        converted, kind = (scratch / "f16.gguf", "f16") if self.quantizer else (file, self.kind)
        options = ["--outfile", converted, "--outtype", kind, f"--model-name={self.name}"]
        _run(_SCRIPT, [self.python, self.script, *_model_arguments(source), *options], RunError)
        if self.quantizer:
            _run(_QUANTIZER, [self.quantizer, converted, file, self.kind.upper()], RunError)
        (folder / MODELFILE).write_text(_modelfile(plan, merged, file.name), encoding="utf-8")
        if folder != merged:
            for kept in filter(Path.exists, (merged / PLAN_FILE, merged / RECORD_FILE)):
                shutil.copyfile(kept, folder / kept.name)
            card = gguf_card(plan, export.record, list(self.commands(Path()).values()))
            (folder / CARD_FILE).write_text(card, encoding="utf-8")


def _converter_input(plan: Plan, folder: Path, model: ModelFiles, source: Path) -> Path:
    """Makes the folder that the converter reads, from `folder`'s tokenizer and `model`'s weights.

    A GGUF has one end token, and no place for template variables. So the token that ends a turn
    becomes that one, and the template sets its variables itself.
    """
    source.mkdir()
    for file in filter(Path.exists, (folder / name for name in TOKENIZER_AND_PROCESSOR_FILES)):
        shutil.copyfile(file, source / file.name)
    for file in model.fetch_weights():
        (source / file.name).symlink_to(file)
    described = (model.folder / name for name in ("config.json", "model.safetensors.index.json"))
    for file in filter(Path.exists, described):
        shutil.copyfile(file, source / file.name)
    set_vocabulary(of_model := read_config(source / "config.json"), plan.vocabulary)
    write_config(source / "config.json", of_model)
    config, variables = read_config(source / TOKENIZER_CONFIG), dict(plan.template_kwargs)
    end = _tokenizer(folder).id_to_token(plan.stop_token_ids[0])
    eos = special_tokens(folder).get("eos_token")
    if end != eos:
        config["eos_token"], variables = end, {"eos_token": eos or ""} | variables
    # The converter runs on transformers 4, and some models are published for 5.
    if name := config.get("tokenizer_class"):
        config["tokenizer_class"] = portable_class(name)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config.pop("chat_template", None)  # which older converters prefer to the template's own file
    write_config(source / TOKENIZER_CONFIG, config)
    if template := read_template(folder):
        (source / TEMPLATE_FILE).write_bytes(with_variables(template, variables).encode())
    return source


def _model_arguments(source: Path) -> list[str]:
    """Returns the converter's arguments for a model's folder.

    A model that transformers has saved has lost its multi-token prediction layers, and the
    converter must be told so: by a flag for layers of their own, or else by the config.
    """
    config = read_config(source / "config.json")
    text = config.get("text_config", config)
    if text.get(_NEXT_LAYERS) and not _holds(source, f".layers.{text['num_hidden_layers']}."):
        text[_NEXT_LAYERS] = 0
        write_config(source / "config.json", config)
    has_lost_them = "mtp_num_hidden_layers" in text and not _holds(source, "mtp")
    return [str(source), "--no-mtp"] if has_lost_them else [str(source)]


def _holds(source: Path, part_of_name: str) -> bool:
    files: list[Any] = [safe_open(file, "numpy") for file in source.glob("*.safetensors")]
    return any(part_of_name in name for file in files for name in file.keys())  # noqa: SIM118


def with_variables(template: str, variables: dict[str, Any]) -> str:
    """Returns a template that sets those of the variables that it reads."""
    read = {
        name: one for name, one in variables.items() if name.isidentifier() and name in template
    }
    settings = "".join(f"{{% set {name} = {_literal(one)} %}}" for name, one in read.items())
    # Jinja drops the line break after a block, which would otherwise be the template's first.
    return f"{settings}\n{template}" if settings else template


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{_literal(key)}: {_literal(one)}" for key, one in value.items())
        return f"{{ {', '.join(items)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _modelfile(plan: Plan, merged: Path, gguf: str) -> str:
    tokenizer, source, tokens = _tokenizer(merged), read_template(merged), special_tokens(merged)
    variables = tokens | plan.template_kwargs
    template = ChatTemplate(source, variables, plan.template_date) if source else None
    stops = [tokenizer.id_to_token(token) for token in plan.stop_token_ids]
    bos = tokens.get("bos_token", "")
    adds_bos = tokenizer.encode("").tokens[:1] == [bos]
    return modelfile(gguf, template, stops, bos * adds_bos, plan.longest_example)


def _tokenizer(folder: Path) -> Any:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def _run(name: str, command: list[Any], kind: type[MillpondError]) -> None:
    ended = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    if not ended.returncode:
        return
    lines = [line for line in ended.stdout.splitlines() if line and not _NOISE.match(line)]
    said = " ".join(line[:300] for line in lines[-_LINES_SHOWN:])
    if places := _PLACE.findall(ended.stdout):  # a failed assertion has no message of its own
        said += ", at {} line {}: {:.200}".format(*places[-1])
    if "ModuleNotFoundError" in said or "ImportError" in said:
        raise InputError(f"{command[0]} cannot run llama.cpp's converter ({lines[-1]}). {_SETUP}")
    fix = "A newer llama.cpp may know this model. --merged alone does not need it."
    if ended.returncode == -signal.SIGKILL:
        fix = "It was killed, most likely for lack of memory. Use a larger machine."
    elif os.strerror(errno.ENOSPC) in said:
        fix = "The disk of --out needs room for both the merged model and the GGUF."
    raise kind(
        f"llama.cpp's {name} ended with status {ended.returncode} ({said or 'no output'}). "
        f"Nothing was written, and the run's own files are as they were. {fix}"
    )
