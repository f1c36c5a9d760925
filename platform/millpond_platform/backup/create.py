"""Backs up a service without stopping it, or holding up any of its work.

It copies the database, and then the files that this copy refers to. If a job has begun or ended
an attempt meanwhile, or something was deleted, it does both again, and copies only what changed.
"""

import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from millpond_platform.backup.manifest import (
    DATABASE,
    MANIFEST,
    STORAGE,
    BackupError,
    CopyError,
    Manifest,
    explaining_faults,
    open_storage,
    privately,
    require_apart,
    transfer,
)
from millpond_platform.backup.mirror import Mirror
from millpond_platform.backup.references import read_references
from millpond_platform.backup.snapshots import open_file, take_snapshot
from millpond_platform.common.documents import timestamp
from millpond_platform.common.progress import Observer
from millpond_platform.store.database import Database
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.system.storage import Storage

_MAX_ROUNDS = 20


def back_up(settings: ServiceSettings, location: str, observer: Observer) -> Manifest:
    """Writes a backup into a new or empty folder, and leaves it empty if that fails."""
    storage = open_storage(settings.storage_location, "MILLPOND_STORAGE")
    backup = open_storage(location, location)
    require_apart(backup, storage)
    with closing(Database(settings.database)) as database, privately():
        if not database.revision():
            raise BackupError(
                f"No service has used the database {database.engine.url}. Set "
                "MILLPOND_HOME or MILLPOND_DATABASE_URL as it is set for the service."
            )
        with explaining_faults("No backup was made"):
            _claim(backup)
            try:
                return _write(database, storage, backup, observer)
            except BaseException:
                with suppress(OSError):
                    backup.remove(MANIFEST)
                    backup.remove(DATABASE)
                    backup.remove_folder(STORAGE)
                raise


def _claim(backup: Storage) -> None:
    path = backup.local_path
    if (path and path.is_file()) or {*backup.names_in("")} - {"lost+found"}:
        raise BackupError(f"{backup.location} is not empty. Give a new folder.")
    if path:
        path.mkdir(parents=True, exist_ok=True)


def _write(database: Database, storage: Storage, backup: Storage, observer: Observer) -> Manifest:
    mirror = Mirror(storage, backup.under(STORAGE), observer)
    for _ in range(_MAX_ROUNDS):
        with TemporaryDirectory(prefix="millpond-backup-") as scratch:
            observer.status("Copying the database")
            created_at = time.time()
            take_snapshot(database, file := Path(scratch, DATABASE))
            with open_file(file) as snapshot:
                revision, references = snapshot.revision(), read_references(snapshot)
            mirror.update(references)
            if not references.holds_in(read_references(database)):
                continue
            files, uploads = mirror.files, references.upload_hashes
            if uploads and not files:
                raise BackupError(
                    f"{storage.location} has none of the service's files. Set MILLPOND_STORAGE "
                    "as it is set for the service."
                )
            manifest = Manifest(
                created_at=timestamp(created_at),
                revision=revision or "",
                jobs=len(references.jobs),
                unfinished_jobs=len(references.unfinished),
                lost_uploads=[
                    name
                    for name, digest in uploads.items()
                    if name not in files or files[name].sha256 != digest
                ],
                database=transfer(Storage.at(scratch), DATABASE, backup),
                files=files,
            )
        backup.write(MANIFEST, manifest.to_json())
        return manifest
    raise CopyError(
        f"Jobs began, ended or were deleted during each of {_MAX_ROUNDS} tries to copy the "
        "service. Try again when it is less busy, or stop it first."
    )
