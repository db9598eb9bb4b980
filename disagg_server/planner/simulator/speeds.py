"""How fast a simulated worker is, and how much it caches."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol

from pydantic import ConfigDict, Field

from disagg_server.common.config.errors import validate
from disagg_server.common.config.fields import Block, Number, Size
from disagg_server.common.config.models import Config
from disagg_server.common.core.roles import Role


class Speeds(Protocol):
    """What a replay needs to know of a worker."""

    @property
    def cache_tokens(self) -> int: ...

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        """How long a prompt keeps the worker from the next."""

    def prefill_delay(self, tokens: int, cached: int) -> float:
        """How much later than that its first token comes."""

    def step_seconds(self, batch_size: int, batch_tokens: float) -> float: ...

    def holds(self, batch_size: int, batch_tokens: float) -> bool:
        """Whether such a batch can decode at once."""


@dataclass(frozen=True)
class WorkerModel:
    """A worker's speeds as a formula, from the config's `sim` keys and the flags."""

    prefill_tokens_per_second: float = 20_000.0
    prefill_doubles_at: float = math.inf  # tokens of context
    decode_tokens_per_second: float = 100.0  # of a sequence alone
    decode_doubles_at: float = 64.0  # other sequences in the batch
    decode_doubles_at_tokens: float = math.inf  # of context, over the whole batch
    cache_tokens: int = 1_000_000
    max_batch_size: int | None = None

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        uncached = tokens - cached
        mean_context = cached + uncached / 2
        slowdown = 1 + mean_context / self.prefill_doubles_at
        return uncached * slowdown / self.prefill_tokens_per_second

    def prefill_delay(self, tokens: int, cached: int) -> float:
        return 0.0

    def step_seconds(self, batch_size: int, batch_tokens: float) -> float:
        others = (batch_size - 1) / self.decode_doubles_at
        slowdown = 1 + others + batch_tokens / self.decode_doubles_at_tokens
        return slowdown / self.decode_tokens_per_second

    def holds(self, batch_size: int, batch_tokens: float) -> bool:
        return self.max_batch_size is None or batch_size <= self.max_batch_size


_Speed = Annotated[Number, Field(ge=0.001)]  # as for the flags; far less overflows a float


class _Keys(Block):
    model_config = ConfigDict(extra="ignore")


class _Sim(Block):
    prefill_tokens_per_second: _Speed | None = None
    prefill_doubles_at: _Speed | None = None
    decode_tokens_per_second: _Speed | None = None
    decode_doubles_at: _Speed | None = None
    decode_doubles_at_tokens: _Speed | None = None


class _KvCache(_Keys):
    enable_block_reuse: bool = True
    max_tokens: Size | None = None


class _WorkerArgs(_Keys):
    sim: _Sim = _Sim()
    kv_cache_config: _KvCache = _KvCache()
    max_batch_size: Size | None = None


def worker_model(config: Config, role: Role, **flags: Any) -> WorkerModel:
    """The section's own figures, with those flags laid over them that were given."""
    args = validate(_WorkerArgs, getattr(config, role).worker_args, f"{role}_servers")
    cache = args.kv_cache_config
    written = args.sim.model_dump() | {
        "cache_tokens": cache.max_tokens if cache.enable_block_reuse else 0,
        "max_batch_size": args.max_batch_size,
    }
    given = {k: v for source in (written, flags) for k, v in source.items() if v is not None}
    return replace(WorkerModel(), **given)
