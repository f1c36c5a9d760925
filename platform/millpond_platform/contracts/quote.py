"""Millpond's own replies about cost, for what the protocol's strict estimate has no room for."""

from millpond_platform.contracts.common import Document
from millpond_platform.contracts.estimate import Estimate


class QuotedOffering(Document):
    availability_id: str
    gpu_type: str
    gpu_count: int
    hourly_usd: float
    fits: bool
    is_pick: bool
    peak_memory_bytes: int | None
    seconds: float | None
    wait_seconds: float | None
    usd: float | None
    reason: str | None  # why it cannot be the pick


class Quote(Document):
    estimate: Estimate
    tokens: int  # over all steps, before sharing
    trained_tokens: int
    computed_tokens: int  # after sharing
    offerings: list[QuotedOffering]
    notes: list[str]


class JobSpend(Document):
    job_id: str
    name: str
    state: str
    spend_usd: float


class UserSpend(Document):
    user_id: str
    spend_usd: float
    jobs: list[JobSpend]


class TeamSpend(Document):
    team_id: str
    spend_usd: float
    balance_usd: float | None  # None for a team with no limit
    held_usd: float
    users: list[UserSpend]


class Usage(Document):
    teams: list[TeamSpend]


class Identity(Document):
    team_id: str
    user_id: str
