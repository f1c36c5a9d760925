"""Makes and checks API keys and sign-ins. Each is 256 random bits, so a plain hash is safe."""

import re
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import bindparam, delete, select

from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import InputError
from millpond_platform.common.hashes import sha256
from millpond_platform.store.database import Database
from millpond_platform.store.tables import KeyRow, SignInRow, new_id

# A team's name is also a folder's and a header's value.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,99}")
_KEYS = KeyRow.__table__.c
_HOLDERS = select(_KEYS.team, _KEYS.user_id, _KEYS.is_operator).where(
    _KEYS.revoked_at.is_(None), _KEYS.expires_at.is_(None) | (_KEYS.expires_at > bindparam("now"))
)
_CALLER = _HOLDERS.where(_KEYS.secret_hash == bindparam("hash"))
_SIGNED_IN = _HOLDERS.join_from(KeyRow.__table__, SignInRow.__table__).where(
    SignInRow.token_hash == bindparam("hash"), SignInRow.expires_at > bindparam("now")
)
_KEY_ID = _CALLER.with_only_columns(_KEYS.id)
_EXPIRY = select(_KEYS.expires_at).where(
    _KEYS.secret_hash == bindparam("hash"), _KEYS.revoked_at.is_(None)
)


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


def create_key(
    database: Database, owner: Caller, expires_at: float | None = None
) -> tuple[str, KeyRow]:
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
        expires_at=expires_at,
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
    found = database.rows(_CALLER, hash=sha256(secret), now=time.time())
    return Caller(*found[0]) if found else None


def why_refused(database: Database, secret: bytes) -> str:
    """Says what is wrong with a key that has no caller."""
    for (expires_at,) in database.rows(_EXPIRY, hash=sha256(secret)):
        if expires_at:
            return f"This key expired at {timestamp(expires_at)[:19]}Z"
    return "This key is unknown or revoked"


def start_sign_in(database: Database, secret: bytes, seconds: float) -> str | None:
    """Returns a token that stands for the key for that long, or None if the key is not valid."""
    token, now = secrets.token_hex(32), time.time()
    if not (found := database.rows(_KEY_ID, hash=sha256(secret), now=now)):
        return None
    row = SignInRow(token_hash=sha256(token.encode()), key_id=found[0].id, expires_at=now + seconds)
    with database.writing() as session:
        session.execute(delete(SignInRow).where(SignInRow.expires_at <= now))
        session.add(row)
    return token


def find_signed_in(database: Database, token: str) -> Caller | None:
    found = database.rows(_SIGNED_IN, hash=sha256(token.encode()), now=time.time())
    return Caller(*found[0]) if found else None


def end_sign_in(database: Database, token: str) -> None:
    with database.writing() as session:
        session.execute(delete(SignInRow).filter_by(token_hash=sha256(token.encode())))
