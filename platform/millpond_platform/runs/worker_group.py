"""A worker group is one Ray job, whose workers keep their base model from one job to the next.

Its first attempt is named on its command line, and its folder holds each later one.
"""

from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import Document
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.grading import kinds
from millpond_platform.runs.folder import Run
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan
from millpond_platform.system.storage import Storage

_DISMISSED = "dismissed"


def group_kind(run: Run) -> str | None:
    """Returns a hash that is equal for runs that can follow each other on one group.

    A run that changes or shards its base model has none.
    """
    plan, execution = run.plan, run.execution
    if plan.is_full or execution.zero == 3 or folds_its_parent(plan, execution):
        return None
    if plan.vocabulary and (plan.vocabulary.grows or plan.vocabulary.whole):
        return None  # its matrices would lie beside the kept ones
    return canonical_hash(
        {
            "model": [plan.base_model.id, plan.base_model.revision, plan.base_job],
            "quantised": [plan.quantize, *plan.quantised],
            "workers": [execution.device, execution.workers, execution.threads],
            "precision": execution.precision,
            "isDeterministic": run.settings.deterministic,
            "isJudged": is_judged(run),
            # Each has a build of the loss, and a process may make only so many.
            "temperature": plan.loss_temperature,
        }
    )


def folds_its_parent(plan: Plan, execution: Execution) -> bool:
    """Whether the parent goes into the frozen weights. In full tuning it goes into the masters."""
    parent = plan.parent
    if plan.is_full or not parent or parent.mode != "sequential_merge" or parent.expert_rank:
        return False
    # In 16 bits or fewer, most of what the parent adds would round away.
    return execution.precision == "fp32" and not plan.quantize


def is_judged(run: Run) -> bool:
    """Whether the run's workers need the operator's judges, with their keys."""
    return any(map(kinds.judges_in, (*run.plan.graders, *run.settings.graders)))


class Assignment(Document):
    format: Literal["millpond.assignment.v1"] = "millpond.assignment.v1"
    job: Annotated[str, Field(pattern=r"^[\w-]+$")]  # so that it cannot name another team's
    attempt: int

    def location_beside(self, earlier: str) -> str:
        """Returns where the job's folder is, given that of another job of its team."""
        return Storage.at(earlier).beside(self.job).location


class GroupFolder:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def assign(self, turn: int, assignment: Assignment) -> None:
        """Gives the group an attempt. Turns count from 1, and each is given only once."""
        self.storage.write(f"{turn}.json", assignment.to_json())

    def assignment(self, turn: int) -> Assignment | None:
        if not self.storage.exists(name := f"{turn}.json"):
            return None
        return Assignment.model_validate_json(self.storage.read(name))

    def dismiss(self) -> None:
        if not self.is_dismissed():  # GCS allows a rewrite a second
            self.storage.write(_DISMISSED, b"")

    def is_dismissed(self) -> bool:
        return self.storage.exists(_DISMISSED)

    def remove(self) -> None:
        self.storage.remove_folder("")
