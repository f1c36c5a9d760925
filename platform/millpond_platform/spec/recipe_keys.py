"""Suggests the setting that an unknown key of a recipe was probably meant to be."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel

from millpond_platform.common.text import plain_key
from millpond_platform.spec.methods import DISTILLING
from millpond_platform.spec.recipe import ProtocolRecipe
from millpond_platform.spec.settings import SETTINGS, sections_of

_SECTIONS = sections_of(ProtocolRecipe)
# Keys at the top of a recipe that only describe it. Any other might have been meant to take effect.
LABELS = (
    "name",
    "description",
    "comment",
    "note",
    "notes",
    "owner",
    "tags",
    "metadata",
    "$schema",
)
# As PEFT, TRL, verl, Axolotl, LLaMA-Factory, torchtune and OpenAI call a setting.
OTHER_NAMES = {
    "baseModel.id": "base_model model_name model_name_or_path base_model_name_or_path",
    "baseModel.revision": "model_revision",
    "dataset.maxSequenceLength": "max_seq_length max_seq_len sequence_len cutoff_len block_size",
    "dataset.maxExamples": "max_samples max_train_samples",
    "dataset.completionOnly": "completion_only_loss assistant_only_loss",
    "method": "stage rl trainer adv_estimator",
    "parameterization": "finetuning_type",
    "lora": "peft peft_config lora_config",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targetModules": "lora_target_modules lora_target lora_target_linear lora_attn_modules",
    "optimizer": "training training_args training_arguments sft_config hyperparameters",
    "optimizer.epochs": "num_train_epochs num_epochs n_epochs total_epochs",
    "optimizer.batchSize": "per_device_train_batch_size micro_batch_size train_batch_size",
    "millpond.activationCheckpointing": "gradient_checkpointing enable_activation_checkpointing",
    "millpond.adamBeta1": "beta1 betas",
    "millpond.adamBeta2": "beta2",
    "millpond.adamEpsilon": "eps epsilon adam_eps",
    "millpond.addTokens": "tokens new_tokens add_special_tokens new_special_tokens",
    "millpond.beta": "rl_beta pref_beta dpo_beta",
    "millpond.centerRewards": "center_rewards_coefficient",
    "millpond.checkpointEvery": "save_steps",
    "millpond.clipRange": "cliprange clip_ratio epsilon_low epsilon_high",
    "millpond.completionColumn": "dataset_text_field",
    "millpond.deterministic": "full_determinism",
    "millpond.divergence": "distillation_alpha jsd_beta",
    "millpond.divergenceCap": "jsd_token_clip",
    "millpond.dpoLoss": "loss_type pref_loss",
    "millpond.evalEvery": "eval_steps",
    "millpond.earlyStopping": "early_stopping_patience early_stopping_steps",
    "millpond.earlyStoppingDelta": "early_stopping_threshold",
    "millpond.gaeLambda": "lam",
    "millpond.groupSize": "num_generations rollout_n n_samples_per_prompt",
    "millpond.grpoLoss": "loss_agg_mode importance_sampling_level scale_rewards",
    "millpond.iterations": "num_iterations ppo_epochs num_ppo_epochs",
    "millpond.kl": "kl_coef kl_loss_coef use_kl_loss init_kl_coef",
    "millpond.labelSmoothing": "dpo_label_smoothing",
    "millpond.lrSchedule": "lr_scheduler_type lr_scheduler scheduler",
    "millpond.maxGradNorm": "clip_grad_norm gradient_clipping",
    "millpond.maxNewTokens": "max_completion_length max_response_length response_length",
    "millpond.minibatchSize": "ppo_mini_batch_size",
    "millpond.offload": "offload_optimizer",
    "millpond.precision": "bf16 fp16 dtype torch_dtype",
    "millpond.publish": "load_best_model_at_end",
    "millpond.quantize": "load_in_4bit quantization_bit quantization_config bnb_4bit_quant_type",
    "millpond.rslora": "use_rslora peft_use_rslora",
    "millpond.sftWeight": "rpo_alpha pref_ftx",
    "millpond.successReward": "success_reward_threshold",
    "millpond.teacher": "teacher_model teacher_model_name_or_path",
    "millpond.teacherRate": "teacher_update_rate ref_model_mixup_alpha",
    "millpond.templateKwargs": "chat_template_kwargs",
    "millpond.topK": "distillation_topk",
    "millpond.valueClip": "cliprange_value",
    "millpond.valueLr": "critic_lr critic_learning_rate",
    "millpond.valueWeight": "vf_coef",
    "millpond.zero": "deepspeed zero_stage",
}
_OF_A_POLICY = {"beta": "millpond.kl", "epsilon": "millpond.clipRange"}
# Names that mean something else in TRL's config for a method than in its other configs.
UNDER_METHOD = {
    "grpo": _OF_A_POLICY | {"loss_type": "millpond.grpoLoss"},
    "ppo": _OF_A_POLICY,
    **{method: {"beta": "millpond.divergence"} for method in DISTILLING},
}
_ADVICE = {
    "Remove it.": "load_in_8bit per_device_eval_batch_size",  # which only look like those above
    "Give millpond.warmupRatio, as a share of the steps.": "warmup_steps num_warmup_steps",
    "Write its opposite as dataset.completionOnly.": "train_on_inputs train_on_prompt",
    "Remove it, and name the data in the command.": "datasets dataset_name data_files train_file",
    "Remove it, and give --train-embeddings or --train-head.": "modules_to_save additional_target",
    "Remove it, and give --eval.": "test_datasets eval_dataset validation_file",
    "Remove it, and give --out.": "output_dir",
    "Remove it, and set parameterization to lora or full.": "adapter use_peft peft_type",
    "Remove it: examples are always packed.": "packing sample_packing padding_free",
    "Remove it, and give --reward.": "reward_funcs reward_weights custom_reward_function",
    "Remove it: replies are sampled by the training model.": "use_vllm vllm_mode",
}


def unknown_keys(recipe: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yields the path of each unknown key, and what to do about it."""
    paths = {
        name: f"{section}.{name}" for section, model in _SECTIONS.items() for name in _keys(model)
    }
    del paths["id"]  # more often a label than a model
    paths |= {name: ".".join(one.path) for name, one in SETTINGS.items()}
    paths |= {name: path for path, names in OTHER_NAMES.items() for name in names.split()}
    guessed = "grpo" if "num_generations" in recipe else ""
    paths |= UNDER_METHOD.get(str(recipe.get("method"))) or UNDER_METHOD.get(guessed, {})
    elsewhere = _suggestions(paths) | {
        plain_key(name): advice for advice, names in _ADVICE.items() for name in names.split()
    }

    def walk(
        given: Mapping[Any, Any], model: type[BaseModel], prefix: str
    ) -> Iterator[tuple[str, str]]:
        known = _keys(model)
        here = _suggestions({name: prefix + name for name in known})
        for key, value in given.items():
            if key not in known:
                # Axolotl's base_model is a name, where ours is a section.
                fixes = elsewhere | here if prefix or isinstance(value, dict) else here | elsewhere
                close = get_close_matches(plain_key(str(key)[:200]), fixes, n=1, cutoff=0.88)
                yield f"{prefix}{key}", fixes[close[0]] if close else "Remove it."
            elif isinstance(value, dict) and not prefix and key in _SECTIONS:
                yield from walk(value, _SECTIONS[key], f"{key}.")

    return walk(recipe, ProtocolRecipe, "")


def _keys(model: type[BaseModel]) -> list[str]:
    return [str(field.alias) for field in model.model_fields.values()]


def _suggestions(paths: Mapping[str, str]) -> dict[str, str]:
    return {plain_key(name): f"Did you mean {path}?" for name, path in paths.items()}
