"""Saves, verifies and prunes checkpoints. One counts once its manifest, written last, verifies."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from itertools import groupby
from typing import Annotated, Literal, NamedTuple, Self, get_args

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.common.errors import FolderError
from millpond_platform.common.hashes import combined_sha256, sha256
from millpond_platform.runs.tensor_files import (
    Streamed,
    Weights,
    file_pieces,
    in_memory,
    in_shards,
    read_tensors,
)
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan
from millpond_platform.system.storage import Storage

SECONDS_BETWEEN_CHECKPOINTS = 300
_MAX_SHARE_OF_A_RUN = 0.02
_KEPT_ADAPTERS, _KEPT_MODELS = 3, 1
SHARD_BYTES = 2 * 10**9
_READ_BYTES = 16 << 20
_COPIES_AT_ONCE = 16

WEIGHT = "weight/"  # the prefix of the weights' names. Each of Adam's moments has its own
STATE_FILE = "state.safetensors"  # of an adapter whose weights and moments fit one shard
_WEIGHTS, _MOMENTS = "weights", "moments"
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-\d+-attempt-\d+")
_File = Annotated[str, Field(pattern=r"^(state|(weights|moments)-\d+)\.safetensors$")]
_Format = Literal["millpond.checkpoint.v1", "millpond.checkpoint.v2"]


def most_at_once(*, is_full: bool) -> int:
    """Counts the checkpoints that a run may have: the last ones, the best, and one being saved."""
    return (_KEPT_MODELS if is_full else _KEPT_ADAPTERS) + 2


class _Header(Document):
    """The fields that a manifest of any version has."""

    format: Annotated[str, Field(pattern=r"^millpond\.checkpoint\.v\d+$")]
    plan_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None


class Manifest(Document):
    format: _Format = "millpond.checkpoint.v2"
    step: int
    plan_sha256: str
    execution: Execution
    files: dict[_File, str] = Field(min_length=1)  # their SHA-256, by name
    # Since v2. The hash is of the adapter's file that would be published, or of a model's shards.
    sizes: Annotated[dict[str, int], UNLESS_USED] = Field(default_factory=dict)
    weights_sha256: Annotated[str | None, UNLESS_USED] = None

    @property
    def is_sharded(self) -> bool:
        return STATE_FILE not in self.files


class Checkpoint(NamedTuple):
    name: str
    manifest: Manifest
    manifest_sha256: str
    folder: Storage
    heartbeat: Callable[[], None]

    def tensors(self, prefix: str = "") -> Iterator[Streamed]:
        """Yields the tensors whose names have that prefix, without it."""
        for name in self.manifest.files:
            with self.folder.open(name) as file:
                for one in read_tensors(file, prefix):
                    self.heartbeat()
                    yield one

    def weights(self) -> Weights:
        return in_memory(self.tensors(WEIGHT))


class Checkpoints:
    def __init__(
        self, storage: Storage, plan: Plan, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """`heartbeat` is called often while files are read or written, which may take minutes."""
        self._storage, self._plan_sha256, self._heartbeat = storage, plan.sha256, heartbeat
        self._is_full, self._hashes_shards = plan.is_full, True

    def by_sizes(self) -> Self:
        """Returns a view that checks only the sizes of shards, and leaves their hashes to a worker.

        Hashing a whole model's checkpoint takes minutes, which is too long for a request.
        """
        view = copy(self)
        view._hashes_shards = False
        return view

    def save(
        self,
        step: int,
        attempt: int,
        execution: Execution,
        state: Sequence[Streamed],
        *,
        adapter_sha256: str | None = None,
        keep: int | None = None,
    ) -> str:
        """Writes a checkpoint, returns its name, and prunes all but the newest and `keep`.

        `state` has the weights first, and is read in its order.
        """
        name, hashes, sizes = _name_of(step, attempt), dict[str, str](), dict[str, int]()
        self._remove_unfinished(attempt)
        with self._removed_on_failure(name) as folder:
            for file, tensors in self._files_of(state).items():
                digest = hashlib.sha256()
                folder.write_pieces(file, self._hashed(file_pieces(tensors), digest.update))
                hashes[file], sizes[file] = digest.hexdigest(), folder.size(file)
            of_weights = {file: hashes[file] for file in hashes if not file.startswith(_MOMENTS)}
            manifest = Manifest(
                step=step,
                plan_sha256=self._plan_sha256,
                execution=execution,
                files=hashes,
                sizes=sizes,
                weights_sha256=adapter_sha256 or combined_sha256(of_weights),
            )
            folder.write(MANIFEST, manifest.to_json())
        self._prune(name, keep)
        return name

    def copy_in(self, checkpoint: Checkpoint) -> str:
        """Copies another run's checkpoint, as one of attempt 0, and returns its name."""
        name = _name_of(checkpoint.manifest.step, 0)
        with self._removed_on_failure(name) as folder:
            files = list(checkpoint.manifest.files)
            if checkpoint.manifest.is_sharded:
                with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
                    deque(pool.map(partial(folder.share, checkpoint.folder), files), maxlen=0)
                files = []
            for file in (*files, MANIFEST):
                with checkpoint.folder.open(file) as source:
                    folder.copy_in(file, source)
        return name

    def _files_of(self, state: Sequence[Streamed]) -> dict[str, Sequence[Streamed]]:
        if not self._is_full and sum(one.nbytes for one in state) <= SHARD_BYTES:
            return {STATE_FILE: state}
        kinds = groupby(state, lambda one: _WEIGHTS if one.name.startswith(WEIGHT) else _MOMENTS)
        return {
            f"{kind}-{number:05}.safetensors": shard
            for kind, tensors in kinds
            for number, shard in enumerate(in_shards(tensors, SHARD_BYTES), 1)
        }

    def _hashed(
        self, pieces: Iterable[bytes | memoryview], update: Callable[[bytes | memoryview], None]
    ) -> Iterator[bytes | memoryview]:
        for piece in pieces:
            update(piece)
            self._heartbeat()
            yield piece

    @contextmanager
    def _removed_on_failure(self, name: str) -> Iterator[Storage]:
        try:
            yield self._storage.under(f"checkpoints/{name}")
        except Exception:
            self._storage.remove_folder(f"checkpoints/{name}")
            raise

    def latest(self, notify: Callable[[str], None]) -> Checkpoint | None:
        """Returns the newest checkpoint that verifies, and reports each that it passes over."""
        for name in reversed(self.names()):
            try:
                return self._load(name)
            except (FileNotFoundError, ValueError) as error:  # a storage that is away is no damage
                cause = "a file is missing" if isinstance(error, OSError) else "it is damaged"
                notify(f"Passed over the checkpoint {name}: {cause}.")
        return None

    def find(self, name: str) -> Checkpoint | None:
        """Returns the checkpoint of that name, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return self._load(name) if name in self.names() else None
        return None

    def of_step(self, step: int) -> Checkpoint | None:
        names = (name for name in reversed(self.names()) if name.startswith(_prefix(step)))
        return next(filter(None, map(self.find, names)), None)

    def require_own(self) -> None:
        """Refuses a folder with a checkpoint that a run of this plan would pass over and prune."""
        for name in self.names():
            with suppress(FileNotFoundError, ValueError):
                self._own_manifest(name)

    def _own_manifest(self, name: str) -> bytes:
        """Returns a manifest's bytes if it is this plan's. Damage raises ValueError."""
        content = self._storage.read(f"checkpoints/{name}/{MANIFEST}")
        header = _Header.model_validate_json(content)
        place = f"{self._storage.location}/checkpoints/{name}"
        if header.format not in get_args(_Format):
            raise FolderError(
                f"{place} has the format {header.format}, from a newer Millpond. Nothing was "
                "changed. Upgrade this one."
            )
        if header.plan_sha256 not in (None, self._plan_sha256):
            raise FolderError(
                f"{place} is of another plan than the one in run.json. Nothing was changed. If "
                "run.json was edited, put it back as it was (attempts/1 has a copy); other "
                "settings need a new run. If the checkpoint is another run's, move it away."
            )
        return content

    def _load(self, name: str) -> Checkpoint:
        content = self._own_manifest(name)
        manifest = Manifest.model_validate_json(content)
        folder = self._storage.under(f"checkpoints/{name}")
        is_intact = all(folder.size(file) == size for file, size in manifest.sizes.items())
        if is_intact and (self._hashes_shards or not manifest.is_sharded):
            is_intact = all(self._hash_of(folder, one) == of for one, of in manifest.files.items())
        if not is_intact or not name.startswith(_prefix(manifest.step)):
            raise ValueError(name)
        return Checkpoint(name, manifest, sha256(content), folder, self._heartbeat)

    def _hash_of(self, folder: Storage, name: str) -> str:
        digest = hashlib.sha256()
        with folder.open(name) as file:
            deque(self._hashed(iter(partial(file.read, _READ_BYTES), b""), digest.update), maxlen=0)
        return digest.hexdigest()

    def names(self) -> list[str]:
        return [name for name in self._storage.names_in("checkpoints") if _NAME.fullmatch(name)]

    def _remove_unfinished(self, attempt: int) -> None:
        """Frees the room of the saves that earlier attempts were killed in."""
        for name in self.names():
            folder = f"checkpoints/{name}"
            if _attempt_of(name) < attempt and not self._storage.exists(f"{folder}/{MANIFEST}"):
                self._storage.remove_folder(folder)

    def _prune(self, newest: str, keep: int | None) -> None:
        """Removes old checkpoints, and the damaged ones that sort after the newest.

        A later attempt's are kept, since this attempt may have been frozen and replaced.
        """
        names = [name for name in self.names() if _attempt_of(name) <= _attempt_of(newest)]
        complete = [
            name
            for name in names
            if name <= newest and self._storage.exists(f"checkpoints/{name}/{MANIFEST}")
        ]
        best = [name for name in complete if keep and name.startswith(_prefix(keep))]
        kept = _KEPT_MODELS if self._is_full else _KEPT_ADAPTERS
        for name in set(names) - {*complete[-kept:], *best[-1:]}:
            self._storage.remove_folder(f"checkpoints/{name}")


def names_by_step(storage: Storage) -> dict[int, str]:
    """Returns the checkpoints that have a manifest, unverified. A step's later attempt wins."""
    return {
        int(name.split("-")[1]): name
        for name in filter(_NAME.fullmatch, storage.names_in("checkpoints"))
        if storage.exists(f"checkpoints/{name}/{MANIFEST}")
    }


def seconds_between_checkpoints(seconds_to_save: float) -> float:
    """Returns the checkpoint interval, which is longer for a large adapter on a slow bucket."""
    return max(SECONDS_BETWEEN_CHECKPOINTS, seconds_to_save / _MAX_SHARE_OF_A_RUN)


def _name_of(step: int, attempt: int) -> str:
    return f"{_prefix(step)}attempt-{attempt:03}"


def _attempt_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def _prefix(step: int) -> str:
    return f"step-{step:07}-"
