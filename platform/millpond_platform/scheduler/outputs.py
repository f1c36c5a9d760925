"""Lists a finished job's outputs and issues the receipt for them. It opens no weights."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from millpond_platform.common.documents import Ref, timestamp
from millpond_platform.common.errors import NotFoundError
from millpond_platform.common.hashes import canonical_json, sha256
from millpond_platform.common.units import dollars
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.offerings import runtime_hash
from millpond_platform.results.file_list import MODEL_FOLDER, MODEL_LIST, FileList
from millpond_platform.results.job import Output, OutputKind, QualificationEvidence, Receipt
from millpond_platform.results.result import Result, evaluations_of
from millpond_platform.runs.output_manifest import OutputManifest, StoredCheckpoint, StoredFile
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.lifecycle import billed_seconds
from millpond_platform.spec.plan import Plan
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import AttemptRow, JobDocumentsRow, Json, OutputRow
from millpond_platform.system.storage import Storage

RECEIPT_PATH = "receipt.json"  # the one output that is served from the database


class Artifact(NamedTuple):
    name: str
    kind: OutputKind
    file: StoredFile
    metadata: Json


def weight_artifacts(
    manifest: OutputManifest, planned: PlannedJob, result: Result, owner: str
) -> Iterator[Artifact]:
    """Yields the checkpoint and then the adapter, since clients take the last as the current."""
    plan = planned.plan
    if checkpoint := manifest.checkpoint:
        metadata = checkpoint_metadata(checkpoint, plan, owner)
        yield Artifact("checkpoint", "checkpoint", checkpoint.state, metadata)
    if manifest.adapter:
        is_best = result.published_step and result.published_step == result.best_step
        last = checkpoint.name if checkpoint else None
        metadata = {
            "checkpointId": (is_best and result.best_checkpoint) or last,
            "policyVersion": result.published_step or result.steps,
            "adapterSha256": result.adapter_sha256,
            "baseModel": planned.recipe.base_model.id,
            **({"baseJobId": plan.base_job} if plan.base_job else {}),
            **what_is_published(plan),
        }
        # The protocol has no kind for a whole model, and its app needs an adapter of every job.
        yield Artifact("adapter", "adapter", manifest.adapter, metadata)


def what_is_published(plan: Plan) -> Json:
    if plan.is_full:
        return {"parameterization": "full"}
    lora = plan.published.model_dump(mode="json", exclude={"dropout"})
    return lora | ({"rslora": True} if plan.publishes_rslora else {})


def checkpoint_metadata(checkpoint: StoredCheckpoint, plan: Plan, owner: str) -> Json:
    """Returns a checkpoint's metadata, which the approval of a recovery must repeat."""
    return {
        "checkpointId": checkpoint.name,
        "policyVersion": checkpoint.step,
        "ownerUserId": owner,
        "gpuCount": checkpoint.workers,
        "sourceInputManifestSha256": plan.sha256,
        "adapterSha256": checkpoint.adapter_sha256,
        "resumeSha256": checkpoint.manifest_sha256,
    }


def report_artifacts(storage: Storage, result: Result, worker: Json | None) -> Iterator[Artifact]:
    """Yields the metrics, the result and the evaluations, which it also writes."""

    def stored(name: str, kind: OutputKind, path: str, /, **metadata: Any) -> Artifact:
        return Artifact(name, kind, _file(path, storage.read(path)), metadata)

    yield stored("metrics", "metrics", "metrics.jsonl", steps=result.steps)
    losses = result.model_dump(include={"baseline_loss", "final_loss"})
    yield stored("result", "metrics", "result.json", **losses, **(worker or {}))
    for evaluation in evaluations_of(result):
        storage.write(path := f"evaluations/{evaluation.kind}.json", evaluation.to_json())
        summary = evaluation.model_dump(exclude={"format", "replies"}, exclude_none=True)
        yield stored(evaluation.kind, "evaluation", path, **summary)


def trace_artifacts(manifest: OutputManifest) -> Iterator[Artifact]:
    if manifest.trace:
        yield Artifact("trace", "trace", manifest.trace, {})


def issue_receipt(
    journal: Journal,
    documents: JobDocuments,
    attempts: Sequence[AttemptRow],
    artifacts: Sequence[Artifact],
    capability_hash: str,
    evidence: QualificationEvidence | None,
) -> None:
    """Stores the job's receipt, and a row for each output. The last output is the receipt."""
    job, provenance, now = journal.job, documents.spec.provenance, timestamp(journal.now)
    listed = {f"{job.id}:{artifact.name}": artifact for artifact in artifacts}
    receipt = Receipt(
        id=f"{job.id}:receipt",
        team_id=job.team,
        job_id=job.id,
        submission_hash=job.content_hash,
        manifest_hash=provenance.manifest_hash,
        recipe_hash=documents.planned.plan.sha256,
        capability_hash=capability_hash,
        runtime_release=Ref.of("millpond", runtime_hash()),
        inputs=list(provenance.inputs),
        outputs=[Ref.of(name, artifact.file.sha256) for name, artifact in listed.items()],
        spend_usd=dollars(job.spent),
        duration_seconds=round(billed_seconds(attempts), 3),
        cleanup_complete=all(attempt.is_clean for attempt in attempts),
        qualification=evidence,
        issued_at=now,
    ).model_dump()
    journal.session.get_one(JobDocumentsRow, job.id).receipt = receipt
    own = Artifact("receipt", "receipt", _file(RECEIPT_PATH, canonical_json(receipt)), {})
    listed[f"{job.id}:receipt:output"] = own
    for position, (output_id, (name, kind, file, metadata)) in enumerate(listed.items()):
        total = {"listedBytes": file.listed_bytes} if file.listed_bytes else {}
        output = Output(
            id=output_id,
            job_id=job.id,
            kind=kind,
            artifact_ref=f"/v1/millpond/jobs/{job.id}/outputs/{name}",
            content_hash=file.sha256,
            size_bytes=file.size,
            metadata=metadata | total | {"filename": file.path.rpartition("/")[2]},
            created_at=now,
        )
        journal.session.add(
            OutputRow(job_id=job.id, position=position, path=file.path, output=output.model_dump())
        )


def listed_file(storage: Storage, row: OutputRow, name: str) -> str:
    """Returns the path of a file that an output lists: one of a model's, or a checkpoint's."""
    if "listedBytes" in row.output["metadata"]:
        if not storage.exists(row.path):
            raise NotFoundError("content_deleted", f"{name:.200} is no longer stored.")
        if name in FileList.model_validate_json(storage.read(row.path)).files:
            folder = MODEL_FOLDER if row.path == MODEL_LIST else posixpath.dirname(row.path)
            return f"{folder}/{name}"
    raise NotFoundError("output_not_found", f"{row.output['id']} lists no file {name!r:.200}.")


def _file(path: str, content: bytes) -> StoredFile:
    return StoredFile(path=path, sha256=sha256(content), size=len(content))
