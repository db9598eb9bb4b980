"""The `sim` section of a worker's arguments."""

from typing import Annotated

from msgspec import Meta, Struct

Speed = Annotated[float, Meta(gt=0)]


class SimSpeeds(Struct, frozen=True):
    prefill_tokens_per_second: Speed = 20_000.0
    decode_tokens_per_second: Speed = 100.0
