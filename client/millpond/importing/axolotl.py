"""Translates a config of Axolotl, as its release 0.21 reads one."""

import os

from millpond.importing import adapters, losses
from millpond.importing import trainer_arguments as arguments
from millpond.importing.data import Dataset
from millpond.importing.translation import Translation
from millpond_platform.spec.targets import ALL_LINEAR

_DEFAULTS = arguments.Defaults(
    learning_rate=None,
    epochs=1.0,
    batch_size=1,
    schedule="cosine",
    warmup_ratio=0.03,
    eval_strategy="steps",
)
_LENGTH = 512
_METHODS = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo", "gdpo": "grpo"}
_FOR_SPEED = ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel")
# The values of a dataset's keys that Millpond finds by itself.
_DETECTED: dict[str, tuple[object, ...]] = {
    "field": ("text",),
    "field_messages": ("messages", "conversations", "conversation"),
    "field_tools": ("tools",),
    "field_chosen": ("chosen",),
    "field_rejected": ("rejected",),
    "field_thinking": ("reasoning_content", "thinking"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings": (
        {"role": "role", "content": "content"},
        {"role": "from", "content": "value"},
    ),
    "roles": (
        {"user": ["user"], "assistant": ["assistant"]},
        {"system": ["system"], "user": ["user"], "assistant": ["assistant"]},
    ),
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "ds_type": ("json", "csv", "parquet"),
}
_USUAL_COLUMNS = {"instruction": "instruction", "output": "output"}  # of a `type` with fields
_IN_THE_TEMPLATE = (
    "The row becomes a chat in the model's template, without Axolotl's wording around it. For a "
    "model with no template, give --chat-template."
)


def translate(t: Translation) -> None:
    method = _method(t)
    arguments.translate_model(t, "base_model", "revision_of_model")
    arguments.translate_training(t, _DEFAULTS)
    arguments.translate_max_length(t, "sequence_len", _LENGTH)
    arguments.translate_packing(t, "sample_packing")
    _adapter(t)
    _template(t)
    _tokens(t)
    for key in ("datasets", "pretraining_dataset", "test_datasets"):
        for entry in t.open(key) if isinstance(t.config.get(key), list) else ():
            _dataset(t, entry, is_held_out=key == "test_datasets")
    arguments.translate_held_out_share(t, "val_set_size")
    if all(any(word in one for word in _FOR_SPEED) for one in t.names("plugins")):
        t.mark("plugins", "not_needed", "None of these changes what is trained.")

    if method == "sft":
        t.put("dataset.completionOnly", not t.get("train_on_inputs", bool), "train_on_inputs")
    elif method == "dpo" and t.config["rl"] == "dpo":
        losses.translate_dpo_loss(t, "dpo_loss_type", "dpo_loss_weights")
        t.copy("label_smoothing", "dpo_label_smoothing")
    elif method == "kto":
        t.copy("desirable_weight", "kto_desirable_weight")
        t.copy("undesirable_weight", "kto_undesirable_weight")
    elif method == "reward_model":
        t.copy("center_rewards", "center_rewards_coefficient")
    elif method == "grpo":
        t.open("trl")
        losses.translate_grpo(t, "trl.", t.value("max_length"))
    if method in ("dpo", "kto"):
        t.open("trl")
        t.copy("beta", "trl.beta | rl_beta | dpo_beta")


def _method(t: Translation) -> str:
    for key in ("process_reward_model", "diffusion_lm", "diffusion"):
        if t.config.get(key):
            raise t.refuse(key, "another kind of model")
    if (name := t.get("rl", str)) and name not in _METHODS:
        raise t.refuse("rl", name)
    method = _METHODS[name] if name else "reward_model" if t.get("reward_model", bool) else "sft"
    if name == "ipo":
        t.put("dpo_loss", "ipo", "rl")
    caveat = "The rewards are summed before they are normalized." * (name == "gdpo")
    t.put("method", method, "rl | reward_model", caveat)
    return method


