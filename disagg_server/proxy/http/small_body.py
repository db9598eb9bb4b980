"""The JSON body of a request that is for the proxy itself, and so skips admission."""

from functools import reduce
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.proxy.admission.content_encoding import gunzip, is_gzipped

T = TypeVar("T")

_MAX_BYTES = 16 << 10


async def small_body(request: Request, kind: type[T]) -> T:
    body = b""
    try:
        async for piece in request.stream():
            body = _extend(body, piece)
        if is_gzipped(request.scope["headers"]):
            body = reduce(_extend, gunzip(body), b"")
        return msgspec.json.decode(body, type=kind, strict=False)
    except ClientDisconnect:
        raise ApiError(400, "The request body was cut short.") from None
    except BAD_JSON as error:
        raise ApiError(400, f"The request body is not what this route takes: {error}") from None


def _extend(body: bytes, piece: bytes) -> bytes:
    if len(body) + len(piece) > _MAX_BYTES:
        raise ApiError(413, f"The request body is larger than {_MAX_BYTES} bytes.")
    return body + piece
