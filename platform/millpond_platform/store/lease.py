"""Lets one reconciler write at a time. One that was frozen and replaced cannot write again."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from millpond_platform.common.errors import InputError
from millpond_platform.store.database import Database
from millpond_platform.store.tables import Json, LeaseRow

SECONDS = 15
_NAME = "reconciler"


class LeaseLostError(Exception):
    """Another reconciler now holds the lease."""


class Lease:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._holder = secrets.token_hex(8)
        self._published: Json | None = None

    def take(self, now: float) -> bool:
        """Takes or renews the lease. It is written only once a third of its time has passed."""
        with self._database.reading() as session:
            seen = read_lease(session)
        if seen and seen.holder == self._holder and seen.expires_at - now > SECONDS * 2 / 3:
            return True
        if seen and seen.holder != self._holder and seen.expires_at > now:
            return False
        with suppress(IntegrityError), self._database.writing() as session:
            if not (row := read_lease(session, lock=True)):
                session.add(row := LeaseRow(name=_NAME, holder=self._holder, expires_at=0))
            if row.holder != self._holder:
                if row.expires_at > now:
                    return False
                row.holder, row.stock, self._published = self._holder, None, None
            row.expires_at = now + SECONDS
            return True
        return False  # another has added the first row meanwhile

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._database.writing() as session:
            row = read_lease(session, lock=True)
            if row is None or row.holder != self._holder:
                raise LeaseLostError
            yield session

    def publish(self, inventory: Json) -> None:
        """Stores the inventory for the replicas, which never ask Ray themselves."""
        if inventory != self._published:
            with self.writing() as session:
                session.get_one(LeaseRow, _NAME).stock = inventory
            self._published = inventory

    def release(self) -> None:
        with suppress(LeaseLostError), self.writing() as session:
            session.get_one(LeaseRow, _NAME).expires_at = 0


def read_lease(session: Session, *, lock: bool = False) -> LeaseRow | None:
    return session.get(LeaseRow, _NAME, with_for_update=lock or None)


@contextmanager
def only_service(home: Path) -> Iterator[None]:
    """Keeps any other service, or a restore, out of the home folder."""
    try:
        with FileLock(home / "serve.lock", blocking=False):
            yield
    except Timeout:
        message = f"Another service is using {home}. Stop it, or set another MILLPOND_HOME."
        raise InputError(message) from None
