"""Errors in Anthropic's shape."""

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import encode

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> bytes:
    other = "invalid_request_error" if error.status < 500 else "api_error"
    details = {"type": _TYPES.get(error.status, other), "message": error.message}
    return encode({"type": "error", "error": details})
