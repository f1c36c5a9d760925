"""Says why a key that no translation took is not needed, or has no equivalent."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from millpond.importing.translation import Status

_OFF: tuple[Any, ...] = (False, "false", "no", "off", "none", "", [], {})  # 0 is equal to False

# Whatever their values, these do not change what is trained.
_NOT_NEEDED = {
    "Millpond fits the run to the memory by itself.": """
        gradient_checkpointing* disable_gradient_checkpointing activation_checkpointing*
        activation_offloading layer_offloading selective_checkpointing use_reentrant_gc
        use_unsloth_gc deepspeed deepcompile fsdp fsdp_* ds3_* per_device_eval_batch_size
        eval_batch_size eval_accumulation_steps auto_find_batch_size low_cpu_mem_usage device_map
        max_memory gpu_memory_limit lora_on_cpu qlora_sharded_model_loading ple_cpu_offload
        experimental_skip_move_to_device torch_empty_cache_steps gc_steps gc_collect_steps""",
    "Millpond chooses its own kernels.": """
        attn_implementation *_attention flash_attn* flex_attn* fused_attn_kernel flash_optimum
        gemma4_hybrid_attn_impl *liger* cut_cross_entropy chunked_cross_entropy* lora_*_kernel
        use_kernels use_v1_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation
        torch_compile* tiled_mlp* use_unsloth tf32 use_cache llama4_linearized_experts""",
    "Millpond takes bf16 where the device has it, with fp32 master weights.": """
        dtype torch_dtype pure_bf16 bfloat16 float16 bf16_full_eval fp16_full_eval upcast_*
        embeddings_skip_upcast bnb_4bit_quant_storage bnb_4bit_compute_dtype""",
    "Millpond packs rows by itself, without padding.": """
        pad_to_* *padding_free batch_flattening eval_sample_packing sample_packing_* eval_packing
        packing_strategy neat_packing multipack_* pad_token special_tokens.pad_token""",
    "Millpond places the workers by itself. --workers 2 takes two GPUs.": """
        ddp ddp_* local_rank world_size num_processes *_parallel_size sequence_parallel_degree
        dp_shard_size dp_replicate_size expert_parallel_* use_ray ray_* resources_per_worker
        accelerator_config parallelism_config use_cpu""",
    "Millpond reads, tokenizes and caches the data by itself.": """
        dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
        dataloader_persistent_workers dataset_num_proc dataset_processes preprocessing_*
        dataset_prepared_path overwrite_cache cache_dir tokenized_path skip_prepare_dataset
        remove_unused_columns dataset_keep_in_memory streaming dataset_streaming buffer_size""",
    "Millpond takes the classes from the model's own files.": """
        model_type tokenizer_type processor_type tokenizer_use_fast use_fast_tokenizer
        is_*_derived_model lora_task_type num_labels lora_fan_in_fan_out""",
    "Millpond logs every step, and writes TensorBoard's files.": """
        logging_* log_level* log_on_each_node disable_tqdm plot_loss use_tensorboard run_name
        include_*tokens* include_tkps log_completions num_completions_to_print log_unique_prompts
        debug print_param_status compute_accuracy""",
    "Millpond keeps its own checkpoints, and `millpond resume` continues from them.": """
        save_strategy save_steps saves_per_epoch save_total_limit save_only_model save_safetensors
        save_first_step save_on_each_node auto_resume_from_checkpoints overwrite_output_dir""",
    "Millpond always trains, and evaluates before and after.": """
        do_train do_eval eval_on_start eval_delay""",
    "Millpond scores the reference in a pass of its own.": "precompute_ref_*",
    "The model that is trained samples its own replies.": "use_vllm vllm vllm_*",
    "Millpond takes your token from HF_TOKEN, or from `hf auth login`.": """
        hf_use_auth_token hf_hub_token hub_token""",
    "Millpond runs no code of a model's, and refuses one that needs it.": "trust_remote_code",
    "Millpond finds the end of a turn from the template.": "eot_tokens",
    "It only governs that trainer's own checks.": "strict",
    "`millpond export --push` uploads the result, privately.": "push_to_hub hub_*",
}
# These have the value that Millpond always works with. Any other has no equivalent.
_ALWAYS: dict[str, tuple[Any, ...]] = {
    "average_tokens_across_devices": (True,),
    "bnb_4bit_quant_type": ("nf4",),
    "disable_dropout": (True,),
    "distillation_add_tail": (True,),
    "distillation_weight": (1,),
    "dont_reprompt_on_self_success": (True,),
    "f_divergence_type": ("reverse_kl",),
    "freeze_language_model": (False,),
    "freeze_mm_modules": (True,),
    "freeze_multi_modal_projector": (True,),
    "freeze_vision_tower": (True,),
    "ignore_pad_token_for_loss": (True,),
    "mix_strategy": ("concat",),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "quantization_type": ("nf4",),
    "quantize_moe_experts": (True,),
    "repetition_penalty": (1,),
    "shuffle_dataset": (True,),
    "shuffle_merged_datasets": (True,),
    "teacher_sync_steps": (1,),
    "top_entropy_quantile": (1,),
    "top_k": (0, -1),
    "use_successful_as_teacher": (True,),
}
# These have no equivalent, unless they are off.
_LACKING = {
    "The base model is held whole, unless the recipe has `quantize: nf4` for an adapter.": """
        load_in_8bit load_in_4bit quantization_bit gptq fp8* qat model_quantization_config*""",
    "The adapter is plain LoRA, at one learning rate.": """
        *use_dora loraplus_lr_ratio pissa_* relora* peft peft_init_lora_weights peft_layers_*
        lora_*_pattern embedding_lr* lr_groups""",
    "The optimizer is AdamW, on all of the trained weights.": """
        use_galore use_apollo use_badam use_adam_mini use_muon use_llama_pro lisa_* optim_args
        unfrozen_parameters""",
    "The learning rate decays to 0, after a linear warm-up.": """
        lr_scheduler_kwargs cosine_*_ratio lr_quadratic_warmup""",
    "The loss has no such term.": """
        neftune_noise_alpha label_smoothing_factor use_dft* use_eaft* use_asft_loss *use_weighting
        *ld_alpha pref_bco_weight pref_ftx *_aux_loss_coef entropy_coef train_on_inputs
        train_on_prompt mask_truncated_completions sync_ref_model""",
    "The student writes every reply.": "seq_kd generate_from_teacher",
    "Millpond words the teacher's prompt by itself.": """
        teacher_prompt_template reprompt_template solution_template feedback_template""",
    "Rewards are taken as they are, and advantages are standardized.": """
        whiten_rewards ppo_whiten_rewards ppo_score_norm missing_eos_penalty""",
    "The reference is the model at step 0.": "ref_model*",
    "Rows are shuffled, and all of them are trained.": """
        group_by_length curriculum_sampling disable_shuffling dataloader_drop_last
        dataset_exact_deduplication min_sample_len""",
    "Every reply of a chat is trained, unless the row masks it.": "mask_history",
    "The tokenizer's special tokens stay, and a reply ends as its template ends it.": """
        special_tokens.* eos_token""",
    "The vocabulary grows only by the added tokens.": "resize_vocab resize_token_embeddings_*",
    "Put the system prompt in the data's `system` column.": """
        system_prompt default_system default_system_message""",
    "Millpond trains on text only.": "image_* video_* audio_* images videos audios",
    "A prompt is never cut.": "max_prompt_length",
    "--reward-model takes only a reward model that Millpond trained.": "reward_model_name_or_path",
    "Millpond cannot read that trainer's checkpoints. --from continues from an adapter.": """
        resume_from_checkpoint""",
    "Only a loss that is not finite ends a run, or --early-stopping.": "loss_watchdog_*",
    "Millpond sends metrics to W&B, MLflow and TensorBoard.": """
        *swanlab* *comet* *trackio* use_otel_metrics use_wandb use_mlflow""",
    "A tracker gets the run's settings and metrics, under its folder's or its job's name.": """
        wandb_* mlflow_*""",
    "--samples scores generated replies.": "predict_with_generate do_predict do_*_eval",
    "Set these variables in your shell.": "env",
    "The last step is published.": "load_best_model_at_end",
}


def verdict_on(key: str, value: Any) -> tuple[Status, str]:
    """A key that is not known here has no equivalent, even if it is false."""
    if value is None:
        return "not_needed", "It is empty."
    names = (key, key.removeprefix("trl."), *[key.rpartition(".")[2]] * (".columns." in key))
    if reason := _reason(_NOT_NEEDED, names):
        return "not_needed", reason
    if value in _ALWAYS.get(names[1], ()):
        return "not_needed", "Millpond always works that way."
    if not (reason := _reason(_LACKING, names)):
        return "no_equivalent", "Millpond has no such setting."
    return ("not_needed", "It is off.") if value in _OFF else ("no_equivalent", reason)


def _reason(table: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    for reason, patterns in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split() for name in names):
            return reason
    return None
