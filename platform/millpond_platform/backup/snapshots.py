"""Copies a database at one moment. The copy is an SQLite file, whatever the original is.

Tables are read from the database itself, so this works at any revision, and migrates nothing.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, MetaData, Table, func, select, text

from millpond_platform.store.database import Database

_REVISION_TABLE = "alembic_version"
_ROWS_AT_ONCE = 1000


def open_file(file: Path) -> closing[Database]:
    return closing(Database(f"sqlite:///{file}"))


def tables_of(connection: Connection) -> dict[str, Table]:
    """Returns the tables with their present columns, each after those that it refers to."""
    (metadata := MetaData()).reflect(connection)
    return {one.name: one for one in metadata.sorted_tables if one.name != _REVISION_TABLE}


def take_snapshot(database: Database, file: Path) -> None:
    """Writes the copy to a new file. Neither kind of database holds up its writers meanwhile."""
    if database.is_local:
        with database.engine.connect() as source, closing(sqlite3.connect(file)) as target:
            original = source.connection.driver_connection
            assert isinstance(original, sqlite3.Connection)
            original.backup(target)  # in one step: a write between two would start it again
        return
    with _at_one_moment(database) as source, open_file(file) as copy:
        copy.upgrade(source.scalars(text(f"SELECT version_num FROM {_REVISION_TABLE}")).one())
        with copy.writing() as session:
            copy_rows(source, session.connection())


def copy_rows(source: Connection, target: Connection) -> None:
    """Fills the target's empty tables from those of a database at the same revision."""
    _lift_time_limits(target)
    originals = tables_of(source)
    for name, table in tables_of(target).items():
        if name not in originals:  # another program's
            continue
        query = select(originals[name]).order_by(*originals[name].primary_key)
        rows = source.execute(query.execution_options(yield_per=_ROWS_AT_ONCE))
        for some in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in some])
        if target.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(name, key.name)
            target.execute(select(func.setval(sequence, func.max(key))))


@contextmanager
def _at_one_moment(database: Database) -> Iterator[Connection]:
    with database.engine.connect() as connection:
        connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
        _lift_time_limits(connection)
        yield connection


def _lift_time_limits(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
            connection.execute(text(f"SET LOCAL {limit} = 0"))
