"""Teams' settings, what is left of deleted jobs, and the storage that each job takes."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("files", sa.Column("released_at", sa.Double()))
    for name in ("deleted_at", "model_deleted_at"):
        op.add_column("jobs", sa.Column(name, sa.Double()))
    for name in ("reserved_bytes", "stored_bytes", "model_bytes"):
        op.add_column("jobs", sa.Column(name, sa.BigInteger()))
    op.create_table(
        "teams",
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("retention_days", sa.Integer()),
        sa.Column("retention_since", sa.Double()),
        sa.Column("quota_bytes", sa.BigInteger()),
        sa.Column("deleting_since", sa.Double()),
        sa.Column("deleted_at", sa.Double()),
        sa.PrimaryKeyConstraint("team", name="pk_teams"),
    )
