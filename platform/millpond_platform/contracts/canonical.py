"""The protocol's canonical JSON, and hashes over it.

It is RFC 8785 but for the order of keys: as in JavaScript, integer-like ones come first, by value.
"""

import hashlib
import json
import re
from typing import Any

import rfc8785

_INTEGER_KEY = re.compile(r"0|[1-9][0-9]{0,9}")
_LARGEST_INTEGER_KEY = 2**32 - 2


def canonical_json(value: Any) -> bytes:
    match value:
        case dict():
            members = (
                canonical_json(key) + b":" + canonical_json(value[key])
                for key in sorted(value, key=_key_order)
            )
            return b"{" + b",".join(members) + b"}"
        case list() | tuple():
            return b"[" + b",".join(map(canonical_json, value)) + b"]"
        case str():
            # A lone surrogate comes out as its \u escape, which is what JavaScript writes.
            return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
        case _:
            return rfc8785.dumps(value)


def canonical_hash(value: Any) -> str:
    return sha256(canonical_json(value))


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _key_order(key: str) -> tuple[int, int, bytes]:
    if _INTEGER_KEY.fullmatch(key) and int(key) <= _LARGEST_INTEGER_KEY:
        return 0, int(key), b""
    return 1, 0, key.encode("utf-16-be", "surrogatepass")
