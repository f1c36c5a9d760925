"""The rows that an evaluation is to score, and those that it has."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    for name in ("rows_to_score", "rows_scored"):
        op.add_column("jobs", sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
