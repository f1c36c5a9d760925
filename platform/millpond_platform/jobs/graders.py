"""Names the graders that a submission carries, none of which is run here."""

from collections.abc import Sequence

from millpond_platform.contracts.submission import DeterministicReward, PolicyRequest, Submission
from millpond_platform.store.journal import Journal

NO_GRADER = "none"  # the id in the submissions that the service builds
_MOST_IN_A_MESSAGE = 10


def tell_of_graders(journal: Journal, submission: Submission, bundled: Sequence[str]) -> None:
    assert isinstance(submission.job, PolicyRequest)
    reward = submission.job.reward_source
    if isinstance(reward, DeterministicReward):
        refs = [reward.grader, reward.composer]
    else:
        refs = [reward.reward_model_version, reward.reward_composer_release]
    named = [*bundled, *(ref.id for ref in refs if ref and ref.id != NO_GRADER)]
    if names := list(dict.fromkeys(named)):
        more = len(names) - _MOST_IN_A_MESSAGE
        listed = ", ".join(names[:_MOST_IN_A_MESSAGE]) + f" and {more:,} more" * (more > 0)
        message = f"These graders are not run, and no score of this job is theirs: {listed}."
        journal.tell("graders_not_run", message, {"graders": names}, "warning")
