"""Sweeps, whose jobs share a cap, and the time that no cap covers."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sweep_id", sa.Text()))
    op.create_index("ix_jobs_sweep_id", "jobs", ["sweep_id"])
    op.add_column("attempts", sa.Column("spend_cap", sa.BigInteger()))
    op.create_table(
        "sweeps",
        sa.Column("number", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("id", "team", "user_id")),
        sa.Column("created_at", sa.Double(), nullable=False),
        *(
            sa.Column(name, sa.Text(), nullable=False)
            for name in ("name", "idempotency_key", "content_hash", "points")
        ),
        sa.Column("spend_cap", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_sweeps"),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
        sa.UniqueConstraint("team", "idempotency_key", name="uq_sweeps_team_idempotency_key"),
    )
    op.create_table(
        "uncovered",
        sa.Column("number", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("kind", "offering_id")),
        sa.Column("hourly_rate", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("started_at", "ended_at")),
        *(sa.Column(name, sa.Text()) for name in ("node_id", "group_id")),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_uncovered"),
    )
    for column in ("node_id", "is_open"):
        op.create_index(f"ix_uncovered_{column}", "uncovered", [column])
