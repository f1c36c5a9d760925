"""Verifies a backup, and restores it into an empty database and an empty storage.

The rows come last, in one transaction, so a service never sees a part of a restore.
"""

import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, delete, select, update

from millpond_platform.backup.manifest import (
    DATABASE,
    STORAGE,
    BackupError,
    Content,
    Manifest,
    damaged,
    explaining_faults,
    for_each,
    open_storage,
    privately,
    read_manifest,
    require_apart,
    transfer,
)
from millpond_platform.backup.snapshots import copy_rows, open_file, tables_of
from millpond_platform.common.errors import InputError
from millpond_platform.common.progress import Observer
from millpond_platform.store.database import Database, known_revisions
from millpond_platform.store.lease import only_service
from millpond_platform.store.tables import (
    AttemptRow,
    IdleGroupRow,
    LeaseRow,
    PlanRow,
    SignInRow,
    Table,
)
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.system.storage import Storage

_UNDER_WAY = "restoring"  # a file in the storage, which lets an interrupted restore be run again
# What was true only of the running service, and the cached plans, whose tokens may have gone.
_NOT_RESTORED = (LeaseRow, IdleGroupRow, SignInRow, PlanRow)


def verify(location: str, observer: Observer) -> Manifest:
    """Reads every file of a backup, and compares it with the manifest."""
    backup = open_storage(location, location)
    with explaining_faults("The backup could not be read"):
        manifest = read_manifest(backup)
        _read_through(backup, manifest, observer)
    return manifest


def restore(settings: ServiceSettings, location: str, observer: Observer) -> Manifest:
    backup = open_storage(location, location)
    storage = open_storage(settings.storage_location, "MILLPOND_STORAGE")
    require_apart(backup, storage)
    with explaining_faults("The restore is not complete"), privately(), only_service(settings.home):
        manifest = read_manifest(backup)
        with closing(Database(settings.database)) as database, TemporaryDirectory() as scratch:
            database.revision()  # says why, if it cannot be used
            with database.engine.connect() as connection:
                _require_empty_database(connection)
            _require_empty_storage(storage, manifest)
            _read_through(backup, manifest, observer)
            _copy_checked(backup, {DATABASE: manifest.database}, Storage.at(scratch), observer)
            with open_file(Path(scratch, DATABASE)) as snapshot:
                _prepare(snapshot)
                storage.write(_UNDER_WAY, manifest.database.sha256.encode())
                _copy_checked(backup.under(STORAGE), manifest.files, storage, observer)
                observer.status("Restoring the database")
                database.upgrade()
                with snapshot.engine.connect() as source, database.writing() as session:
                    _require_empty_database(session.connection())
                    copy_rows(source, session.connection())
            storage.remove(_UNDER_WAY)
    return manifest


def _read_through(backup: Storage, manifest: Manifest, observer: Observer) -> None:
    if manifest.revision not in known_revisions():
        raise BackupError(f"{backup.location} is from a newer Millpond. Upgrade this one.")
    files = {f"{STORAGE}/{name}": content for name, content in manifest.files.items()}
    _copy_checked(backup, {DATABASE: manifest.database} | files, None, observer)


def _copy_checked(
    source: Storage, files: dict[str, Content], target: Storage | None, observer: Observer
) -> None:
    def copy(name: str) -> None:
        try:
            if transfer(source, name, target) != files[name]:
                raise damaged(source, f"{name} has changed")
        except FileNotFoundError:
            if source.exists(name):
                raise
            raise damaged(source, f"{name} is missing") from None

    for_each(files, copy, "Restoring" if target else "Verifying", observer)


def _require_empty_database(connection: Connection) -> None:
    tables, url = tables_of(connection), connection.engine.url
    if (leases := tables.get(LeaseRow.__tablename__)) is not None and connection.scalar(
        select(leases.c.name).where(leases.c.expires_at > time.time())
    ):
        raise InputError(f"A service is using the database {url}. Stop it first.")
    for name in sorted(tables.keys() & Table.metadata.tables.keys()):
        if connection.execute(select(tables[name]).limit(1)).first():
            raise InputError(
                f"The database {url} is not empty, and a restore overwrites nothing. Move it "
                "away, or set a new MILLPOND_HOME or MILLPOND_DATABASE_URL."
            )


def _require_empty_storage(storage: Storage, manifest: Manifest) -> None:
    if storage.exists(_UNDER_WAY) and storage.read(_UNDER_WAY).decode() == manifest.database.sha256:
        return
    if storage.names_in("teams"):
        raise InputError(
            f"The storage {storage.location} is not empty, and a restore overwrites nothing. Move "
            "it away, or set a new MILLPOND_STORAGE."
        )


def _prepare(snapshot: Database) -> None:
    """Brings the copy up to date, and makes it that of a service whose Ray has gone."""
    snapshot.upgrade()
    with snapshot.writing() as session:
        for table in _NOT_RESTORED:
            session.execute(delete(table))
        # On the same Ray, the attempt would be billed for all that it did after the backup.
        session.execute(update(AttemptRow).filter_by(outcome=None).values(ray_session="restored"))
