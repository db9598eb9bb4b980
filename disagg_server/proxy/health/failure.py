"""How a leg can fail, in the terms that retries and health care about."""

import errno
from enum import StrEnum

from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.routing.worker import Worker

# The proxy has run out of something, which says nothing about the worker.
LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Kind(StrEnum):
    """Why a leg failed. The values are metric labels."""

    UNREACHABLE = "unreachable"  # nothing was sent
    STALE = "stale_connection"  # the worker closed an idle connection as we used it
    LOST = "lost"  # the connection broke, or the stream was cut
    STALLED = "stalled"  # we gave up on a silent worker
    TRANSFER = "kv_transfer"  # the KV did not get across, which may be either worker's fault
    ERROR = "error"  # a 5xx
    OVERLOADED = "overloaded"  # a 408 or 429
    REFUSED = "refused"  # any other 4xx, or a failure that no other worker could help


def kind_of_status(status: int) -> Kind:
    if status in (408, 429):
        return Kind.OVERLOADED
    return Kind.REFUSED if status < 500 else Kind.ERROR


class LegFailed(Exception):
    """`error` is for the client. `cause` is for the log, and so quotes nothing of a prompt."""

    def __init__(self, kind: Kind, worker: Worker, error: ApiError, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind
        self.worker = worker
        self.error = error
