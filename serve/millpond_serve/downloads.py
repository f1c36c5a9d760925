"""Sends a stored file, a piece at a time."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from millpond_platform.errors import NotFoundError
from millpond_platform.storage import Storage

_TYPE = "application/octet-stream"
BYTES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {_TYPE: {}}}}}


def download(storage: Storage, path: str, filename: str) -> Response:
    if not storage.exists(path):
        raise NotFoundError(
            "content_deleted", f"{filename} is no longer stored. Nothing can be sent."
        )

    def pieces() -> Iterator[bytes]:
        with storage.open(path) as file:
            while piece := file.read(1 << 20):
                yield piece

    headers = {
        "Content-Length": str(storage.size(path)),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(pieces(), headers=headers, media_type=_TYPE)
