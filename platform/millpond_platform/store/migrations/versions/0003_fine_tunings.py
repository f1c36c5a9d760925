"""What a request in OpenAI's shape says beside its job: suffix, metadata, and what a retry is."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "fine_tunings",
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=False),
        sa.Column("request_hash", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("suffix", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("team", "idempotency_key", name="pk_fine_tunings"),
    )
    op.create_index("ix_fine_tunings_team_request_hash", "fine_tunings", ["team", "request_hash"])
