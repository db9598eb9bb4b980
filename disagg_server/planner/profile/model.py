"""A profile, as its JSON file has it. docs/reference/sizing.md describes each field.

Every later release must read these files. So a field is never renamed, removed or given another
meaning, and a new one is optional. `VERSION` rises only for what an older reader would misread.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from disagg_server.common.config.fields import AnyCase, Integer, Number

FORMAT = "disagg-server-profile"
VERSION = 1

Phase = Literal["prefill", "decode"]
# An older reader would refuse a new kind, so `mixed` stands for all the others.
Kind = Literal["tp", "tep", "dep", "mixed"]
PHASES: tuple[Phase, ...] = ("prefill", "decode")
EMBEDDED_ENGINES = ("torch", "cpu", "sim")

_Amount = Annotated[Number, Field(ge=1e-9, le=1e12)]
_Count = Annotated[Integer, Field(ge=1, le=10**12)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class PrefillPoint(_Record):
    """The prefill speed at one prompt length."""

    prompt_tokens: _Count
    first_token_seconds: _Amount  # of one prompt on an idle worker
    tokens_per_second: _Amount  # with several such prompts sent at once


class DecodePoint(_Record):
    """The decode speed at one batch size and context length."""

    prompt_tokens: _Count  # the points that share it are one sweep
    context_tokens: _Count  # a sequence's mean length while it was timed
    concurrency: _Count
    inter_token_seconds: _Amount
    tokens_per_second: _Amount


class Launch(_Record):
    """How `profile` started the worker."""

    model: str | None = None
    args: dict[str, Any] = Field(default={})


class WorkerFacts(_Record):
    """The profiled worker's model, GPUs and limits. None means unknown."""

    model: Annotated[str, Field(min_length=1)]
    engine: str | None = None
    simulated: bool
    gpus: _Count
    parallelism: Annotated[Kind, AnyCase]
    context_limit: _Count | None = None
    kv_tokens: _Count | None = None  # over all its ranks
    max_batch_size: _Count | None = None
    launch: Launch | None = None

    @property
    def layout(self) -> str:
        return f"{self.parallelism}{self.gpus}"

    @property
    def attention_ranks(self) -> int:
        """How many parts of the worker take requests of their own."""
        return self.gpus if self.parallelism == "dep" else 1

    @property
    def longest_sequence(self) -> int | None:
        per_rank = self.kv_tokens and self.kv_tokens // self.attention_ranks
        return min(filter(None, (self.context_limit, per_rank)), default=None)


class Profile(_Record):
    """One worker's measured prefill and decode speeds, and what is known of the worker."""

    format: str = FORMAT
    version: int = VERSION
    written_by: str | None = None
    measured_at: str | None = None
    complete: bool
    worker: WorkerFacts
    notes: tuple[str, ...] = ()
    prefill: tuple[PrefillPoint, ...] = ()
    decode: tuple[DecodePoint, ...] = ()
