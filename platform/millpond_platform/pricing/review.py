"""The signed token that binds an estimate to a team, a workload and a price."""

import hmac
from datetime import datetime
from typing import Any

from millpond_platform.contracts.canonical import canonical_hash, canonical_json
from millpond_platform.contracts.estimate import Review
from millpond_platform.errors import ConflictError, RequestError
from millpond_platform.pricing.offerings import Offering

_FIELD = "estimateReview"


def pricing_version(offering: Offering) -> str:
    return f"price-{canonical_hash([offering.id, offering.hourly_rate])[:16]}"


def signed(secret: str, team: str, claims: dict[str, Any]) -> dict[str, Any]:
    token = hmac.new(secret.encode(), canonical_json([team, claims]), "sha256").hexdigest()
    return claims | {"token": token}


def verify(secret: str, team: str, review: Review, now: float) -> None:
    due = signed(secret, team, review.model_dump(exclude={"token"}))["token"]
    if not hmac.compare_digest(due.encode(), review.token.encode()):
        message = "The review was altered, or was not made for your team. Ask for a new estimate."
        raise RequestError("invalid_review", message, f"{_FIELD}.token")
    if datetime.fromisoformat(review.expires_at).timestamp() <= now:
        raise outdated("review_expired", "has expired", "expiresAt")


def outdated(code: str, fault: str, key: str) -> ConflictError:
    return ConflictError(code, f"The review {fault}. Ask for a new estimate.", f"{_FIELD}.{key}")
