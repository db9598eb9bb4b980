"""Noticing and reporting that the process has run out of file descriptors."""

import errno
import logging
import math
import os
from time import monotonic

log = logging.getLogger(__name__)

OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
RAISE_THE_LIMIT = (
    "Raise the hard limit on open files: `ulimit -Hn` in a shell, `LimitNOFILE=` in a systemd "
    "unit, or `--ulimit nofile=` for Docker."
)

_LOG_EVERY_SECONDS = 10


class ShortageLog:
    """Warns that files have run out, at most once in ten seconds."""

    def __init__(self) -> None:
        self._logged_at = -math.inf

    def warn(self, effect: str) -> None:
        if (now := monotonic()) - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = now
            log.warning("Out of open files: %s. %s", effect, RAISE_THE_LIMIT)

    def cause_of(self, error: BaseException) -> BaseException:
        """Why a connection to a worker failed: `error`, unless no file can be opened now.

        A name lookup, or a connection to a name with several addresses, does not report EMFILE.
        """
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as shortage:
            if shortage.errno in OUT_OF_FILES:
                self.warn("a connection to a worker could not be opened")
                return shortage
        return error
