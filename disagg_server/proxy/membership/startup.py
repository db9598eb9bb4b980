"""How long a proxy with static lists waits for its workers before it serves. No I/O."""

import logging
import math
from collections.abc import Mapping, Set

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.membership.desired import WorkerKey

log = logging.getLogger(__name__)

# Workers that start together are ready at about the same time. Without this wait, the first of
# them would take all the traffic, and a mistake in the others would not stop the proxy.
_WAIT_FOR_REST_SECONDS = 5.0
_FIRST_REPORT_SECONDS = 0.5
_REPORT_SECONDS = 10.0


class StartupWait:
    """The wait for the first workers.

    It ends when all are healthy, or a few seconds after each role has a healthy one.
    """

    def __init__(self, limit: float, optional: Set[Role] = frozenset()) -> None:
        """It does not fail for want of a worker in an `optional` role."""
        self._optional = optional
        self._limit = limit
        self._keys: set[WorkerKey] = set()
        self._deadline = self._serve_at = self._report_at = math.inf

    def is_over(self, problems: Mapping[WorkerKey, str | None], now: float) -> bool:
        """`problems` has None for a healthy worker.

        Raises `StartupError` if a role still has no healthy worker at the time limit.
        """
        missing = {url: problem for (url, _), problem in problems.items() if problem}
        if not missing:
            return True
        if problems.keys() != self._keys:  # a change to the lists starts the wait again
            self._keys = set(problems)
            self._deadline, self._report_at = now + self._limit, now + _FIRST_REPORT_SECONDS
        names = ", ".join(f"{url} ({problem})" for url, problem in missing.items())
        count = f"{len(missing)} of {len({url for url, _ in problems})} workers"
        healthy_roles = {role for (_, role), problem in problems.items() if not problem}
        if empty_roles := sorted({role for _, role in problems} - healthy_roles - self._optional):
            self._serve_at = math.inf
            if now >= self._deadline:
                raise StartupError(
                    f"workers still missing after {self._limit:g} s: {names}. There is no "
                    f"{' or '.join(empty_roles)} worker to serve with. Start them, correct their "
                    "urls, or wait longer with -t or proxy.server_start_timeout."
                )
        else:
            self._serve_at = min(self._serve_at, now + _WAIT_FOR_REST_SECONDS, self._deadline)
            if now >= self._serve_at:
                log.warning("Starting without %s, which join once healthy: %s", count, names)
                return True
        if now >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
            log.info("Waiting for %s: %s", count, names)
        return False
