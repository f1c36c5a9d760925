"""Distillation and PPO in plain PyTorch, on the replies that a run sampled."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.sdft import loss_utils
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from millpond_platform.data.prompts import wording
from millpond_platform.methods.advice import Adviser
from millpond_platform.packing.seeds import derived_seed
from support.rows import read_jsonl
from support.trl_oracle import TrlRun, first_model


def _replies(folder, step):
    """Yields each reply's row, prompt, token ids and group, with its place in that group."""
    tokens, groups = folder.train_tokens(folder.run().plan), folder.rollouts().of_step(step).groups
    ids = read_jsonl(Path(f"{folder} samples"))[step - 1]
    for number, group in enumerate(groups):
        own = ids[number * len(group.replies) :][: len(group.replies)]
        for place, reply in enumerate(own):
            yield group, place, tokens.examples_of([group.row])[0].tokens.tolist(), reply


def _at_reply(model, prompt, reply):
    """Returns the logits and the last hidden states from which each token is predicted."""
    found = model(torch.tensor([prompt + reply]), output_hidden_states=True)
    return [one[0, len(prompt) - 1 : -1] for one in (found.logits, found.hidden_states[-1])]


def _update(plan, step, loss, optimizer):
    loss.backward()
    weights = [one for group in optimizer.param_groups for one in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, 1.0).item()
    for group in optimizer.param_groups:
        group["lr"] = (
            group["peak"] * plan.schedule.learning_rate(step) / plan.optimizer.learning_rate
        )
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm


def _adam(plan, model, *groups):
    own = {"params": [one for one in model.parameters() if one.requires_grad]}
    groups = [own | {"peak": plan.optimizer.learning_rate}, *groups]
    return torch.optim.AdamW(groups, weight_decay=0, eps=plan.optimizer_options.adam_epsilon)


def distill_plainly(folder, parent=None):
    plan, options = folder.run().plan, folder.run().plan.method_options
    model, tokens = first_model(plan, parent).eval(), folder.train_tokens(plan)
    teacher, tokenizer = deepcopy(model), AutoTokenizer.from_pretrained(plan.base_model.id)
    if plan.teacher:
        teacher = AutoModelForCausalLM.from_pretrained(plan.teacher.base_model.id)
    optimizer, outcomes = _adam(plan, model), []
    for step in range(1, plan.schedule.steps + 1):
        terms = []
        for group, place, prompt, reply in _replies(folder, step):
            shown = prompt
            if lesson := tokens.lesson_of(group.row):
                shown = lesson.prompt.tolist()
            if plan.method == "sdpo":
                if not (added := _advice(tokenizer, plan, group, place)):
                    continue
                shown[lesson.advice_at : lesson.advice_at] = added
            with torch.no_grad():
                taught = _at_reply(teacher, shown, reply)[0]
            terms.append(_divergences(plan, _at_reply(model, prompt, reply)[0], taught))
        if not terms:
            outcomes.append((0, 0))
            continue
        by_reply = torch.stack([one.mean() for one in terms])
        loss = (by_reply if plan.method == "sdft" else torch.cat(terms)).mean()
        outcomes.append(_update(plan, step, loss, optimizer))
        if options.teacher_rate:
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(fast.data, options.teacher_rate)
    return TrlRun(model, *map(list, zip(*outcomes, strict=True)), {})


def _advice(tokenizer, plan, group, place):
    others = [one for at, one in enumerate(group.replies) if at != place]
    best = max(others, key=lambda one: one.reward)
    opening, text = wording.SOLUTION, best.text
    if best.reward < plan.method_options.success_reward:
        opening, text = wording.FEEDBACK, group.replies[place].feedback
    if text is None:
        return []
    as_text = Adviser(tokenizer, tokenizer.chat_template, plan.reply_room).encoded
    return as_text(opening) + as_text(text.strip()) + as_text(wording.CLOSING)


def _divergences(plan, student, teacher):
    options, size = plan.method_options, min(student.shape[1], teacher.shape[1])
    student, teacher = (one[:, :size] / options.temperature for one in (student, teacher))
    alpha = options.divergence
    if options.divergence_cap:  # which TRL lacks
        terms = teacher.softmax(1) * (teacher.log_softmax(1) - student.log_softmax(1))
        assert (alpha, terms.max() > options.divergence_cap) == (0, True)
        return terms.clamp(max=options.divergence_cap).sum(1)
    if options.top_k:
        settings = {"distillation_topk": options.top_k, "distillation_add_tail": True}
        if plan.method != "sdpo":  # TRL takes the top of its first argument
            student, teacher, alpha = teacher, student, 1 - alpha
        return loss_utils.compute_topk_self_distillation_loss(
            student, teacher, distillation_alpha=alpha, **settings
        )
    if plan.method != "opd":
        return loss_utils.compute_full_logit_self_distillation_loss(
            student, teacher, distillation_alpha=alpha
        )
    # DistillationTrainer's own loss, with the logits for hidden states and heads that keep them.
    head, mask = torch.eye(size), torch.ones(1, len(student))
    mean = _chunked_divergence_loss(student[None], teacher[None], head, head, mask, alpha)[0]
    return mean.expand(len(student))


def ppo_plainly(folder):
    plan, options = folder.run().plan, folder.run().plan.method_options
    model = first_model(plan, None).eval()
    first, head = deepcopy(model), torch.zeros(model.config.hidden_size, requires_grad=True)
    optimizer, outcomes = _adam(plan, model, {"params": [head], "peak": options.value_lr}), []

    def outputs(model, prompt, reply):
        logits, hidden = _at_reply(model, prompt, reply)
        return (logits / options.temperature).log_softmax(1)[
            range(len(reply)), reply
        ], hidden @ head

    for step in range(1, plan.schedule.steps + 1):
        rows, of_step = [], []
        for group, place, prompt, reply in _replies(folder, step):
            if (reward := group.replies[place].reward) is not None:
                with torch.no_grad():
                    old, values = outputs(model, prompt, reply)
                    rewards = -options.kl * (old - outputs(first, prompt, reply)[0])
                rewards[-1] += reward
                deltas = rewards + options.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
                decays = (options.gamma * options.gae_lambda) ** torch.arange(len(reply))
                gains = [
                    (deltas[at:] * decays[: len(reply) - at]).sum() for at in range(len(reply))
                ]
                rows.append((prompt, reply, old, values, torch.stack(gains)))
        every = torch.cat([row[-1] for row in rows])
        random = np.random.default_rng(derived_seed("ppo", plan.optimizer.seed, step))
        for _ in range(options.iterations):
            order = torch.tensor(random.permutation(len(rows)))
            for minibatch in order.split(options.minibatch_size or len(rows)):
                terms = []
                for prompt, reply, old, values, gains in (rows[at] for at in minibatch):
                    new, predicted = outputs(model, prompt, reply)
                    scaled = (gains - every.mean()) / (every.std(correction=0) + 1e-8)
                    ratio, returns, clip = (new - old).exp(), gains + values, options.value_clip
                    policy = torch.max(-ratio * scaled, -ratio.clamp(0.8, 1.2) * scaled)
                    near = values + (predicted - values).clamp(-clip, clip)
                    value = torch.max((predicted - returns) ** 2, (near - returns) ** 2) / 2
                    terms.append(policy + options.value_weight * value)
                of_step.append(_update(plan, step, torch.cat(terms).mean(), optimizer))
        outcomes.append(np.mean(of_step, 0))
    return TrlRun(model, *map(list, zip(*outcomes, strict=True)), {"head": head.detach()})
