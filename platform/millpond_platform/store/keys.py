"""API keys. Each is 256 random bits, so a plain hash of it is as safe as a slow one."""

import re
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import bindparam, select

from millpond_platform.contracts.canonical import sha256
from millpond_platform.errors import InputError
from millpond_platform.store.database import Database
from millpond_platform.store.tables import KeyRow, new_id

# A team's name is also a folder's and a header's value.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,99}")
_KEYS = KeyRow.__table__.c
_HOLDERS = select(_KEYS.team, _KEYS.user_id, _KEYS.is_operator).where(_KEYS.revoked_at.is_(None))
_CALLER = _HOLDERS.where(_KEYS.secret_hash == bindparam("hash"))
_HOLDER = _HOLDERS.where(_KEYS.id == bindparam("id"))
_KEY_ID = _CALLER.with_only_columns(_KEYS.id)


@dataclass(frozen=True)
class Caller:
    team: str
    user: str
    is_operator: bool = False


def require_name(flag: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{flag} {name!r:.120} cannot be used. Give up to 100 letters, digits and _.@+-, "
            "starting with a letter or a digit."
        )


def create_key(database: Database, owner: Caller) -> tuple[str, KeyRow]:
    require_name("--team", owner.team)
    require_name("--user", owner.user)
    secret = f"mpk_{secrets.token_hex(32)}"
    row = KeyRow(
        id=new_id("key"),
        team=owner.team,
        user=owner.user,
        created_at=time.time(),
        secret_hash=sha256(secret.encode()),
        is_operator=owner.is_operator,
    )
    with database.writing() as session:
        session.add(row)
    return secret, row


def list_keys(database: Database) -> list[KeyRow]:
    with database.reading() as session:
        return list(session.scalars(select(KeyRow).order_by(KeyRow.number)))


def revoke_key(database: Database, id_or_secret: str) -> KeyRow:
    hashed = sha256(id_or_secret.encode(errors="replace"))
    named = (KeyRow.id == id_or_secret) | (KeyRow.secret_hash == hashed)
    with database.writing() as session:
        if not (row := session.scalar(select(KeyRow).where(named))):
            raise InputError("There is no such key. `millpond keys list` shows their ids.")
        row.revoked_at = row.revoked_at or time.time()
    return row


def find_caller(database: Database, secret: bytes) -> Caller | None:
    found = database.rows(_CALLER, hash=sha256(secret))
    return Caller(*found[0]) if found else None


def find_key_id(database: Database, secret: bytes) -> str | None:
    found = database.rows(_KEY_ID, hash=sha256(secret))
    return found[0].id if found else None


def find_holder(database: Database, key_id: str) -> Caller | None:
    """For a session, which names its key and does not hold it."""
    found = database.rows(_HOLDER, id=key_id)
    return Caller(*found[0]) if found else None
