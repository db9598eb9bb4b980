"""Signals as an exception, so that `with` blocks clean up after them."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from disagg_server.common.core.errors import Stopped


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


@contextlib.contextmanager
def stop_on_signals(handler: Callable[[int, FrameType | None], None] = _stop) -> Iterator[None]:
    """Within the block, SIGINT, SIGTERM and SIGHUP raise `Stopped`, or else call `handler`."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
