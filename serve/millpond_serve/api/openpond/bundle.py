"""Verifies an OpenPond training bundle, and takes out its rows."""

import base64
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from millpond_platform.common.documents import UNLESS_USED, Document, Ref, VersionedRef, parse
from millpond_platform.common.errors import RequestError
from millpond_platform.common.hashes import canonical_hash, release_hash, sha256
from millpond_platform.common.parsing import parse_json
from millpond_platform.spec.methods import DISTILLING, SAMPLING
from millpond_platform.system.storage import Storage
from millpond_platform.wire.openpond.bundle import (
    ArtifactKind,
    ArtifactUpload,
    EncodedFile,
    EvaluationSource,
    ListedFile,
    Payload,
    QualificationSplit,
    RunManifest,
    Task,
    TrainSplit,
)
from millpond_platform.wire.openpond.submission import EvaluationRefs, PolicyRequest, Submission
from millpond_serve.api.openpond.bundled_graders import BundledGraders, graders_in
from millpond_serve.api.openpond.environment import (
    require_plain_environment,
    system_prompt_in,
    with_system_prompt,
)
from millpond_serve.api.openpond.reward_dataset import RewardContents, open_dataset
from millpond_serve.api.openpond.signals import SHOWN_A_REPLY, pairs_in, targets_in, with_target

TRAIN_FILE, EVALUATION_FILE = "dataset/train.json", "evaluation-source.json"
QUALIFICATION_FILE = "dataset/qualification.json"
_CODE = "invalid_bundle"
ON_PAIRS = ("dpo", "kto", "reward_model")
_FILES = "payload.resolvedBundle.files"


class Contents(Document):
    """What a submission must agree with, and how many rows of each split have a target."""

    manifest: RunManifest
    taskset: VersionedRef
    evaluation: EvaluationRefs | None
    rows: dict[str, int]
    held_out_without_target: int
    grading: Annotated[BundledGraders | None, UNLESS_USED] = None
    has_prompts: Annotated[bool, UNLESS_USED] = False  # it was read for a method that samples
    is_qualification: Annotated[bool, UNLESS_USED] = False
    # Where the bundle's recipe learns from preferences, the rows are its signals' pairs.
    has_pairs: Annotated[bool, UNLESS_USED] = False
    frozen_tasks: Annotated[int, UNLESS_USED] = 0
    notes: Annotated[tuple[str, ...], UNLESS_USED] = ()


class Stored(NamedTuple):
    kind: ArtifactKind
    idempotency_key: str
    content_hash: str
    source_manifest: Ref
    contents: Contents | RewardContents


def split_path(manifest_hash: str, split: str, content_hash: str | None = None) -> str:
    """Returns where a split's rows are stored.

    A bundle's manifest covers every file. A reward model's groups need their own hash as well.
    """
    return f"bundles/{manifest_hash}/{'-'.join(filter(None, [content_hash, split]))}.jsonl"


def verify_and_store(body: Path, location: str, _scratch: Path) -> Stored:
    """Stores an upload's rows, and describes it. It runs in the sandbox."""
    upload = parse(ArtifactUpload, parse_json(body.read_bytes()))
    manifest, is_bundle = upload.source_manifest, upload.kind == "portable_training_bundle"
    contents, splits = (open_bundle if is_bundle else open_dataset)(upload.payload, manifest)
    for split, rows in splits.items():
        path = split_path(manifest.content_hash, split, None if is_bundle else upload.content_hash)
        Storage.at(location).write(path, rows)
    return Stored(upload.kind, upload.idempotency_key, upload.content_hash, manifest, contents)


