"""Refuses what cannot fit in main memory, because Linux would kill the worker with no message."""

import os

from disagg_server.common.core.errors import StartupError

GIB = 1 << 30


def require_main_memory(needs: dict[str, int], advice: str) -> None:
    """`needs` gives the bytes of each part, such as "the weights"."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(needs.values()) > total:
        parts = " and ".join(f"{size / GIB:.1f} GiB for {name}" for name, size in needs.items())
        raise StartupError(
            f"the model runs on the CPU, and does not fit in this machine's {total / GIB:.1f} GiB "
            f"of memory: it needs {parts}. {advice}"
        )
