"""A figure beside its target."""

from typing import NamedTuple


class Verdict(NamedTuple):
    what: str
    figure: str
    target: str
    met: bool

    def __str__(self) -> str:
        outcome = "met" if self.met else "MISSED"
        return f"{outcome:<7}{self.what}: {self.figure} (target: {self.target})"


class Skipped(NamedTuple):
    """A target that could not be judged."""

    why: str

    def __str__(self) -> str:
        return f"Skipped: {self.why}"
