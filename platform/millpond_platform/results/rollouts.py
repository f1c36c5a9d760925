"""A step's graded replies, and what a qualification makes of a few such groups."""

from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document


class GradedReply(Document):
    text: str
    tokens: int
    is_cut: bool
    reward: float | None
    parts: Annotated[dict[str, float], UNLESS_USED] = Field(default_factory=dict)
    error: Annotated[str | None, UNLESS_USED] = None
    passed: bool | None = None
    feedback: Annotated[str | None, UNLESS_USED] = None


class Group(Document):
    row: int
    prompt: str  # as the policy saw it
    prompt_tokens: int
    replies: tuple[GradedReply, ...]

    @property
    def rewards(self) -> list[float]:
        return [reply.reward for reply in self.replies if reply.reward is not None]

    @property
    def has_signal(self) -> bool:
        return has_signal(self.rewards)


class Rollout(Document):
    format: Literal["millpond.rollout.v1"] = "millpond.rollout.v1"
    step: int
    sha256: str  # of the rows and the sampled token ids
    groups: tuple[Group, ...]

    @property
    def replies(self) -> list[GradedReply]:
        return [reply for group in self.groups for reply in group.replies]


class Qualification(Document):
    """Says whether a run can learn, from groups that the untrained model generated."""

    can_learn: bool
    verdict: str  # in plain sentences, with what to change
    groups: int
    groups_without_signal: int
    replies: int
    mean_reward: float | None
    pass_rate: float | None  # None where the graders have no notion of passing
    cut_replies: int
    grader_errors: int
    mean_reply_tokens: float
    sampling_seconds: float
    grading_seconds: float
    rollout: Rollout

    @property
    def reply_tokens(self) -> int:
        """Returns the value of --reply-tokens that was measured."""
        return max(1, round(self.mean_reply_tokens))


def has_signal(rewards: list[float]) -> bool:
    """Returns whether a group's rewards differ by more than the rounding of a weighted sum."""
    if len(rewards) < 2:
        return False
    return max(rewards) - min(rewards) > 1e-12 * max(1, *map(abs, rewards))
