"""The `sim` section of a worker's arguments."""

import math
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]


class SimSpeeds(Struct, frozen=True):
    """Simulated speeds. Time grows linearly with load, and has doubled at each `*_doubles_at`."""

    prefill_tokens_per_second: Positive = 20_000.0
    prefill_doubles_at: Positive = math.inf  # tokens of context
    decode_tokens_per_second: Positive = 100.0  # at batch size 1
    decode_doubles_at: Positive = math.inf  # other sequences in the batch
    decode_doubles_at_tokens: Positive = math.inf  # context tokens in the whole batch

    def prefill_seconds(self, tokens: int, context: int) -> float:
        """The time to prefill `tokens` new tokens after `context` existing ones."""
        slowdown = 1 + (context + tokens / 2) / self.prefill_doubles_at
        return tokens * slowdown / self.prefill_tokens_per_second

    def step_seconds(self, batch_size: int, batch_tokens: int) -> float:
        others = (batch_size - 1) / self.decode_doubles_at
        slowdown = 1 + others + batch_tokens / self.decode_doubles_at_tokens
        return slowdown / self.decode_tokens_per_second
