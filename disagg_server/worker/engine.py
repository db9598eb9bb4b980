"""The seam between a front and an engine: token ids in, deltas out."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

FinishReason = Literal["stop", "length"]
RequestType = Literal["context_and_generation", "context_only", "generation_only"]


class RequestError(Exception):
    """A request that this worker will not or could not serve. Its client reads the message."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int | None = None  # None: until the sequence is as long as the model allows
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: every token
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report; None: no logprobs at all


@dataclass(frozen=True, slots=True)
class Handoff:
    """What ties a generation request to its context request."""

    request_id: int | None = None
    first_token: int | None = None
    opaque_state: bytes | None = None  # how to reach the KV cache; only engines read it
    generation_first: bool = False  # both legs start at once, and meet under `request_id`
    context_endpoint: str | None = None  # where they meet


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    type: RequestType = "context_and_generation"
    handoff: Handoff = Handoff()
    cache_salt: str | None = None


@dataclass(frozen=True, slots=True)
class Logprobs:
    logprob: float
    rank: int  # 1 for the likeliest token
    top: tuple[tuple[int, float], ...]  # token id and logprob, likeliest first


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprobs: Logprobs | None = None


@dataclass(slots=True)
class Delta:
    token: Token
    finish_reason: FinishReason | None  # `stop`: this token is an EOS or a stop token
    cached_tokens: int
    handoff: Handoff | None = None  # the KV cache that a context request left waiting


@dataclass(frozen=True, slots=True)
class EngineInfo:
    name: str
    simulated: bool
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    tokens_per_block: int
    context_endpoint: str


@dataclass(frozen=True, slots=True)
class CacheCreated:
    num_blocks: int


@dataclass(frozen=True, slots=True)
class BlocksStored:
    parent_hash: int | None  # None: the blocks start a prompt
    hashes: Sequence[int]  # unsigned, of 64 bits
    tokens: Sequence[int]  # `tokens_per_block` for each hash
    cache_salt: str | None


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    hashes: Sequence[int]


CacheChange = CacheCreated | BlocksStored | BlocksRemoved


@dataclass(frozen=True, slots=True)
class CacheEvent:
    id: int  # from 0; one that is skipped was dropped unread
    change: CacheChange


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """One delta for each token, or RequestError. Closing or cancelling it is the abort."""

    def release(self, handoff: Handoff) -> None:
        """Free the KV cache of a hand-off that this engine made and nobody will claim."""

    def take_events(self) -> Sequence[CacheEvent]:
        """The changes to the prefix cache since the last call, oldest first."""

    def stats(self) -> Mapping[str, int | str]: ...


class Tokenizer(Protocol):
    """May be called from any thread."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        template: str | None,
        variables: Mapping[str, Any],
    ) -> str:
        """The prompt for a conversation, from `template` or else the model's own.

        Raises TemplateFailed or RequestError.
        """
