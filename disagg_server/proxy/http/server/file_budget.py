"""Shares the limit on open files between clients' connections and workers'."""

import logging
import resource
import sys
from typing import NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.open_files import RAISE_THE_LIMIT

log = logging.getLogger(__name__)

# For logs, listening sockets and the like, and for each worker's probes and KV events.
_RESERVED, _RESERVED_PER_WORKER = 40, 3
# Connections beyond those of admitted and queued requests, on which clients get their 429.
_SPARE_CONNECTIONS = 64
_FEW_REQUESTS = 4096  # a limit on open files that allows fewer gets a warning


class FileBudget(NamedTuple):
    """How many requests and connections fit within the limit on open files."""

    requests: int
    queued: int
    client_connections: int
    worker_connections: int


def file_limits() -> tuple[int, int]:
    """The soft and the hard limit."""
    soft, hard = (
        sys.maxsize if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    return soft, hard


def share_files(settings: ProxySettings, files: int, workers: int, legs_at_once: int) -> FileBudget:
    """A request takes its client's socket, and one for each leg that is open at the same time."""
    usable = max(files - _RESERVED - _RESERVED_PER_WORKER * workers, files // 2)
    for_requests = usable - min(_SPARE_CONNECTIONS, usable // 4)
    requests = min(settings.max_concurrent_requests, for_requests // (1 + legs_at_once))
    left = for_requests - requests * (1 + legs_at_once)
    queued = min(settings.max_queued_requests, left)
    # What is still left is shared between the idle connections of both sides.
    to_workers = requests * legs_at_once + (left - queued) // 2
    return FileBudget(requests, queued, usable - to_workers, to_workers)


def warn_of_few_files(settings: ProxySettings) -> None:
    _, files = file_limits()
    requests = share_files(settings, files, 0, 1).requests
    if requests < min(settings.max_concurrent_requests, _FEW_REQUESTS):
        log.warning(
            "The limit of %d open files allows at most %d requests at once, and more get a 429. %s",
            *(files, requests, RAISE_THE_LIMIT),
        )
