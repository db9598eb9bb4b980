"""How long a prefill takes, learnt from the replies.

The time is a fixed part, plus a part for each uncached token, plus a part for each pair of such a
token and one before it. A Kalman filter tracks those three figures.
"""

# The estimate's prior, and its uncertainty. The first few replies outweigh it.
_PRIOR = (0.0, 1 / 20_000, 0.0)
_SPREAD = (0.05, 30 / 20_000, 2e-8)
_FORGETTING = 1.005
_MIN_SECONDS_PER_TOKEN = 1e-7


class PrefillSpeed:
    """An online estimate of prefill time, shared by all workers of a pool."""

    def __init__(self) -> None:
        self.samples = 0
        self.overhead = 0.0  # seconds that even the shortest prompt takes
        self._per_token, self._per_pair = _PRIOR[1:]
        self._mean = list(_PRIOR)
        self._covariance = [[_SPREAD[i] ** 2 * (i == j) for j in range(3)] for i in range(3)]

    @property
    def figures(self) -> tuple[float, float, float]:
        return self.overhead, self._per_token, self._per_pair

    def start_from(self, figures: tuple[float, float, float]) -> None:
        """Take another estimate's `figures`. Ours stays as uncertain as it was."""
        self._mean = list(figures)
        self.samples = max(self.samples, 1)
        self._update_figures()

    def work(self, tokens: int, cached: int) -> float:
        """Seconds of a worker's time, without the overhead, which prompts in a batch share."""
        uncached = tokens - cached
        return uncached * (self._per_token + self._per_pair * (cached + uncached / 2))

    def observe(self, tokens: int, cached: int, seconds: float) -> None:
        uncached = tokens - cached
        terms = (1.0, uncached, uncached * (cached + uncached / 2))
        mean, covariance = self._mean, self._covariance
        gains = [_dot(row, terms) for row in covariance]
        expected = _dot(mean, terms)
        # A far slower reply than expected is probably an outlier, so it gets less weight.
        variance = _dot(gains, terms) + (0.005 + 0.1 * max(seconds, expected)) ** 2
        for i, gain in enumerate(gains):
            mean[i] += gain * (seconds - expected) / variance
            covariance[i] = [
                c - gain * g / variance for c, g in zip(covariance[i], gains, strict=True)
            ]
        # Inflate the variance to follow a change of speed, but never beyond that of the prior.
        for i in range(3):
            covariance[i][i] = max(
                min(covariance[i][i] * _FORGETTING, _SPREAD[i] ** 2), covariance[i][i]
            )
        self.samples += 1
        self._update_figures()

    def _update_figures(self) -> None:
        mean = self._mean
        self.overhead, self._per_pair = max(mean[0], 0.0), max(mean[2], 0.0)
        self._per_token = max(mean[1], _MIN_SECONDS_PER_TOKEN)


def _dot(left: list[float], right: tuple[float, ...]) -> float:
    return left[0] * right[0] + left[1] * right[1] + left[2] * right[2]
