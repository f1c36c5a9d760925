"""Jobs get nodes, offerings to fall back on, and recovery. Each attempt gets its own rate."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    kind: Any
    for table, name, kind in [
        ("jobs", "node_id", sa.Text()),
        ("jobs", "pinned_node_id", sa.Text()),
        ("jobs", "deadline_at", sa.Double()),
        ("jobs", "recovery", sa.Text()),
        ("job_documents", "choices", sa.Text()),
        ("attempts", "worker", sa.Text()),
    ]:
        op.add_column(table, sa.Column(name, kind, nullable=True))
    for name, kind in [("hourly_rate", sa.BigInteger()), ("boot_seconds", sa.Double())]:
        op.add_column("attempts", sa.Column(name, kind, nullable=False, server_default="0"))
    op.execute("UPDATE attempts SET hourly_rate = (SELECT hourly_rate FROM jobs WHERE id = job_id)")
    op.execute("UPDATE leases SET stock = NULL")
