"""Remembers the bodies of requests that crashed workers, because clients send them again."""

import logging
from collections.abc import Callable
from math import ceil
from time import monotonic
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from disagg_server.common.core.fields import encode
from disagg_server.common.core.request import Request
from disagg_server.proxy.pipeline.poison.crashes import POISON, Crash, Crashes, poison_error
from disagg_server.proxy.telemetry.record import Note, RequestRecord

log = logging.getLogger(__name__)

_SECONDS = 300
_MAX_BODIES = 1024


class Suspect(NamedTuple):
    """A body, and the crashes that it is charged with. With none, it has been cleared."""

    size: int
    digest: int
    crashes: frozenset[Crash]


class Quarantine:
    """A request that is sent again starts with the crashes of the one that failed."""

    def __init__(self, announce: Callable[[Suspect], None]) -> None:
        """`announce` tells the proxy's other processes."""
        self.sizes: set[int] = set()  # only a body of one of these sizes needs to be hashed
        self._announce = announce
        self._suspects: dict[int, tuple[Suspect, float]] = {}  # with its expiry, oldest first

    def admit(self, request: Request, record: RequestRecord, crashes: Crashes) -> None:
        """Charge a request with its body's crashes. Raises `ApiError` if they are too many."""
        self._expire()
        if entry := self._suspects.get(_digest(request)):
            crashes.found.update(entry[0].crashes)
            if exceeded := crashes.exceeded:
                record.notes.append(Note("retry_denied", exceeded[0].role, POISON))
                raise poison_error(
                    "A request with the same body has crashed workers, so this one is refused for "
                    f"another {ceil(entry[1] - monotonic())} s."
                )

    def conclude(
        self, request: Request, record: RequestRecord, crashes: Crashes, *, served: bool
    ) -> None:
        """Call when a request that was admitted has ended. An answer clears its body."""
        exceeded = crashes.exceeded
        if exceeded and not served:
            log.warning(
                "Request %s is stopped: the %s workers %s crashed while they had it. Requests "
                "with the same body are refused for %d s",
                record.id.decode(),
                exceeded[0].role,
                " and ".join(crash.address.url for crash in exceeded),
                _SECONDS,
                extra=record.log_fields(),
            )
        found = frozenset(() if served else crashes.found)
        if found or request.size in self.sizes:
            digest = _digest(request)
            known = self._suspects.get(digest)
            if found != (known[0].crashes if known else frozenset()) and (found or served):
                self.adopt(suspect := Suspect(request.size, digest, found))
                self._announce(suspect)

    def adopt(self, suspect: Suspect) -> None:
        self._suspects.pop(suspect.digest, None)
        if suspect.crashes:
            self._suspects[suspect.digest] = suspect, monotonic() + _SECONDS
        self._expire()

    def _expire(self) -> None:
        now, latest = monotonic(), list(self._suspects.items())[-_MAX_BODIES:]
        self._suspects = {digest: entry for digest, entry in latest if entry[1] > now}
        self.sizes = {suspect.size for suspect, _ in self._suspects.values()}


def _digest(request: Request) -> int:
    return xxh3_128_intdigest(encode(request.fields))
