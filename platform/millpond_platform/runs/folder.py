"""The run folder: the only channel between whoever starts a run and the workers that train it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import pyarrow as pa
from filelock import FileLock, Timeout
from pydantic import Field, ValidationError
from safetensors.numpy import load

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.common.errors import FolderError, MillpondError
from millpond_platform.common.hashes import sha256
from millpond_platform.data.tokens import Tokens
from millpond_platform.results.adapter import is_qualification
from millpond_platform.results.events import Checkpointed, Started
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.results.result import Failure, Result
from millpond_platform.runs import publication, reference
from millpond_platform.runs.checkpoints import Checkpoint, Checkpoints
from millpond_platform.runs.evaluation import validation_steps
from millpond_platform.runs.event_log import EventReader, EventWriter, read_events
from millpond_platform.runs.history import History
from millpond_platform.runs.rollouts import Rollouts
from millpond_platform.runs.tensor_files import Weights
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.plan import Plan, TokenCounts
from millpond_platform.spec.recipe import BaseModelPin, ResourceLimits
from millpond_platform.spec.run_options import RunOptions
from millpond_platform.system.storage import Storage

NODE_LABEL = "ray.io/node-id"
_RUN, _RESULT, _METRICS = "run.json", "result.json", "metrics.jsonl"
_TRAIN, _HELD_OUT = "tokens/train.arrow", "tokens/held-out.arrow"
_TEMPLATE, PARENT_FILE = "tokens/chat_template.jinja", "tokens/parent.safetensors"
_OWN_NAMES = (_RUN, _RESULT, _METRICS, "checkpoints", "attempts", "tokens", "stop")
_RAY_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"

_Stored = TypeVar("_Stored", bound=Document)


class Placement(Document):
    resource: Literal["CPU", "GPU"]  # what each worker takes one of, from Ray
    offering: Annotated[str | None, UNLESS_USED] = None
    labels: Annotated[dict[str, str], UNLESS_USED] = Field(default_factory=dict)  # of its node

    def on_node(self, node: str) -> "Placement":
        return self.model_copy(update={"labels": self.labels | {NODE_LABEL: node}})


class Cap(Document):
    """The deadline for the workers, and the expected time of each part until it is measured."""

    deadline: float  # in seconds since 1970
    failure: Failure  # that the run ends with if it reaches the deadline
    release_seconds: float
    publication_seconds: float
    checkpoint_seconds: float
    evaluation_seconds: float
    step_seconds: float
    update_seconds: float = omitted_at(0.0)  # of a step that samples, after its grading
    may_rise: bool = omitted_at(False)  # while the attempt runs, as in a sweep

    def seconds_to_work(self) -> float:
        return self.deadline - self.release_seconds - time.time()


class RaisedCap(Document):
    format: Literal["millpond.raised-cap.v1"] = "millpond.raised-cap.v1"
    cap: Cap


CapStage = Literal["offered", "accepted"]


class Run(Document):
    """`run.json`. The plan never changes; the rest is written anew for each attempt."""

    format: Literal["millpond.run.v1"] = "millpond.run.v1"
    plan: Plan
    limits: ResourceLimits
    settings: RunOptions
    execution: Execution
    placement: Placement
    cap: Cap | None = None
    evaluation_only: Annotated[bool, UNLESS_USED] = False
    # What the adapter calls its base, where the plan's name for it is a folder on the server.
    model_name: Annotated[str | None, UNLESS_USED] = None
    # Set by the service, whose users' code may run only in a sandbox.
    is_sandboxed: Annotated[bool, UNLESS_USED] = False


class RunFolder:
    def __init__(self, location: str) -> None:
        try:
            self.storage = Storage.at(location)
        except (pa.ArrowException, OSError, ValueError, RuntimeError) as error:
            raise FolderError(
                f"{location} cannot be a run folder ({error}). Give a path, s3:// or gs://."
            ) from None

    def __str__(self) -> str:
        return self.storage.location

    def check_is_free(self, plan: Plan | None = None) -> None:
        """Refuses a folder that has anything which a run, or a run of that plan, would write."""
        if _RAY_WORKING_DIRECTORY in f"{self.storage.root}/":
            raise FolderError(
                f"{self} lies in the Ray job's temporary working directory, which Ray deletes when "
                "the job ends. Give --out an absolute path that every node shares, or a bucket."
            )
        if path := self.storage.local_path:
            nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                raise FolderError(f"{nearest} is not a folder that you can write in. Change --out.")
        with self._explaining_storage_faults():
            own = [*_OWN_NAMES, plan.published_folder if plan else "adapter"]
            own += [reference.FOLDER] if plan and plan.has_reference else []
            taken = [name for name in own if self.storage.exists(name)]
        if _RUN in taken and is_qualification(self.storage):
            raise FolderError(f"{self} already holds a qualification. Give --out a new folder.")
        if _RUN in taken:
            raise FolderError(
                f"{self} already holds a run. Go on with it by `millpond resume {self}`, or give "
                "--out a new folder."
            )
        if taken:
            raise FolderError(
                f"{self} already holds {taken[0]}, which a run would overwrite. Give --out a new "
                "folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second command out. The lock ends with its process; a bucket has none."""
        if not (path := self.storage.local_path):
            yield
            return
        lock = FileLock(path / ".lock", blocking=False)
        with self._explaining_storage_faults():
            try:
                lock.acquire()
            except Timeout:
                raise FolderError(f"{self} is being trained now. Wait, or stop that run.") from None
        try:
            yield
        finally:
            lock.release()

    def create(
        self, run: Run, train: Tokens, held_out: Tokens, template: str, parent: bytes | None = None
    ) -> None:
        self.check_is_free(run.plan)
        with self._explaining_storage_faults():
            try:
                self.storage.write(_TRAIN, train.to_arrow())
                self.storage.write(_HELD_OUT, held_out.to_arrow())
                self.storage.write(_TEMPLATE, template.encode())
                if parent:
                    self.storage.write(PARENT_FILE, parent)
                self.storage.write(_RUN, run.to_json())
            except BaseException:
                self.storage.remove_folder("tokens")  # or the same command could not be run again
                raise

    def inherit(self, source: "RunFolder", checkpoint: Checkpoint, plan: Plan) -> None:
        """Copies another run's checkpoint, its best earlier one and its history as attempt 0."""
        history, last = source.history(), checkpoint.manifest.step
        inherited = history.until(last)
        best = history.best({at for at in validation_steps(plan, self.run().settings) if at < last})
        earlier = source.checkpoints(plan).by_sizes().of_step(best.step) if best else None
        for one in filter(None, [earlier, checkpoint]):
            name = self.checkpoints(plan).copy_in(one)
            inherited.append(Checkpointed(step=one.manifest.step, name=name))
        self.reference(plan).copy_from(source.reference(plan))
        self.rollouts().copy_from(source.rollouts(), last)
        EventWriter(self.storage, 0).write(inherited)

    def exists(self) -> bool:
        return self.storage.exists(_RUN)

    def begin_attempt(self, run: Run, number: int | None = None) -> int:
        attempt = number or max(self._attempts(), default=0) + 1
        with self._explaining_storage_faults():
            self.storage.write(_RUN, run.to_json())
            self.storage.write(f"attempts/{attempt}/{_RUN}", run.to_json())
            self.storage.remove(_RESULT)
            self.storage.remove("stop")  # it was meant for an earlier attempt
        return attempt

    def end_attempt(self, plan: Plan, error: MillpondError | None) -> Result:
        history = self.history()
        result = history.result(plan, self.run().settings, error)
        self.storage.write(_METRICS, history.metrics())
        self.storage.write(_RESULT, result.to_json())
        return result

    def run(self, attempt: int | None = None) -> Run:
        """Returns `run.json` as it is now, or as it was for an attempt."""
        if run := self._read(f"attempts/{attempt}/{_RUN}" if attempt else _RUN, Run):
            return run
        raise FolderError(
            f"{self} holds no run: there is no {_RUN}. Give the --out of a `millpond train`. On a "
            "cluster, every node must see that folder."
        )

    def effective_run(self, attempt: int | None = None) -> Run:
        """Returns the run with the Execution that its workers used, if they had to save memory."""
        run, last = self.run(attempt), attempt or max(self._attempts(), default=0)
        events, given = EventReader(self.storage, last).read_new(), run.execution
        try:
            own = next((one.execution for one in events if isinstance(one, Started)), given)
        except ValidationError as error:
            raise self._damaged("attempts", error.errors()[0]["msg"]) from None
        recomputes = own.activation_checkpointing and not given.activation_checkpointing
        caches_less = own.cache_tokens < given.cache_tokens
        saved_memory = recomputes or caches_less or own.token_budget < given.token_budget
        return run.model_copy(update={"execution": own}) if saved_memory else run

    def result(self) -> Result | None:
        return self._read(_RESULT, Result)

    def metrics(self) -> bytes:
        return self.storage.read(_METRICS)

    def train_tokens(self, plan: Plan) -> Tokens:
        return self._tokens(_TRAIN, plan.train)

    def held_out_tokens(self, plan: Plan) -> Tokens:
        return self._tokens(_HELD_OUT, plan.held_out)

    def base_model(self, plan: Plan) -> BaseModelPin:
        """Returns the plan's model as `find_pinned` takes it. A job's lies beside this folder."""
        if job := plan.base_job:
            plan = plan.with_base_named(self.storage.beside(job).under(MODEL_FOLDER).location)
        return plan.base_model

    def template(self, plan: Plan) -> str:
        return self._pinned_file(_TEMPLATE, plan.base_model.chat_template_hash).decode()

    def parent(self, plan: Plan) -> Weights:
        return load(self._pinned_file(PARENT_FILE, plan.parent.sha256)) if plan.parent else {}

    def verify(self, plan: Plan) -> None:
        """Reads the stored files, so that damage is reported before any worker starts."""
        self.train_tokens(plan)
        self.held_out_tokens(plan)
        self.template(plan)
        self.parent(plan)
        self.history()
        self.checkpoints(plan).require_own()

    def checkpoints(self, plan: Plan, heartbeat: Callable[[], None] = lambda: None) -> Checkpoints:
        return Checkpoints(self.storage, plan, heartbeat)

    def reference(self, plan: Plan) -> reference.ReferenceFiles:
        return reference.ReferenceFiles(self.storage, plan)

    def rollouts(self) -> Rollouts:
        return Rollouts(self.storage, self._attempts())

    def history(self) -> History:
        attempts = (read_events(self.storage, attempt) for attempt in self._attempts())
        try:
            return History(chain.from_iterable(attempts))
        except ValidationError as error:
            raise self._damaged("attempts", error.errors()[0]["msg"]) from None

    def interrupt(self, attempt: int) -> None:
        self.storage.write(f"attempts/{attempt}/interrupt", b"")

    def is_interrupted(self, attempt: int) -> bool:
        return self.storage.exists(f"attempts/{attempt}/interrupt")

    def is_superseded(self, attempt: int) -> bool:
        """Returns whether the attempt was given up for lost: a later one or a result exists."""
        return self.storage.exists(f"attempts/{attempt + 1}/{_RUN}") or self.storage.exists(_RESULT)

    def write_heartbeat(self, attempt: int) -> None:
        self.storage.write(f"attempts/{attempt}/heartbeat", str(time.time()).encode())

    def last_heartbeat(self, attempt: int) -> float | None:
        """Returns the time of the last heartbeat of the attempt's driver."""
        return self._time_in(f"attempts/{attempt}/heartbeat")

    def write_release(self, attempt: int) -> None:
        """Says that the attempt is over, although its Ray job goes on. Write nothing after it."""
        self.storage.write(f"attempts/{attempt}/released", str(time.time()).encode())

    def released_at(self, attempt: int) -> float | None:
        return self._time_in(f"attempts/{attempt}/released")

    def write_raised_cap(self, attempt: int, stage: CapStage, cap: Cap) -> None:
        """The service offers a later deadline, and the driver accepts it once its own has moved.

        Workers go only by an accepted one, so the driver never ends them before they have saved.
        """
        self.storage.write(f"attempts/{attempt}/{stage}-cap.json", RaisedCap(cap=cap).to_json())

    def raised_cap(self, attempt: int, stage: CapStage, known: Cap) -> Cap | None:
        """Returns a cap with a later deadline than the known one, if there is one to be read."""
        name = f"attempts/{attempt}/{stage}-cap.json"
        with suppress(FolderError):
            raised = self._read(name, RaisedCap) if known.may_rise else None
            if raised and raised.cap.deadline > known.deadline:
                return raised.cap
        return None

    def _time_in(self, name: str) -> float | None:
        return float(self.storage.read(name)) if self.storage.exists(name) else None

    def request_stop(self) -> None:
        self.storage.write("stop", b"")

    def is_stop_requested(self) -> bool:
        return self.storage.exists("stop")

    def publish(
        self, plan: Plan, staged: Path, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        publication.copy_over(self.storage.under(plan.published_folder), staged, heartbeat)

    def _attempts(self) -> list[int]:
        return sorted(int(name) for name in self.storage.names_in("attempts") if name.isdecimal())

    def _read(self, name: str, kind: type[_Stored]) -> _Stored | None:
        with self._explaining_storage_faults():
            if not self.storage.exists(name):
                return None
            content = self.storage.read(name)
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
        if fault["loc"][-1:] == ("format",):
            raise FolderError(f"{self}/{name} is from a newer Millpond. Upgrade this one.")
        raise self._damaged(name, f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip())

    def _pinned_file(self, name: str, digest: str) -> bytes:
        if not self.storage.exists(name) or sha256(content := self.storage.read(name)) != digest:
            raise self._damaged(name, "it is not the plan's")
        return content

    def _tokens(self, name: str, counts: TokenCounts) -> Tokens:
        try:
            return Tokens.from_arrow(self.storage.read(name), counts.sha256)
        except (FileNotFoundError, ValueError) as error:
            raise self._damaged(name, str(error)) from None

    def _damaged(self, name: str, cause: str) -> FolderError:
        return FolderError(f"{self}/{name} is damaged ({cause}). Restore it, or start a new run.")

    @contextmanager
    def _explaining_storage_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderError(
                f"Cannot use {self}: {error.strerror or error}. Put that right, or choose another "
                "folder."
            ) from None
