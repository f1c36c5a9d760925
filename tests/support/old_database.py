"""Takes a database back to an earlier revision, with its rows, so that a test can upgrade it."""

from sqlalchemy import text


def _dropped(table, *columns):
    return [f"ALTER TABLE {table} DROP COLUMN {column}" for column in columns]


UNDO = {
    "0013": [
        *_dropped("jobs", "deleted_at", "model_deleted_at"),
        *_dropped("jobs", "reserved_bytes", "stored_bytes", "model_bytes"),
        *_dropped("files", "released_at"),
        "DROP TABLE teams",
    ],
    "0012": [
        *(f"DROP TABLE {table}" for table in ("sweeps", "uncovered")),
        "DROP INDEX ix_jobs_sweep_id",
        *_dropped("jobs", "sweep_id"),
        *_dropped("attempts", "spend_cap"),
    ],
    "0011": _dropped("jobs", "rows_to_score", "rows_scored"),
    "0010": _dropped("keys", "expires_at"),
    "0009": [*_dropped("attempts", "warm_group_id", "turn"), "DROP TABLE idle_groups"],
    "0008": _dropped("attempts", "progress"),
    "0007": _dropped("jobs", "qualify_groups", "steps_skipped"),
    "0006": _dropped("jobs", "method", "parameterization", "kind"),
    "0005": _dropped("job_documents", "spec"),
    "0004": [
        *(f"DROP TABLE {table}" for table in ("uploads", "deletions", "sign_ins")),
        "DROP INDEX ix_files_expires_at",
        *_dropped("files", "expires_at"),
        *_dropped("jobs", "data_deleted_at"),
    ],
}


def take_back(database, revision):
    with database.writing() as session:
        for later in (one for one in UNDO if one > revision):
            for statement in UNDO[later]:
                session.execute(text(statement))
        session.execute(text("UPDATE alembic_version SET version_num = :to"), {"to": revision})
