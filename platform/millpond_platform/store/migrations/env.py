"""Run by Alembic, inside the transaction that `Database.upgrade` has opened."""

from alembic import context

from millpond_platform.store.tables import Table

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Table.metadata,
    render_as_batch=True,  # SQLite alters a table by copying it
)
context.run_migrations()
