"""Wait for a condition. Tests use these helpers, and never sleep for a guessed time."""

import asyncio
import inspect
import time

# Only a failing test waits this long, so it can be generous enough for a loaded machine.
TIMEOUT_SECONDS = 60


async def until(condition, describe=None, *, within=TIMEOUT_SECONDS):
    """Return the first true value of `condition()`, which may be a coroutine.

    On a timeout the test fails with `describe()`, such as a process's log.
    """
    pauses = _pauses(describe, within)
    while not (value := await _resolved(condition())):  # noqa: ASYNC110
        await asyncio.sleep(next(pauses))
    return value


def until_sync(condition, describe=None, *, within=TIMEOUT_SECONDS):
    """`until`, for tests that run no event loop."""
    pauses = _pauses(describe, within)
    while not (value := condition()):
        time.sleep(next(pauses))
    return value


async def loop_turns():
    """Let a server in this event loop read and handle all that has been sent to it.

    For steps that leave no trace to wait for. Unlike a sleep, a count of the loop's iterations
    does the same on a loaded machine.
    """
    for _ in range(50):
        await asyncio.sleep(0)


async def _resolved(value):
    return await value if inspect.iscoroutine(value) else value


def _pauses(describe, within):
    """Pauses grow from 2 to 50 ms, so that a long wait leaves the CPU to what it waits for."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < within:
        yield min(max(waited / 20, 0.002), 0.05)
    raise AssertionError(f"not so within {within} s" + (f": {describe()}" if describe else ""))