def _adapter(t: Translation) -> None:
    if not (kind := t.get("adapter", str)):
        return adapters.translate_full(t, "adapter")
    if kind not in ("lora", "qlora"):
        raise t.refuse("adapter", kind)
    adapters.translate_lora(t, "adapter", rank=None, alpha=None, dropout=0.0)
    named = t.names("lora_target_modules")
    if t.get("lora_target_linear", bool):
        t.mark("lora_target_modules", "not_needed", "lora_target_linear covers them.")
        if others := [one for one in named if one in ("lm_head", "embed_tokens")]:
            t.mark("lora_target_modules", "no_equivalent", f"{' or '.join(others)} is not adapted.")
        adapters.translate_targets(t, "lora_target_linear", [ALL_LINEAR])
    else:
        t.mark("lora_target_linear", "not_needed", "It is off.")
        adapters.translate_targets(t, "lora_target_modules", named)
    if t.get("load_in_4bit", bool):
        t.put("quantize", "nf4", "load_in_4bit")
    if folder := t.get("lora_model_dir", str):
        adapters.translate_parent(t, "lora_model_dir", folder, is_frozen=False)


def _template(t: Translation) -> None:
    t.copy("template_kwargs", "chat_template_kwargs")
    name = t.get("chat_template", str) or ""
    if source := t.get("chat_template_jinja", str):
        t.mark("chat_template", "not_needed", "chat_template_jinja gives the template.")
        if os.path.isfile(source):  # noqa: PTH113, as pathlib raises on a long text
            t.add_flag("--chat-template", source, "chat_template_jinja")
        else:
            t.put("chat_template", source, "chat_template_jinja")
    elif name == "tokenizer_default":
        t.mark("chat_template", "not_needed", "Millpond uses the model's own template.")
    else:
        arguments.translate_template_name(t, "chat_template")


def _tokens(t: Translation) -> None:
    t.open("special_tokens")
    keys = ("tokens", "special_tokens.additional_special_tokens")
    if tokens := [token for key in keys for token in t.names(key)]:
        for key in filter(t.config.get, keys):
            t.put("add_tokens", tokens, key)


def _dataset(t: Translation, entry: str, *, is_held_out: bool) -> None:
    t.open(entry)
    dataset, is_sft = Dataset(t, is_held_out), t.value("method") == "sft"
    dataset.locate(f"{entry}.path", files=f"{entry}.data_files", revision=f"{entry}.revision")
    dataset.choose(config=f"{entry}.name", split=f"{entry}.split")
    dataset.weigh(f"{entry}.weight")
    for name, values in _DETECTED.items():
        if (value := t.config.get(key := f"{entry}.{name}")) in values:
            t.mark(key, "not_needed", "Millpond reads that by itself.")
        elif value and name in ("field", "field_messages") and is_sft:
            dataset.add("completion", value, key)
    if (column := t.get(f"{entry}.text_column", str)) is not None:
        dataset.add("completion", column, f"{entry}.text_column")

    key = f"{entry}.type"
    if isinstance(t.config.get(key), dict):
        t.open(key)
        # Under SFT a reply's column alone would be read as plain text, with no prompt.
        is_named = any(t.get(f"{key}.field_{name}", str) for name in (*_USUAL_COLUMNS, "input"))
        usual = _USUAL_COLUMNS if is_sft and is_named else {}
        for name in ("instruction", "input", "prompt", "output", "completion", "chosen"):
            if column := t.get(field := f"{key}.field_{name}", str) or usual.get(name):
                is_reply = name in ("output", "completion", "chosen")
                dataset.add("completion" if is_reply else "prompt", column, field)
    elif (kind := t.get(key, str) or "") in ("completion", "pretrain") and is_sft:
        # It is named, since the rows may also have the columns of a chat.
        if "completion" not in dict(dataset.options):
            dataset.add("completion", "text", key)
        t.mark(key, "translated", "completion= in the source, for plain text")
    elif "chat_template" in kind:
        t.mark(key, "not_needed", "Millpond finds a row's format from its columns.")
    elif kind.startswith(("alpaca", "chatml.", "llama3.")):
        t.mark(key, "approximated", _IN_THE_TEMPLATE)
    else:
        detail = "Millpond runs no such code. `millpond check --show 1` shows how it reads a row."
        t.mark(key, "no_equivalent", detail)
    dataset.finish()
