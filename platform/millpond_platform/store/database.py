"""Opens SQLite or PostgreSQL, brings its tables up to date, and hands out transactions."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Executable, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from millpond_platform.common.errors import InputError, ServiceError
from millpond_platform.store.deleted_teams import refuse_if_deleted
from millpond_platform.store.tables import Owned
from millpond_platform.system.bucket import impatiently
from millpond_platform.system.settings import make_private_database

CONNECT_SECONDS = 10
IDLE_TRANSACTION_SECONDS = 15  # then PostgreSQL ends it, and frees the locks of a frozen process
LOCK_SECONDS = 20  # longer, so that a request can wait for those locks
STATEMENT_SECONDS = 30
_TIMED_OUT = ("25P03", "55P03", "57014")  # PostgreSQL's codes for the last three
_MIGRATION_LOCK = 0x6D696C6C
_CONNECTIONS = 10
_MORE_READERS = 40
_MAX_REBUILT_BYTES = 64 << 20  # since a rebuild keeps every other writer waiting
_ERASING_SECONDS = 2

event.listen(Owned, "before_insert", refuse_if_deleted, propagate=True)


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _engine(url)
        # A pool of its own, so that writers who wait for a lock cannot use up the readers'.
        self._reader = _engine(url, isolation_level="AUTOCOMMIT", max_overflow=_MORE_READERS)
        self.is_local = self.engine.name == "sqlite"

    def close(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    def rows(self, query: Executable, **values: Any) -> Sequence[Any]:
        with self._reader.connect() as connection:
            return connection.execute(query, values).all()

    def reading(self) -> Session:
        return Session(self._reader, autoflush=False)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """Opens a transaction. SQLite has one writer; in PostgreSQL, lock the rows you read."""
        session = Session(self.engine, expire_on_commit=False)
        try:
            with session, session.begin(), impatiently():  # others wait for its locks
                if self.is_local:
                    session.execute(text("BEGIN IMMEDIATE"))
                yield session
        except DBAPIError as error:
            if _has_timed_out(error):
                raise ServiceError(
                    "The database is busy: a transaction has taken too long. Try again."
                ) from error
            raise

    def erase_remnants(self) -> bool:
        """Takes deleted rows' bytes out of SQLite's files. It returns False if they are too busy.

        secure_delete zeroes a deleted row, but not its copies in the log or in a page that split.
        """
        if not self.is_local:
            return True
        file = Path(str(self.engine.url.database))
        with closing(sqlite3.connect(file, timeout=_ERASING_SECONDS)) as connection:
            try:
                if file.stat().st_size <= _MAX_REBUILT_BYTES:
                    connection.execute("VACUUM")
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            except sqlite3.OperationalError:
                return False

    def upgrade(self, to: str = "head") -> None:
        """Runs any pending migrations. Several processes may call this at once."""
        if self.revision() == known_revisions()[0]:  # so that starting needs no lock
            return
        with self._explaining_faults(), self.writing() as session:
            if self.engine.name == "postgresql":
                session.execute(text("SET LOCAL statement_timeout = 0"))
                session.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            command.upgrade(_alembic_config(session.connection()), to)

    def revision(self) -> str | None:
        """Returns the last migration that has run, and refuses one that this release lacks."""
        with self._explaining_faults(), self._reader.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
            if found and found not in known_revisions():
                raise CommandError(f"its revision is {found}")
            return found

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except CommandError as error:
            raise ServiceError(
                f"The database {self.engine.url} is from a newer Millpond ({error}). Upgrade this."
            ) from None
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            raise ServiceError(
                f"Cannot use the database {self.engine.url} ({cause}). Fix that, or change "
                "MILLPOND_DATABASE_URL."
            ) from None


@cache
def known_revisions() -> list[str]:
    """Returns the ids of this release's migrations, the newest first."""
    scripts = ScriptDirectory.from_config(_alembic_config(None))
    return [one.revision for one in scripts.walk_revisions()]


def _alembic_config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


def _engine(address: str, **options: Any) -> Engine:
    options |= {"pool_size": _CONNECTIONS, "hide_parameters": True}
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = URL.create("unreadable")
    if url.get_backend_name() in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
        timeouts = {  # the client's own, for when the database's machine is unreachable
            "connect_timeout": CONNECT_SECONDS,
            "keepalives_idle": CONNECT_SECONDS,
            "keepalives_interval": CONNECT_SECONDS,
            "tcp_user_timeout": STATEMENT_SECONDS * 1000,
        }
        limits = {name: value for name, value in timeouts.items() if name not in url.query}
        engine = create_engine(url, pool_pre_ping=True, connect_args=limits, **options)
        event.listen(engine, "connect", _tune_postgres, insert=True)
        return engine
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError(
            "MILLPOND_DATABASE_URL names no database that Millpond can use. Write it as "
            "sqlite:////path/to/file.db or postgresql://user:password@host/name."
        )
    try:
        make_private_database(Path(str(url.database)))
    except OSError as error:
        raise ServiceError(
            f"Cannot make the database: {error}. Change MILLPOND_HOME or MILLPOND_DATABASE_URL."
        ) from None
    engine = create_engine(url, connect_args={"timeout": LOCK_SECONDS}, **options)
    event.listen(engine, "connect", _tune_sqlite)
    return engine


def _has_timed_out(error: DBAPIError) -> bool:
    is_busy = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    return is_busy or getattr(error.orig, "sqlstate", None) in _TIMED_OUT


def _tune_postgres(connection: Any, _: Any) -> None:
    connection.execute(
        f"SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_SECONDS}s';"
        f"SET lock_timeout = '{LOCK_SECONDS}s'; SET statement_timeout = '{STATEMENT_SECONDS}s'"
    )
    connection.commit()


def _tune_sqlite(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # so that reads never wait for a write
    connection.execute("PRAGMA foreign_keys=ON")
    connection.execute("PRAGMA secure_delete=ON")
