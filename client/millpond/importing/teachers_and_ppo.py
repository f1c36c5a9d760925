"""Translates the settings of TRL's distillations, and of its and LLaMA-Factory's PPO."""

from millpond.importing import losses
from millpond.importing.translation import Translation
from millpond_platform.spec.methods import MethodName

_OWN_VALUE_HEAD = "Millpond's value head is one linear layer on the policy, and starts at zero."


def is_gkd(t: Translation, words: list[str]) -> bool:
    return "gkd" in words or bool(t.config.keys() & {"lmbda", "seq_kd", "max_new_tokens"})


def translate_opd(t: Translation, *, is_gkd: bool) -> None:
    """Translates a `DistillationConfig`, or a `GKDConfig`, whose defaults differ."""
    if name := t.get(key := "teacher_model_name_or_path", str):
        revision = t.get("teacher_model_revision", str)
        t.put("teacher", f"{name}@{revision}" if revision else name, key)
        t.mark("teacher_model_revision", "translated", "@REVISION in millpond.teacher")
    else:
        t.flags += ["--teacher", "MODEL"]
        t.notes.append("The config names no teacher. Name yours in the command's --teacher.")
    t.copy("divergence", "beta", 0.5 if is_gkd else 1.0)
    reply_key = "max_new_tokens" if is_gkd else "max_completion_length"
    _sampling(t, reply_key, 128 if is_gkd else 512, temperature=0.9 if is_gkd else 1.0)
    if is_gkd and t.get("lmbda", float) != 1:
        detail = "Here the student writes every reply, as with lmbda 1."
        t.mark("lmbda", "no_equivalent", detail)
        t.notes += [detail] * ("lmbda" not in t.config)
    else:
        t.mark("lmbda", "not_needed", "The student writes every reply.")


def translate_self_distillation(t: Translation, method: MethodName) -> None:
    """Translates an `SDFTConfig` or an `SDPOConfig`. It comes after the batch size."""
    is_sdpo = method == "sdpo"
    losses.prompts_in_a_step(t, max(t.copy("group_size", "num_generations", 8), 1))
    _sampling(t, "max_completion_length", 256, temperature=1.0)
    t.copy("divergence", "distillation_alpha", 1.0 if is_sdpo else 0.5)
    _compared_tokens(t, "sampled_token" if is_sdpo else "topk_logits")
    kind = t.get("teacher_model_kind", str) or ("ema" if is_sdpo else "base")
    if kind == "ema":
        t.copy("teacher_rate", "teacher_update_rate", 0.05)
        t.mark("teacher_model_kind", "translated", "millpond.teacherRate")
    elif kind in ("base", "live"):
        t.put("teacher_rate", float(kind == "live"), "teacher_model_kind")
        t.mark("teacher_update_rate", "not_needed", "The teacher is no moving average.")
    else:
        raise t.fault("teacher_model_kind", "base, live or ema")
    if is_sdpo:
        t.copy("success_reward", "success_reward_threshold", 1.0)
        losses.translate_rewards(t, "")
        detail = "A reply with no success beside it always gets its feedback, if there is any."
        is_same = t.get(key := "include_environment_feedback", bool)
        t.mark(key, "not_needed" if is_same else "no_equivalent", detail)


def _compared_tokens(t: Translation, usual_mode: str) -> None:
    mode = t.get(key := "distillation_mode", str) or usual_mode
    if mode == "topk_logits":
        caveat = "All other tokens count as one, and outside SDPO the teacher chooses the top."
        t.put("top_k", t.get("distillation_topk", int) or 100, "distillation_topk", caveat)
        t.mark(key, "translated", "millpond.topK")
    elif mode in ("full_logits", "sampled_token"):
        caveat = "The divergence is exact, and not estimated from the sampled token."
        t.put("top_k", 0, key, caveat * (mode == "sampled_token"))
        t.mark("distillation_topk", "not_needed", "Every token is compared.")
    else:
        raise t.fault(key, "full_logits, topk_logits or sampled_token")


def translate_trl_ppo(t: Translation) -> None:
    """Translates a `PPOConfig`, as TRL read one before it removed that trainer."""
    _sampling(t, "response_length", 53, temperature=0.7)
    t.copy("iterations", "num_ppo_epochs", 4)
    t.copy("kl", "kl_coef", 0.05)
    t.copy("value_weight", "vf_coef", 0.1)
    t.copy("clip_range", "cliprange")
    t.copy("value_clip", "cliprange_value")
    t.copy("gamma", "gamma")
    t.copy("gae_lambda", "lam")
    replies = _rows_in_a_step(t)
    if parts := t.get("num_mini_batches", int):
        caveat = "Older releases of TRL multiplied the batch by it too." * (parts > 1)
        t.put("minibatch_size", max(replies // parts, 1), "num_mini_batches", caveat)
    if episodes := t.get("total_episodes", int):
        caveat = "The run also ends after optimizer.epochs."
        t.put("max_steps", -(-episodes // replies), "total_episodes", caveat)
    _without_a_reward(t, "reward_model_path")


def translate_factory_ppo(t: Translation, prompt_tokens: int) -> None:
    losses.translate_lengths(t, "max_new_tokens", 1_024, "cutoff_len", prompt_tokens)
    t.copy("temperature", "temperature", 0.95)
    t.copy("top_p", "top_p", 0.7)
    t.copy("iterations", "ppo_epochs", 4)
    t.put("value_weight", 0.1, "vf_coef")
    t.put("kl", 0.2, "init_kl_coef")
    t.notes.append("There the KL weight starts at 0.2 and adapts. Here millpond.kl stays as it is.")
    if (buffers := t.get("ppo_buffer_size", int) or 1) > 1:
        t.put("minibatch_size", _rows_in_a_step(t), "ppo_buffer_size")
        t.put("grad_accum", (t.value("grad_accum") or 1) * buffers, "ppo_buffer_size")
    else:
        t.mark("ppo_buffer_size", "not_needed", "A step's replies make one update.")
    _without_a_reward(t, "reward_model")


def _sampling(t: Translation, reply_key: str, tokens: int, *, temperature: float) -> None:
    prompt_key = "max_prompt_length"
    losses.translate_lengths(t, reply_key, tokens, prompt_key, t.get(prompt_key, int))
    t.mark(prompt_key, "approximated", "dataset.maxSequenceLength. No prompt is cut.")
    t.copy("temperature", "temperature", temperature)
    t.copy("top_p", "top_p")
    t.copy("template_kwargs", "chat_template_kwargs")


def _rows_in_a_step(t: Translation) -> int:
    return max(int(t.value("batch_size") * (t.value("grad_accum") or 1)), 1)


def _without_a_reward(t: Translation, key: str) -> None:
    t.mark(key, "no_equivalent", "--reward-model takes only a reward model that Millpond trained.")
    t.flags += ["--reward-model", "JOB_OR_DIR"]
    t.notes += ["Name a reward model in the command's --reward-model.", _OWN_VALUE_HEAD]
