"""How fast a simulated worker is, and how much it caches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol

from pydantic import ConfigDict, Field

from disagg_server.common.config.errors import validate
from disagg_server.common.config.fields import Block, Number, Size
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.roles import Role
from disagg_server.planner.simulator.curves import Curves


class Speeds(Protocol):
    """What a replay needs to know of a worker."""

    @property
    def cache_tokens(self) -> int:
        """The most that the prefix cache holds."""

    @property
    def kv_tokens(self) -> int | None:
        """The memory that running requests share with the cache. None: they take none."""

    @property
    def max_batch_size(self) -> int | None: ...

    @property
    def max_num_tokens(self) -> int | None:
        """The prompt tokens in one step. None: it prefills one whole prompt at a time."""

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        """The worker's time that a prompt takes while the worker is kept busy."""

    def prefill_overhead(self, step_tokens: int) -> float:
        """The time that a prefill step takes beyond its prompts' `prefill_seconds`."""

    def prefill_delay(self, tokens: int, cached: int) -> float:
        """From the end of a prompt's last step to its first token. The worker is free meanwhile."""

    def step_seconds(self, batch_size: int, batch_tokens: float) -> float:
        """The time of one decode step."""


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

    @property
    def kv_tokens(self) -> None:
        """As in the `sim` engine, running requests take no memory."""

    @property
    def max_num_tokens(self) -> None:
        """As in the `sim` engine, prompts are not batched."""

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        uncached = tokens - cached
        mean_context = cached + uncached / 2
        slowdown = 1 + mean_context / self.prefill_doubles_at
        return uncached * slowdown / self.prefill_tokens_per_second

    def prefill_overhead(self, step_tokens: int) -> float:
        return 0.0

    def prefill_delay(self, tokens: int, cached: int) -> float:
        return 0.0

    def step_seconds(self, batch_size: int, batch_tokens: float) -> float:
        others = (batch_size - 1) / self.decode_doubles_at
        slowdown = 1 + others + batch_tokens / self.decode_doubles_at_tokens
        return slowdown / self.decode_tokens_per_second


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
    max_num_tokens: Size | None = None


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


def profiled_model(
    config: Config, role: Role, profiles: Sequence[Curves], cache_tokens: int | None = None
) -> Curves:
    """The role's profile, with the limits that the section or `cache_tokens` sets laid over it.

    Context workers get the first profile that measured prefill, and generation workers the last
    that measured decode.
    """
    phase = "prefill" if role == "context" else "decode"
    able = [each for each in profiles if getattr(each.profile, phase)]
    if not able:
        raise StartupError(f"no profile has {phase} measurements. Add one with --profile.")
    chosen = able[0] if role == "context" else able[-1]
    args = validate(_WorkerArgs, getattr(config, role).worker_args, f"{role}_servers")
    limits = {
        "kv_tokens": cache_tokens or args.kv_cache_config.max_tokens,
        "max_batch_size": args.max_batch_size,
    }
    worker = chosen.worker.model_copy(update={k: v for k, v in limits.items() if v})
    # A generation worker prefills too, where a request skips its context leg.
    prefill = chosen.profile.prefill or next(
        (each.profile.prefill for each in profiles if each.profile.prefill), ()
    )
    profile = chosen.profile.model_copy(update={"worker": worker, "prefill": prefill})
    model = Curves(chosen.name, profile, args.max_num_tokens)
    if cache_tokens == 0 or not args.kv_cache_config.enable_block_reuse:
        model.cache_tokens = 0
    return model
