"""Exponential back-off with jitter, for loops that retry until they are cancelled."""

import random


class Backoff:
    """The delays between attempts. Each is twice the last, up to a limit.

    A delay is shortened by up to half at random, so that clients which failed together do not
    all retry together.
    """

    def __init__(self, first_seconds: float) -> None:
        self._first_seconds = self._seconds = first_seconds

    def next_delay(self, max_seconds: float) -> float:
        """The limit is given for each delay, because it may depend on the kind of failure."""
        seconds = min(self._seconds, max_seconds)
        self._seconds = 2 * seconds
        return seconds * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._seconds = self._first_seconds
