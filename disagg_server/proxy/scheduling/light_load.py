"""Recognises a load at which no request waits, so that the workers' room need not be modelled.

Modelling adds half to the proxy's CPU for a request, and gains nothing while there is no queue.
"""

_PROMPT_SECONDS = 0.1
_MIN_ANSWERS = 256


class LightLoad:
    """The most requests that the workers have had during an unbroken run of prompt answers."""

    __slots__ = ("_answers", "_running", "_silent")

    def __init__(self) -> None:
        self._answers = self._running = self._silent = 0

    def answered(self, waited: float, running: int, silent: int) -> None:
        """A request has its first output. The counts include it, and `silent` have no output."""
        if waited > _PROMPT_SECONDS:
            self._answers = self._running = self._silent = 0
            return
        self._answers += 1
        if running > self._running:
            self._running = running
        if silent > self._silent:
            self._silent = silent

    def has_room(self, running: int, silent: int) -> bool:
        """Whether one more request stays within that load."""
        if self._answers < _MIN_ANSWERS:
            return False
        if running < self._running and silent < self._silent:
            return True
        self._answers = 0
        return False
