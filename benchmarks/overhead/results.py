"""The samples of a run, and the medians drawn from them."""

import statistics
from dataclasses import dataclass, field

from benchmarks.failures import Failed
from benchmarks.overhead.measures import Sample

_LEAST_FOR_SPREAD = 5  # rounds


@dataclass
class Series:
    """One contender on one measure, a sample a round. One failure voids the lot."""

    samples: list[Sample] = field(default_factory=list)
    failure: Failed | None = None

    @property
    def values(self) -> list[float]:
        return [] if self.failure else [sample.value for sample in self.samples]

    @property
    def median(self) -> float | None:
        return statistics.median(self.values) if self.values else None

    @property
    def caveat(self) -> str | None:
        """A caveat on half of the samples or more, which is when it can reach the median."""
        caveats = [sample.caveat for sample in self.samples if sample.caveat]
        return caveats[0] if self.values and 2 * len(caveats) >= len(self.samples) else None

    def ratio_to(self, baseline: "Series | None") -> float | None:
        """The median of same-round ratios, which a machine's drift between rounds cannot move."""
        ratios = self._ratios(baseline)
        return statistics.median(ratios) if ratios else None

    def spread_to(self, baseline: "Series | None") -> tuple[float, float] | None:
        """The middle half of those ratios."""
        if len(ratios := self._ratios(baseline)) < _LEAST_FOR_SPREAD:
            return None
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        return low, high

    def _ratios(self, baseline: "Series | None") -> list[float]:
        if baseline is None or min(baseline.values, default=0) <= 0:
            return []
        pairs = zip(self.values, baseline.values, strict=False)  # Slow ones stop early.
        return [own / other for own, other in pairs]


Results = dict[str, dict[str, Series]]  # By measure, then by contender.
