"""Builds the command with which vLLM serves an exported folder as it was trained."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from millpond.cli.local.export.folder import served_name
from millpond_platform.chat.dialect import sample_call
from millpond_platform.chat.template import ChatTemplate
from millpond_platform.common.progress import Notify
from millpond_platform.results.adapter import CONFIG_FILE, TEMPLATE_FILE
from millpond_platform.runs.tokenizer_files import read_config, read_template, special_tokens
from millpond_platform.spec.plan import Plan

_SCORE_IT = "Score chats with the code in README.md."
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_TOOL, _QUESTION = "millpond_tool", "MillpondQuestion"
_NAMED = rf'\{{\s*"name": ?"{_TOOL}",\s*'
_SEPARATOR = "<\uff5ctool▁sep\uff5c>"
# vLLM's tool parsers, each with the way that it expects a call to be written.
_TOOL_PARSERS = {
    "hermes": rf'<tool_call>\s*{_NAMED}"arguments"',
    "qwen3_xml": rf"<tool_call>\s*<function={_TOOL}>",
    "glm47": rf"<tool_call>{_TOOL}\s*<arg_key>",
    "gemma4": rf"<\|tool_call>call:{_TOOL}\{{",
    "functiongemma": rf"<start_function_call>call:{_TOOL}\{{",
    "mistral": rf"\[TOOL_CALLS]\s*(\[{_NAMED}|{_TOOL}\[(ARGS|CALL_ID)])",
    "openai": rf"to=functions\.{_TOOL}",
    "deepseek_v3": rf"{_SEPARATOR}{_TOOL}\n```json\n",
    "deepseek_v31": rf"{_TOOL}{_SEPARATOR}\{{",
    "phi4_mini_json": rf"functools\[{_NAMED}",
    "llama3_json": rf'(<\|end_header_id\|>\s*|<\|python_tag\|>){_NAMED}"parameters"',
}
# Its reasoning parsers that take a reply with no reasoning too, each with its opening mark.
_REASONING_PARSERS = {
    "openai_gptoss": "<|channel|>analysis",
    "gemma4": "<|channel>thought",
    "mistral": "[THINK]",
}


def vllm_command(plan: Plan, out: Path, precision: str | None, notify: Notify) -> str | None:
    """Returns any command. `precision` is that of a whole model, and None for an adapter."""
    if plan.heads and not (precision and _is_a_classifier(out)):
        fix = "This family has no stock sequence-classification class for vLLM to load."
        notify(f"{_SCORE_IT} {fix if precision else 'For vLLM, export it with --merged.'}")
        return None
    if plan.vocabulary and not precision:
        notify(
            "vLLM cannot load an adapter that has trained embeddings, rows or a head. For vLLM, "
            "export it with --merged. The code in README.md loads it with PEFT."
        )
        return None
    if precision:
        words = [str(out), "--served-model-name", served_name(out)]
    else:
        words = list(_adapter_words(plan, out))
    if precision == "fp32":
        words += ["--dtype", "float32"]
        notify(
            "Without --dtype float32, vLLM serves this in bf16: in half the memory, but with part "
            "of what was learnt rounded away."
        )
    if plan.quantize and not precision:
        words += ["--quantization", "bitsandbytes"]
        notify("vLLM needs its plugin for a base in nf4: pip install vllm-bnb-plugin")
    if (out / "tekken.json").exists():  # Mistral's own formats have no template, and other names
        words += ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "hf"]
    if plan.heads:
        words += ["--runner", "pooling", "--convert", "classify"]
        notify(
            f'{_SCORE_IT} With vLLM, post chats to /classify with "use_activation": false, or the '
            "scores come back through a sigmoid. Compare a few with that code's first."
        )
    elif source := read_template(out):
        words += ["--chat-template", str(out / TEMPLATE_FILE)]
        if plan.template_kwargs:
            words += ["--default-chat-template-kwargs", json.dumps(plan.template_kwargs)]
        words += parser_flags(source, special_tokens(out) | plan.template_kwargs, notify)
    return shlex.join(["vllm", "serve", *words])


def _is_a_classifier(out: Path) -> bool:
    names = read_config(out / "config.json").get("architectures") or ()
    return any(name.endswith("ForSequenceClassification") for name in names)


def _adapter_words(plan: Plan, out: Path) -> Iterator[str]:
    pin, name = plan.base_model, served_name(out)
    if plan.is_on_hub:
        yield from (pin.id, "--revision", pin.revision)
    else:  # a registered model's bare name would be looked up on the Hub
        yield pin.id if Path(pin.id).is_absolute() else f"/path/to/{pin.id}"
    has_experts = bool(read_config(out / CONFIG_FILE).get("target_parameters"))
    module = f"{name}={out}"
    if has_experts or {*"=,"} & {*str(out)}:  # as JSON only where the short form will not do
        stacked = {"is_3d_lora_weight": True} if has_experts else {}
        module = json.dumps({"name": name, "path": str(out), **stacked})
    rank = next(rank for rank in _RANKS if rank >= plan.published.rank)
    yield from ("--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank))
    if has_experts:  # PEFT stacks the experts' weights, which most of vLLM's models do not
        yield "--enable-mixed-moe-lora-format"
    if "lm_head" in plan.published.target_modules:  # or that part of the adapter is skipped
        yield "--enable-lora-embedding-modules"
    # Or the base model's own template and stop tokens would be used.
    yield from ("--tokenizer", str(out), "--generation-config", str(out))


def parser_flags(source: str, variables: dict[str, Any], notify: Notify) -> list[str]:
    """Returns the flags for the parsers that read calls and reasoning as this template has them."""
    template = ChatTemplate(source, variables, None)
    words: list[str] = []
    call = _written_call(template)
    tools = next((name for name, form in _TOOL_PARSERS.items() if re.search(form, call)), None)
    if tools:
        words += ["--enable-auto-tool-choice", "--tool-call-parser", tools]
    elif call:
        notify(
            "Millpond knows no vLLM parser for this template's tool calls, so they will come back "
            "as text. To have them parsed, add --enable-auto-tool-choice and a --tool-call-parser."
        )
    if reasoning := _reasoning_parser(source, template, tools):
        words += ["--reasoning-parser", reasoning]
    elif variables.get("enable_thinking") or variables.get("thinking"):
        notify(
            "Millpond knows no vLLM parser for this template's reasoning, so it will come back as "
            "part of the reply. To have it set apart, add a --reasoning-parser."
        )
    if tools == "openai":
        notify(
            "vLLM prompts gpt-oss with its own Harmony renderer, not with the template. Give "
            "reasoning_effort in each request."
        )
    return words


def _written_call(template: ChatTemplate) -> str:
    """Returns the text of a reply that calls a tool, or nothing if the template drops the call."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"name": _TOOL, "description": "Looks it up.", "parameters": schema}
    tools = [{"type": "function", "function": tool}]
    text = _after_question(template, [sample_call(_TOOL)], tools)
    return text if _TOOL in text else ""


def _reasoning_parser(source: str, template: ChatTemplate, tool_parser: str | None) -> str | None:
    for name, mark in _REASONING_PARSERS.items():
        if mark in source:
            return name
    # The rest take a whole reply for reasoning unless they can tell that thinking is off.
    if "</think>" not in source:
        return None
    if re.search(r"\benable_thinking\b", source):
        return "glm47" if tool_parser == "glm47" else "qwen3"
    if re.search(r"\bthinking is\b|\b(if|not|and) thinking\b", source):
        return "deepseek_v3"
    opens_thinking = _after_question(template, [], None).rstrip().endswith("<think>")
    return "deepseek_r1" if opens_thinking else None


def _after_question(template: ChatTemplate, replies: list[Any], tools: Any) -> str:
    chat = [{"role": "user", "content": _QUESTION}, *replies]
    return template.trial(chat, tools, prompting=not replies).partition(_QUESTION)[2]
