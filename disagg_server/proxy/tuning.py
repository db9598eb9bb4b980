"""Process-wide settings that speed up the request path. An embedded proxy leaves them alone."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OPEN_FILES = 1 << 20
_MACOS_OPEN_FILES = 10240


def tune_process() -> None:
    raise_open_file_limit()
    if sys.platform == "linux":
        # Otherwise glibc maps, faults in and unmaps the memory of every large body. A growing body
        # is copied as it passes the threshold, which at 4 MB held up the event loop for 5 ms.
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 2 << 20)
            mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    # Objects from start-up are never freed and requests make few cycles, so collect seldom.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def raise_open_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_OPEN_FILES if hard == resource.RLIM_INFINITY else hard, _MACOS_OPEN_FILES):
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
