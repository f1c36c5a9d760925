"""Scripted attempts at the methods that sample, for the commands and the pages that show them."""

from statistics import fmean

from millpond_platform.results import events
from millpond_platform.results.rollouts import GradedReply, Group, Qualification, Rollout
from support.rows import write_jsonl

SOURCE = """def short(completions, **_):
    return [-len(one) for one in completions]  # SECRET

def polite(completions, **_):
    return [0] * len(completions)
"""


def write_prompts(folder):
    """Writes 6 prompts to train on and 12 to hold out."""
    rows = [{"prompt": f"What is {n} and 2?", "total": n + 2} for n in range(18)]
    train = write_jsonl(folder / "prompts.jsonl", rows[:6])
    return train, write_jsonl(folder / "other-prompts.jsonl", rows[6:])


def rollout_of(step, rewards, text=""):
    """`rewards` has a list for each group. A reply whose reward is None made its grader fail."""

    def reply(row, member, reward):
        return GradedReply(
            text=f"reply {step}.{row}.{member} {text}",
            tokens=5 + member,
            is_cut=member == 1,
            reward=reward,
            parts={} if reward is None else {"short": reward, f"polite {text}": 0},
            error=f"KeyError: {text}" if reward is None else None,
        )

    groups = [
        Group(
            row=row,
            prompt=f"prompt {row} {text}",
            prompt_tokens=9,
            replies=[reply(row, *one) for one in enumerate(own)],
        )
        for row, own in enumerate(rewards)
    ]
    return Rollout(step=step, sha256="c" * 64, groups=groups)


def train_steps(attempt, last, text=""):
    def metrics(step):
        rollout = rollout_of(step, [[0.5, 0.5], [0, step], [None, -1]], text)
        attempt.folder.rollouts().write(attempt.number, rollout)
        own = {"meanReward": step / 4, "noSignalShare": 0.5, "replyTokens": 5.5 + step}
        own |= {"cutOffShare": 0.25, "entropy": 2 / step, "graderErrors": 1, "updates": 1}
        own |= {"reward/short": step / 4, f"reward/polite {text}": 0}
        return own | ({"kl": step / 8} if attempt.run.plan.method_options.kl else {})

    attempt.train(1, last, metrics=metrics)


def succeed_with_rewards(attempt, rewards, text=""):
    """`rewards` are those of the held-out replies at the end. Each was 0 before."""
    plan = attempt.run.plan
    steps = plan.schedule.steps

    def measure(step, own):
        replies = [
            events.Reply(
                prompt=f"{n}?", expected="", generated=f"at {step} {text}", is_cut=False, reward=one
            )
            for n, one in enumerate(own)
        ]
        mean = fmean(one for one in own if one is not None)
        evaluated = events.Evaluated(step=step, loss=1, seconds=1, rows=[(1, 1)] * len(own))
        if plan.is_graded:
            evaluated = evaluated.model_copy(update={"loss": -mean, "reward": mean})
        attempt.emit(events.Sampled(step=step, replies=replies), evaluated)

    train_steps(attempt, steps, text) if plan.samples else attempt.train(1, steps)
    measure(0, [0] * len(rewards))
    measure(steps, rewards)
    attempt.save(steps)
    attempt.folder.storage.write("adapter/adapter_model.safetensors", b"weights")
    published = {"step": steps, "weights_step": steps, "loss": None if plan.is_graded else 1}
    attempt.emit(events.Published(adapter_sha256="a" * 64, out_of_time=False, **published))
    attempt.end()


def qualify(attempt, rewards, text="", grading_seconds=1):
    rollout = rollout_of(0, rewards, text)
    groups, replies = rollout.groups, rollout.replies
    can_learn = any(group.has_signal for group in groups)
    found = Qualification(
        can_learn=can_learn,
        verdict=f"This run can{'not' * (not can_learn)} learn.",
        groups=len(groups),
        groups_without_signal=sum(not group.has_signal for group in groups),
        replies=len(replies),
        mean_reward=fmean(one for group in groups for one in group.rewards),
        pass_rate=None,
        cut_replies=sum(reply.is_cut for reply in replies),
        grader_errors=sum(reply.error is not None for reply in replies),
        mean_reply_tokens=6.2,
        sampling_seconds=2,
        grading_seconds=grading_seconds,
        rollout=rollout,
    )
    attempt.train(1, 0)
    attempt.emit(events.Qualified(qualification=found))
    attempt.end()
