"""Errors that reach a person: a client's request that failed, or a command that cannot run."""

import msgspec

Headers = tuple[tuple[bytes, bytes], ...]


class StartupError(Exception):
    """A command cannot run. The message names the cause and the fix, and needs no traceback."""


class ApiError(Exception):
    """A failed request, as its client will see it: in OpenAI's shape."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        type: str | None = None,
        param: str | None = None,
        code: str | int | None = None,
        headers: Headers = (),
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.type = type or _default_type(status)
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> bytes:
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})


def drop_tracebacks(error: BaseException | None) -> None:
    """Drop the tracebacks of an error and its causes, to free the request's body at once.

    Their frames refer to the body in reference cycles, which the garbage collector seldom visits.
    """
    while error is not None:
        error.__traceback__ = None
        cause, error.__cause__, error.__context__ = error.__context__, None, None
        error = cause


def _default_type(status: int) -> str:
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error" if status < 500 else "server_error"


class Stopped(BaseException):
    """A signal told this process to stop."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
