"""Whether a failed leg is worth another attempt."""

from disagg_server.routing.pool import Pool
from disagg_server.service.call import LegFailed
from disagg_server.service.job import Job

_MAX_STALE = 4


class Retries:
    """One job's allowance."""

    def __init__(self, max_retries: int) -> None:
        self._left = max_retries
        self._stale = 0

    def allow(self, job: Job, failure: LegFailed, pool: Pool) -> bool:
        if job.delivered:
            return False
        if failure.stale and self._stale < _MAX_STALE:
            self._stale += 1  # the worker closed an idle connection, which is no fault of its own
            return True
        status = failure.error.status
        if failure.refused and status < 500 and status not in (408, 429):
            return False  # the client's mistake, and every worker would say the same

        job.failed.add(failure.worker.address)
        untried = pool.has_other_than(job.failed)
        if untried and not failure.sent:
            return True  # it cost no worker any work
        if failure.refused and not untried:
            return False  # asking again at once would only add to its trouble
        self._left -= 1
        return self._left >= 0
