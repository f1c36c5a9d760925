"""Writes the code in a model card, which uses a folder with stock transformers and PEFT."""

from pathlib import Path

from millpond_platform.common.hashes import sha256
from millpond_platform.spec.plan import Plan

_FOLDER = 'folder = "path/to/this/folder"'
_OWN_BASE = "# This base model is not on the Hub. Replace its name with a folder that holds it.\n"
_CHATS = """question = {"role": "user", "content": "What is 2 + 2?"}
chats = [[question, {"role": "assistant", "content": reply}] for reply in ("It is 4.", "5")]"""
_TEXTS = """texts = ["Two and two are four.", "Five."]
batch = tokenizer(texts, padding=True, return_tensors="pt")"""


def generating(plan: Plan, folder: Path, base: Path, *, is_whole: bool) -> str:
    from transformers import AutoConfig

    from millpond_platform.models.layout import auto_class

    # AutoModelForCausalLM may load only a multimodal model's decoder.
    loader = auto_class(AutoConfig.from_pretrained(base, trust_remote_code=False)).__name__
    prompt = 'tokenizer("Once upon a time", return_tensors="pt")'
    if _has_template(plan):
        prompt = _templated(plan, "chat, add_generation_prompt=True")
    chat = 'chat = [{"role": "user", "content": "Hello"}]\n' * _has_template(plan)
    peft = "" if is_whole else "from peft import PeftModel\n"
    return f"""{peft}from transformers import {loader}, AutoTokenizer, GenerationConfig

{_loading(plan, folder, loader, "", is_whole=is_whole)}
{chat}prompt = {prompt}
config = GenerationConfig.from_pretrained(folder, max_new_tokens=256)
print(tokenizer.decode(model.generate(**prompt, generation_config=config)[0]))"""


def scoring(plan: Plan, folder: Path, base: Path, *, is_whole: bool) -> str:
    from millpond_platform.models.scorers import scorer_of

    scorer, loader = scorer_of(base), "AutoModelForSequenceClassification"
    imports = f"from transformers import {loader}, AutoTokenizer\n"
    if not scorer.stock:
        loader = "RewardModel"
        imports = f"""from transformers import AutoTokenizer, {scorer.config}
from transformers.modeling_layers import GenericForSequenceClassification
from {scorer.module} import {scorer.family}


# transformers has no such class for this family. It defines those of others in this way.
class RewardModel(GenericForSequenceClassification, {scorer.family}):
    config_class = {scorer.config}
    base_model_prefix = "{scorer.body}"

"""
    inputs = f"{_CHATS}\nbatch = {_templated(plan, 'chats, padding=True')}"
    if plan.scores_texts or not _has_template(plan):
        inputs = _TEXTS
    peft = "" if is_whole else "from peft import PeftModel\n"
    return f"""import torch
{peft}{imports}
{_loading(plan, folder, loader, ", num_labels=1", is_whole=is_whole)}
# The score is read at the last token that is not padding, so the model must know which that is.
model.config.get_text_config().pad_token_id = tokenizer.pad_token_id

{inputs}
with torch.no_grad():
    scores = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits[:, 0]
print(scores.tolist())"""


def _loading(plan: Plan, folder: Path, loader: str, options: str, *, is_whole: bool) -> str:
    model, pin = f"model = {loader}.from_pretrained(folder)", plan.base_model
    if not is_whole:
        revision = f", revision={pin.revision!r}" * plan.is_on_hub
        hint = _OWN_BASE * (not plan.is_on_hub and not Path(pin.id).is_absolute())
        own = plan.vocabulary
        resize = f"base.resize_token_embeddings({own.size})\n" if own and own.grows else ""
        model = (
            f"{hint}base = {loader}.from_pretrained({pin.id!r}{revision}{options})\n{resize}"
            "model = PeftModel.from_pretrained(base, folder)"
        )
    # With mistral-common installed, transformers would use tekken.json and ignore the template.
    own_format = ", mistral_format=False" * (folder / "tekken.json").exists()
    return f"{_FOLDER}\n{model}\ntokenizer = AutoTokenizer.from_pretrained(folder{own_format})"


def _has_template(plan: Plan) -> bool:
    return plan.base_model.chat_template_hash != sha256(b"")


def _templated(plan: Plan, arguments: str) -> str:
    variables = f", **{plan.template_kwargs!r}" if plan.template_kwargs else ""
    return f'tokenizer.apply_chat_template(\n    {arguments}, return_tensors="pt"{variables}\n)'
