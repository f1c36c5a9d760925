"""Fetches a job's outputs, and puts them in place only once every hash has been verified."""

import filecmp
import hashlib
import tarfile
import tempfile
from pathlib import Path

from millpond.connection import Connection
from millpond_platform.contracts.canonical import canonical_hash
from millpond_platform.contracts.job import Output, Outputs
from millpond_platform.errors import FolderError, ServiceError
from millpond_platform.runs.lineage import ARCHIVE

_WANTED = (ARCHIVE, "metrics.jsonl", "result.json")


def download_outputs(connection: Connection, listed: Outputs, out: Path) -> list[Path]:
    _verify_receipt(listed)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=out) as name:
            staging = Path(name)
            for output in listed.outputs:
                if (filename := output.metadata.get("filename")) in _WANTED:
                    _fetch(connection, output, staging / str(filename))
            if (archive := staging / ARCHIVE).exists():
                with tarfile.open(archive) as opened:
                    opened.extractall(staging, filter="data")
                archive.unlink()
            return _move_in(staging, out)
    except OSError as error:
        raise FolderError(f"Cannot write in {out}: {error.strerror}. Change --out.") from None


def _verify_receipt(listed: Outputs) -> None:
    assert listed.receipt
    vouched = {ref.content_hash for ref in listed.receipt.outputs}
    vouched.add(canonical_hash(listed.receipt.model_dump()))
    if {output.content_hash for output in listed.outputs} != vouched:
        raise ServiceError("The job's outputs are not those in its receipt. Tell the operator.")


def _fetch(connection: Connection, output: Output, path: Path) -> None:
    digest = hashlib.sha256()
    with connection.stream("GET", output.artifact_ref) as response, path.open("wb") as file:
        for piece in response.iter_bytes():
            digest.update(piece)
            file.write(piece)
    if digest.hexdigest() != output.content_hash:
        raise ServiceError(
            f"{path.name} does not have the hash in the job's receipt, so nothing was saved. Try "
            "again; if it recurs, the stored copy is damaged."
        )


def _move_in(staging: Path, out: Path) -> list[Path]:
    files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    for file in files:
        if (out / file).exists() and not filecmp.cmp(staging / file, out / file, shallow=False):
            raise FolderError(f"{out} already holds another {file}. Give --out a new folder.")
    placed = sorted(out / path.name for path in staging.iterdir())
    for file in files:
        (out / file).parent.mkdir(exist_ok=True)
        (staging / file).replace(out / file)
    return placed
