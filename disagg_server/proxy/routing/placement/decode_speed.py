"""The gap between tokens, learnt from streams: a fixed part, and one for the batch's tokens."""

_MEMORY = 0.99
_MIN_TOKENS = 4
_FIRST_GAP, _FIRST_LENGTH = 0.01, 100
# Seconds for each token in the batch. With no slope, the costs would not balance the load.
_FIRST_SLOPE, _MIN_SLOPE = 2e-8, 1e-9


class DecodeSpeed:
    """A least-squares line through recent answers, shared by all workers of a pool."""

    def __init__(self) -> None:
        self._base, self._slope = _FIRST_GAP, _FIRST_SLOPE
        self._sums = [0.0] * 5
        self._inverse_length = 1 / _FIRST_LENGTH

    def gap(self, batch_tokens: float) -> float:
        return self._base + self._slope * batch_tokens

    def spread(self, stall: float) -> float:
        """What a stall adds to the mean gap of an answer. It adds most to the short ones."""
        return stall * self._inverse_length

    def observe_length(self, tokens: int) -> None:
        if tokens >= _MIN_TOKENS:
            self._inverse_length += (1 - _MEMORY) * (1 / tokens - self._inverse_length)

    def observe(self, batch_tokens: float, tokens: int, seconds: float) -> None:
        """An answer that no prefill has stalled."""
        if tokens < _MIN_TOKENS:
            return
        x, y = batch_tokens, seconds / (tokens - 1)
        terms = (1, x, y, x * x, x * y)
        self._sums = [_MEMORY * old + new for old, new in zip(self._sums, terms, strict=True)]
        mean_x, mean_y, mean_xx, mean_xy = (each / self._sums[0] for each in self._sums[1:])
        # The added variance keeps the line level until the loads have differed.
        slope = (mean_xy - mean_x * mean_y) / (mean_xx - 0.99 * mean_x**2 + 1)
        self._slope = min(max(slope, _MIN_SLOPE), mean_y / max(mean_x, 1))
        self._base = mean_y - self._slope * mean_x
