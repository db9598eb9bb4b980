"""The errors with which the proxy refuses a request, and a count of each."""

from disagg_server.common.core.bounded import TOO_COMPLEX
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.scanner import TOO_DEEP
from disagg_server.proxy.admission.content_encoding import UNSUPPORTED_ENCODING
from disagg_server.proxy.scheduling.scheduler import REFUSALS

_RETRY = (b"retry-after", b"1")
_CLOSE = (b"connection", b"close")

# Each reason is also its error's `code`.
_ANSWERS: dict[str, tuple[int, Headers]] = {
    "malformed_http": (400, (_CLOSE,)),
    "invalid_api_key": (401, ((b"www-authenticate", b"Bearer"), _CLOSE)),
    "forbidden": (403, ()),
    "slow_sender": (408, (_CLOSE,)),
    "body_too_large": (413, (_CLOSE,)),
    "buffers_full": (429, (_RETRY,)),
    "queue_full": (429, (_RETRY,)),
    "queue_timeout": (429, (_RETRY,)),
    "rate_limit_exceeded": (429, ()),  # its Retry-After depends on the quota
    "too_many_open_files": (429, (_RETRY, _CLOSE)),
    "headers_too_large": (431, (_CLOSE,)),
    "shutting_down": (503, (_RETRY,)),
}
SLOW_READER = "slow_reader"  # gets no response, since it does not read
# Codes of errors that are raised elsewhere, and that `RequestHandler` counts.
COUNTED_BY_HANDLER = (TOO_DEEP, TOO_COMPLEX, UNSUPPORTED_ENCODING, *REFUSALS)


class Refusals:
    """Makes the error for each kind of refusal, and counts them by reason."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys([*_ANSWERS, *COUNTED_BY_HANDLER, SLOW_READER], 0)

    def refuse(self, reason: str, message: str) -> ApiError:
        """Count a refusal, and make its error."""
        self.counts[reason] += 1
        status, headers = _ANSWERS[reason]
        return ApiError(status, message, code=reason, headers=headers)

    def wrong_key(self, kind: str) -> ApiError:
        message = f"The {kind} key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return self.refuse("invalid_api_key", message)

    def out_of_files(self) -> ApiError:
        message = "The server is at its limit on open files. Try again shortly."
        return self.refuse("too_many_open_files", message)