def open_bundle(raw: Any, source_manifest: Ref) -> tuple[Contents, dict[str, bytes]]:
    """Verifies a bundle. Each split comes as JSON Lines, in which line n is its file's task n."""
    payload = parse(Payload, raw, "payload", _CODE)
    _verify_manifests(payload, raw, source_manifest)
    files = _verified_files(payload.resolved_bundle.files, payload.resolved_bundle.manifest.files)
    train = _qualification_task(files) if payload.execution_mode else _training_tasks(files)
    held_out, evaluation = _held_out(files.get(EVALUATION_FILE), payload)
    _verify_isolation(train, held_out)

    method = payload.recipe.get("method")
    if has_prompts := method in SAMPLING:
        require_plain_environment(files, payload.manifest)
    system = system_prompt_in(files) if has_prompts else ""
    notes: tuple[str, ...] = ()
    if method in DISTILLING:
        targets, notes = targets_in(files, {task.id for task in (*train, *held_out)}, method)
        train, held_out = (
            [with_target(one, targets) for one in side] for side in (train, held_out)
        )
    needs_targets = not has_prompts or method in SHOWN_A_REPLY

    def line(task: Task, split: str) -> str:
        is_kept = task.split == split and (
            split == "train" or not needs_targets or _has_target(task)
        )
        return json.dumps(with_system_prompt(task.wire(), system)) if is_kept else ""

    def lines(tasks: list[Task], split: str) -> list[str]:
        return [line(task, split) for task in tasks]

    if has_pairs := method in ON_PAIRS:
        splits, notes = pairs_in(files, {task.id: task.split for task in (*train, *held_out)})
    else:
        splits = {"train": lines(train, "train")}
        splits |= {split: lines(held_out, split) for split in ("validation", "frozen_eval")}
    contents = Contents(
        manifest=payload.manifest,
        taskset=payload.source_taskset,
        evaluation=evaluation,
        rows={split: sum(map(bool, rows)) for split, rows in splits.items()},
        held_out_without_target=0
        if has_pairs or not needs_targets
        else sum(not _has_target(one) for one in held_out),
        grading=graders_in(files, [task.wire() for task in (*train, *held_out)]),
        has_prompts=has_prompts,
        is_qualification=bool(payload.execution_mode),
        has_pairs=has_pairs,
        frozen_tasks=sum(task.split == "frozen_eval" for task in held_out),
        notes=notes,
    )
    return contents, {split: "\n".join(rows).encode() for split, rows in splits.items()}


def verify_submission(contents: Contents, submission: Submission, job: PolicyRequest) -> None:
    source, manifest, model = submission.source, contents.manifest, contents.manifest.model
    pins = [model.source, model.revision, model.tokenizer_revision, model.chat_template_hash]
    release = source.taskset_release
    require_as_staged(
        ("source.harnessRelease", source.harness_release, manifest.harness_release),
        ("source.dataset", source.dataset, manifest.dataset_release),
        ("source.evidenceSets", source.evidence_sets, manifest.evidence_sets),
        ("source.taskset", source.taskset, contents.taskset),
        ("source.tasksetRelease.id", release.id, contents.taskset.id),
        ("source.tasksetRelease.contentHash", release.content_hash, contents.taskset.content_hash),
        ("source.evaluation", source.evaluation or contents.evaluation, contents.evaluation),
        ("job.executionMode", bool(job.execution_mode), contents.is_qualification),
        ("job.baseModel", list(job.base_model.pins().values()), pins),
        ("job.recipe", release_hash(job.recipe.wire()), manifest.recipe.config_hash),
        (
            "approval.approvalHash",
            submission.approval.approval_hash,
            manifest.approval.approval_hash,
        ),
    )


def require_as_staged(*fields: tuple[str, object, object]) -> None:
    for field, given, staged in fields:
        if given != staged:
            message = f"{field} differs from the staged bundle's. Build both from the same run."
            raise RequestError("bundle_mismatch", message, field)


def _fault(field: str, rule: str) -> RequestError:
    return RequestError(_CODE, f"{field} {rule}.", field)


def _verify_manifests(payload: Payload, raw: Any, source_manifest: Ref) -> None:
    run, bundle = payload.manifest, payload.resolved_bundle.manifest

    def own_hash(manifest: dict[str, Any]) -> str:
        return release_hash({key: item for key, item in manifest.items() if key != "contentHash"})

    in_bundle = "payload.resolvedBundle.manifest"
    evidence = bundle.evidence_set_release
    for field, given, due in [
        ("payload.manifest.contentHash", run.content_hash, own_hash(raw["manifest"])),
        (
            f"{in_bundle}.contentHash",
            bundle.content_hash,
            own_hash(raw["resolvedBundle"]["manifest"]),
        ),
        ("sourceManifest.id", source_manifest.id, run.id),
        ("sourceManifest.contentHash", source_manifest.content_hash, run.content_hash),
        ("payload.manifest.resolvedBundleHash", run.resolved_bundle_hash, bundle.content_hash),
        (
            "payload.manifest.recipe.configHash",
            run.recipe.config_hash,
            release_hash(payload.recipe),
        ),
        (f"{in_bundle}.harnessRelease", bundle.harness_release.wire(), run.harness_release.wire()),
        (f"{in_bundle}.datasetRelease", bundle.dataset_release.wire(), run.dataset_release.wire()),
    ]:
        if given != due:
            raise _fault(field, f"should be {json.dumps(due)}. Build the bundle again")
    if evidence and evidence not in run.evidence_sets:
        raise _fault(f"{in_bundle}.evidenceSetRelease", "is not one of the run manifest's")


