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
