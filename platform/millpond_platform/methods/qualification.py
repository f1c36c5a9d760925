"""Says from a few graded groups whether a run can learn, and what to change if it cannot."""

from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import fmean

from millpond_platform.common.messages import joined, say
from millpond_platform.methods.advice import advice_for
from millpond_platform.results.rollouts import Qualification, Rollout, has_signal
from millpond_platform.spec.plan import Plan

_MANY_CUT, _MANY_ERRORS, _MANY_WITHOUT_SIGNAL = 0.25, 0.1, 0.5
_ENOUGH_REPLIES = 32
_CHECK_THE_GRADER = (
    "Check the grader against the replies. If it is right, reward partial progress, use easier "
    "prompts or a larger group, or teach the task with SFT first."
)


def qualification_of(
    rollout: Rollout, plan: Plan, sampling: float, grading: float
) -> Qualification:
    replies, rewards, useful = rollout.replies, _rewards(rollout), sum(signals(rollout, plan))
    few = ""
    if plan.method == "ppo" and len(replies) < _ENOUGH_REPLIES:  # its groups are often of one
        few = f" Only {len(replies):,} replies were tried, so more groups may show a difference."
    return Qualification(
        can_learn=bool(useful),
        verdict=_how_well_it_can_learn(rollout, plan, useful)
        if useful
        else "This run cannot learn as it is. " + why_nothing_is_learnt(rollout, plan) + few,
        groups=len(rollout.groups),
        groups_without_signal=len(rollout.groups) - useful,
        replies=len(replies),
        mean_reward=fmean(rewards) if rewards else None,
        pass_rate=_pass_rate(rollout),
        cut_replies=sum(reply.is_cut for reply in replies),
        grader_errors=sum(reply.error is not None for reply in replies),
        mean_reply_tokens=fmean(reply.tokens for reply in replies),
        sampling_seconds=sampling,
        grading_seconds=grading,
        rollout=rollout,
    )


def signals(rollout: Rollout, plan: Plan) -> list[bool]:
    """Says of each group whether the plan's method could learn from it."""
    if plan.method == "sdpo":
        least = plan.method_options.success_reward
        advised = (advice_for(group.replies, least) for group in rollout.groups)
        return [any(one is not None for one in advice) for advice in advised]
    if plan.method == "ppo":  # whose value head compares replies to different prompts too
        do_differ = has_signal(_rewards(rollout))
        return [do_differ and bool(group.rewards) for group in rollout.groups]
    return [group.has_signal for group in rollout.groups]


def have_rewards_differed(steps: Iterable[Mapping[str, float]]) -> bool:
    """Says from the steps' metrics whether any two rewards differ, within a step or across them."""
    first = None
    for own in steps:
        if (mean := own.get("meanReward")) is not None:
            first = mean if first is None else first
            if has_signal([first, mean, mean + own["rewardStd"]]):
                return True
    return False


def why_nothing_is_learnt(rollout: Rollout, plan: Plan) -> str:
    """Names the likeliest cause of groups without a signal, and its fix."""
    groups, rewards = rollout.groups, _rewards(rollout)
    if failing := _failing_graders(rollout, 0.5):
        return failing
    if not any(len(group.rewards) > (plan.method == "grpo") for group in groups):
        return "The graders score almost no reply. Check that they apply to these rows."
    if plan.method == "sdpo":
        return _why_no_advice(rollout, plan)
    alike = "every group's replies got equal rewards"
    if len(set(rewards)) == 1 or plan.method == "ppo":
        alike = f"every reply got a reward of {rewards[0]:g}"
    among = "between rewards" if plan.method == "ppo" else "within a group"
    opening = f"Only a difference {among} teaches anything, and {alike}. "
    if _pass_rate(rollout) == 1:
        return opening + "The model already passes these prompts, so use harder ones."
    are_alike = all(len({reply.text for reply in group.replies}) == 1 for group in groups)
    if are_alike and len(groups[0].replies) > 1:
        return opening + say("A group's replies are all the same, so raise {--temperature}.")
    return opening + (_cut_replies(rollout, 0.5) or _CHECK_THE_GRADER)


def _why_no_advice(rollout: Rollout, plan: Plan) -> str:
    best, least = max(_rewards(rollout)), plan.method_options.success_reward
    opening = "The teacher needs another reply that succeeded, or feedback. The graders gave no "
    if best >= least:  # so it is alone in its group
        fix = "feedback, and a group has one reply. Raise {--group-size}, or return feedback."
        return opening + say(fix)
    opening += say(
        "feedback, and the best reward, {best:g}, is below the {--success-reward} of {least:g}. ",
        best=best,
        least=least,
    )
    if _pass_rate(rollout) or any(group.has_signal for group in rollout.groups):
        return opening + "Lower that, or have a grader return feedback."
    fix = "Have a grader return feedback, use easier prompts, or teach the task with SFT first."
    return opening + (_cut_replies(rollout, 0.5) or fix)


def _how_well_it_can_learn(rollout: Rollout, plan: Plan, useful: int) -> str:
    count = len(rollout.groups)
    cause = f"the rewards differ within {useful:,} of {count:,} groups"
    if plan.method == "sdpo":
        cause = f"the teacher has a success or feedback to read in {useful:,} of {count:,} groups"
    elif plan.method == "ppo":
        rewards = _rewards(rollout)
        cause = f"the rewards differ, from {min(rewards):g} to {max(rewards):g}"
    sentences = [f"This run can learn: {cause}."]
    if 1 - useful / count > _MANY_WITHOUT_SIGNAL:
        fix = say("A larger {--group-size} wastes fewer.")
        if plan.method == "ppo":
            sentences.append("Most replies got no reward. Check that the graders apply to them.")
        else:
            sentences.append("The others are paid for and teach nothing. " + fix)
    sentences += [_cut_replies(rollout, _MANY_CUT), _failing_graders(rollout, _MANY_ERRORS)]
    return joined(" ", filter(None, sentences))


def _rewards(rollout: Rollout) -> list[float]:
    return [reward for group in rollout.groups for reward in group.rewards]


def _pass_rate(rollout: Rollout) -> float | None:
    scored = [reply.passed for reply in rollout.replies if reply.reward is not None]
    return fmean(map(bool, scored)) if scored and None not in scored else None


def _cut_replies(rollout: Rollout, too_many: float) -> str:
    if (share := fmean(reply.is_cut for reply in rollout.replies)) <= too_many:
        return ""
    return say("{share:.0%} of the replies were cut off, so raise {--max-new-tokens}.", share=share)


def _failing_graders(rollout: Rollout, too_many: float) -> str:
    errors = Counter(reply.error for reply in rollout.replies if reply.error is not None)
    if (share := errors.total() / len(rollout.replies)) <= too_many:
        return ""
    [(commonest, _)] = errors.most_common(1)
    return f"A grader failed on {share:.0%} of the replies ({commonest:.300}). Correct it."
