"""The proxy, run as a script that times the turns of its event loop.

SIGUSR1 starts the timing. The file `longest_turn` then has the most CPU seconds that passed between
two ticks of a 1 ms timer. Unlike a gap in a stream, that does not depend on the machine's load.
"""

import asyncio
import signal
import time
from pathlib import Path

from disagg_server.cli.main import main

FILE = "longest_turn"


def _tick(last: float, longest: float) -> None:
    if (spent := time.thread_time() - last) > longest:
        Path("new").write_text(str(longest := spent))
        Path("new").replace(FILE)
    asyncio.get_running_loop().call_later(0.001, _tick, time.thread_time(), longest)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: _tick(time.thread_time(), -1))
    main()
