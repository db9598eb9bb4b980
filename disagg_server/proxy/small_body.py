"""The JSON body of a request that is for the proxy itself, and so need not wait at the gate."""

from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import BAD_JSON

T = TypeVar("T")

_MAX_BYTES = 16 << 10


async def small_body(request: Request, kind: type[T]) -> T:
    body = b""
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > _MAX_BYTES:
                raise ApiError(413, f"The request body is larger than {_MAX_BYTES} bytes.")
        return msgspec.json.decode(body, type=kind, strict=False)
    except ClientDisconnect:
        raise ApiError(400, "The request body was cut short.") from None
    except BAD_JSON as error:
        raise ApiError(400, f"The request body is not what this route takes: {error}") from None
