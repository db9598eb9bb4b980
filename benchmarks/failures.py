"""The ways in which a proxy can end up without a figure."""


class Failed(Exception):
    """It crashed, gave a wrong answer, or did not make its hand-offs."""

    verdict = "failed"


class Refused(Failed):
    """It turned the request down with a 4xx status."""

    verdict = "refused"


class TooSlow(Failed):
    """It could not carry the load within the time allowed."""

    verdict = "too slow"


class PeakTooLow(TooSlow):
    """The load was not sent, since the rate that its peers set is above its own peak."""
