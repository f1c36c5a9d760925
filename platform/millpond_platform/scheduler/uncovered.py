"""Records the time that the operator pays for, and that no job's cap covers.

Each second of an autoscaled node is in one attempt or in one row here. An attempt's start and end
are recorded in its own transactions, and each tick extends or closes the rows that are open.
"""

from collections.abc import Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from millpond_platform.pricing.offerings import Inventory, Node
from millpond_platform.results.usage import UncoveredKind
from millpond_platform.store.tables import AttemptRow, IdleGroupRow, JobRow, UncoveredRow


def has_news(session: Session, inventory: Inventory) -> bool:
    """Whether `observe` has anything to write."""
    return bool(_open_rows(session) or _new_nodes(session, inventory))


def observe(session: Session, inventory: Inventory, now: float) -> None:
    """Extends what is still idle, and closes the rest at the time when it was last seen."""
    groups = list(session.scalars(select(IdleGroupRow)))
    for node in _new_nodes(session, inventory):
        is_held = any(group.node_id == node.id for group in groups)
        is_held |= bool(session.scalar(select(JobRow.id).filter_by(node_id=node.id).limit(1)))
        offering = next(one for one in inventory.offerings if one.pool == node.pool)
        booted = _row("boot", offering.id, offering.hourly_rate, node.launched_at, node.id)
        booted.ended_at, booted.is_open = node.launched_at if is_held else node.arrived_at, False
        session.add(booted)
        if not is_held:  # or it is from before there were such records
            _begin_idling(session, node.id, node.arrived_at, now)
    for row in _open_rows(session):
        is_alive = row.node_id in inventory.live_node_ids
        if is_alive and row.group_id in (None, *(group.id for group in groups)):
            row.ended_at = max(row.ended_at, now)
            continue
        row.is_open = False
        if is_alive:  # its warm workers have left
            _begin_idling(session, row.node_id, row.ended_at, now)


def attempt_started(session: Session, attempt: AttemptRow, node_id: str) -> None:
    """Ends the node's rows where the attempt's bill begins, which may be during the boot."""
    query = select(UncoveredRow).filter_by(node_id=node_id)
    if not _boot_of(session, node_id):  # a fixed machine may hold other groups too
        query = query.filter_by(group_id=attempt.group_id)
    at = attempt.started_at
    for row in session.scalars(query.where(or_(UncoveredRow.is_open, UncoveredRow.ended_at > at))):
        row.ended_at, row.is_open = max(row.started_at, at), False


def attempt_ended(session: Session, job: JobRow, attempt: AttemptRow) -> None:
    """Opens a row where the attempt's bill ends. Call it while the job still has its node."""
    at = attempt.heartbeat_at
    if session.get(IdleGroupRow, attempt.group_id):
        row = _row("warm", job.offering_id, attempt.hourly_rate, at, job.node_id)
        row.group_id = attempt.group_id
        session.add(row)
    else:
        _begin_idling(session, job.node_id, at, at)


def bill_waived(session: Session, job: JobRow, attempts: Sequence[AttemptRow]) -> None:
    for attempt in attempts:
        row = _row("waived", job.offering_id, attempt.hourly_rate, attempt.started_at, None)
        row.ended_at, row.is_open = attempt.heartbeat_at, False
        session.add(row)


def _begin_idling(session: Session, node_id: str | None, since: float, now: float) -> None:
    """Opens a row for an autoscaled node. A fixed machine costs the same with or without jobs."""
    if booted := _boot_of(session, node_id):
        row = _row("idle", booted.offering_id, booted.hourly_rate, since, node_id)
        row.ended_at = max(since, now)
        session.add(row)


def _row(
    kind: UncoveredKind, offering_id: str, hourly_rate: int, since: float, node_id: str | None
) -> UncoveredRow:
    return UncoveredRow(
        kind=kind,
        offering_id=offering_id,
        hourly_rate=hourly_rate,
        started_at=since,
        ended_at=since,
        node_id=node_id,
    )


def _boot_of(session: Session, node_id: str | None) -> UncoveredRow | None:
    """Every autoscaled node has such a row, even if a job paid for all of its boot."""
    return session.scalar(select(UncoveredRow).filter_by(node_id=node_id, kind="boot"))


def _open_rows(session: Session) -> list[UncoveredRow]:
    return list(session.scalars(select(UncoveredRow).filter_by(is_open=True)))


def _new_nodes(session: Session, inventory: Inventory) -> list[Node]:
    if not (nodes := [one for one in inventory.nodes if inventory.pools[one.pool].is_autoscaled]):
        return []
    ids = UncoveredRow.node_id.in_([node.id for node in nodes])
    known = set(session.scalars(select(UncoveredRow.node_id).filter_by(kind="boot").where(ids)))
    return [node for node in nodes if node.id not in known]
