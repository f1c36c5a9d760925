"""Opens SQLite or PostgreSQL, brings its tables up to date, and hands out transactions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Executable, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from millpond_platform.errors import InputError, ServiceError

_MIGRATION_LOCK = 0x6D696C6C
_BUSY_SECONDS = 30
_CONNECTIONS = 10
_MORE_READERS = 40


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
        """One transaction. SQLite has one writer; under PostgreSQL, lock the rows that you read."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            if self.is_local:
                session.execute(text("BEGIN IMMEDIATE"))
            yield session

    def upgrade(self) -> None:
        """Safe to call from several processes at once."""
        try:
            with self.writing() as session:
                if self.engine.name == "postgresql":
                    session.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
                command.upgrade(migrations(session.connection()), "head")
        except CommandError as error:
            raise ServiceError(
                f"The database {self.engine.url} is from a newer Millpond ({error}). Upgrade this."
            ) from None
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            raise ServiceError(
                f"Cannot use the database {self.engine.url} ({cause}). Put that right, or change "
                "MILLPOND_DATABASE_URL."
            ) from None


def migrations(connection: Connection) -> Config:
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
        return create_engine(url, pool_pre_ping=True, **options)
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError(
            "MILLPOND_DATABASE_URL names no database that Millpond can use. Write it as "
            "sqlite:////path/to/file.db or postgresql://user:password@host/name."
        )
    try:
        Path(str(url.database)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ServiceError(f"Cannot make the database's folder: {error}. Change it.") from None
    engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, **options)
    event.listen(engine, "connect", _tune_sqlite)
    return engine


def _tune_sqlite(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # so that reads never wait for a write
    connection.execute("PRAGMA foreign_keys=ON")