def _verified_files(files: list[EncodedFile], inventory: list[ListedFile]) -> dict[str, bytes]:
    listed = {entry.path: (entry.sha256, entry.size_bytes) for entry in inventory}
    if len(listed) < len(inventory):
        raise _fault("payload.resolvedBundle.manifest.files", "lists a path twice. List it once")
    contents = {}
    for index, file in enumerate(files):
        at, name = f"{_FILES}.{index}", f"{file.path!r:.200}"
        contents[file.path] = _decoded(file, at)
        if listed.pop(file.path, None) != (file.sha256, file.size_bytes):
            raise _fault(at, f"({name}) comes twice, or is not as the manifest lists it")
    for path in listed:
        raise _fault(_FILES, f"lacks {path!r:.200}, which the manifest lists. Add it")
    return contents


def _decoded(file: EncodedFile, at: str) -> bytes:
    path = file.path
    if (
        {"", ".", ".."} & {*path.split("/")}
        or {*"\\\0"} & {*path}
        or path == "bundle-manifest.json"
    ):
        raise _fault(f"{at}.path", f"may not be {path!r:.200}. Give a plain relative path")
    try:
        content = base64.b64decode(file.content, validate=True)
    except ValueError:
        content = None
    if content is None or base64.b64encode(content).decode() != file.content:
        raise _fault(f"{at}.content", "is not canonical base64. Pad it, and break no lines")
    if (sha256(content), len(content)) != (file.sha256, file.size_bytes):
        raise _fault(f"{at}.content", "does not match its sha256 and sizeBytes. Build it again")
    return content


def _held_out(content: bytes | None, payload: Payload) -> tuple[list[Task], EvaluationRefs | None]:
    if content is None:
        if payload.validation_tasks:
            raise _fault("payload.validationTasks", f"needs an {EVALUATION_FILE} among the files")
        return [], None
    raw = parse_json(content, EVALUATION_FILE)
    source = parse(EvaluationSource, raw, EVALUATION_FILE, _CODE)
    if payload.validation_tasks not in (None, raw["tasks"]):
        raise _fault("payload.validationTasks", f"differs from the tasks of {EVALUATION_FILE}")
    for index, asset in enumerate(source.assets):
        _decoded(asset, f"{EVALUATION_FILE}.assets.{index}")
    digest = canonical_hash(source.wire())
    dataset = {"id": f"training-evaluation-{digest[:32]}", "contentHash": digest}
    refs = EvaluationRefs.model_validate({"taskset": source.taskset, "dataset": dataset})
    return source.tasks, refs


def _training_tasks(files: dict[str, bytes]) -> list[Task]:
    if QUALIFICATION_FILE in files:
        raise _fault("payload.executionMode", f"must be qualification, with {QUALIFICATION_FILE}")
    if TRAIN_FILE not in files:
        raise _fault(_FILES, f"has no {TRAIN_FILE}. Put the rows inline, or upload them as a file")
    return parse(TrainSplit, parse_json(files[TRAIN_FILE], TRAIN_FILE), TRAIN_FILE, _CODE).tasks


def _qualification_task(files: dict[str, bytes]) -> list[Task]:
    path = QUALIFICATION_FILE
    if path not in files or files.keys() & {TRAIN_FILE, EVALUATION_FILE}:
        rule = f"must have {path} for a qualification, and no {TRAIN_FILE} or {EVALUATION_FILE}"
        raise _fault(_FILES, rule)
    chosen = parse(QualificationSplit, parse_json(files[path], path), path, _CODE)
    [task] = chosen.tasks
    if task.id != chosen.selected_task_id:
        raise _fault(f"{path}.selectedTaskId", f"should be its task's id, {task.id!r:.240}")
    return [task.model_copy(update={"split": "train"})]  # of any split, since nothing is trained


def _verify_isolation(train: list[Task], held_out: list[Task]) -> None:
    ids = Counter(task.id for task in (*train, *held_out))
    trained_clusters = {task.cluster_key for task in train}
    for file, tasks in ((TRAIN_FILE, train), (EVALUATION_FILE, held_out)):
        for index, task in enumerate(tasks):
            at, is_trained = f"{file}.tasks.{index}", tasks is train
            if (task.split == "train") != is_trained:
                raise _fault(f"{at}.split", f"is {task.split}. Move the row to the other file")
            if ids[task.id] > 1:
                raise _fault(f"{at}.id", f"is {task.id!r:.80}, as is another row's. Change one")
            if not is_trained and task.cluster_key in trained_clusters:
                rule = f"is {task.cluster_key!r:.80}, as is a training row's. Keep it on one side"
                raise _fault(f"{at}.clusterKey", rule)


def _has_target(task: Task) -> bool:
    """Tells whether a row has an expected output. Without one, there is no loss to measure."""
    match task.model_extra:
        case {"metadata": {"admission": {"supervisedTarget": target}}} if target:
            return True
        case {"input": {"messages": [*_, {"role": "assistant"}]}}:
            return True
        case fields:
            return bool(fields and fields.get("expectedOutput"))
