"""The interface between a frontend and an engine: token ids in, deltas out."""

import logging
import sys
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta

from disagg_server.worker.cache_events import CacheEvent

log = logging.getLogger(__name__)

FinishReason = Literal["stop", "length"]
RequestType = Literal["context_and_generation", "context_only", "generation_only"]
GuideKind = Literal["json_object", "json_schema", "regex", "grammar", "structural_tag"]

# `checks.check_request` enforces these ranges.
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(ge=0.01, le=100)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
KV_TRANSFER_FAILED = "kv_transfer_failed"  # a RequestError's code: a new prefill may succeed


class RequestError(Exception):
    """The worker rejected the request, or could not serve it. The client sees the message."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class Unavailable(Exception):
    """A server-side failure: a retry may succeed. The client sees the message."""


def client_message(error: Exception) -> str:
    """The error message for the client. An unexpected error's details go only to the log."""
    if isinstance(error, RequestError | Unavailable):
        return str(error)
    log.error("A request failed", exc_info=error)
    return f"the worker failed with {type(error).__name__}; its log has the details"


@dataclass(frozen=True, slots=True)
class BadWord:
    """A token sequence that must not be generated."""

    text: str
    ids: tuple[int, ...]  # the last token is banned whenever the others have just appeared


@dataclass(frozen=True, slots=True)
class Guide:
    """A guided decoding constraint, such as a JSON schema or a regex."""

    kind: GuideKind
    text: str = ""  # empty only for `json_object`


@dataclass(frozen=True, slots=True)
class Lookahead:
    """The parameters of lookahead decoding."""

    max_window_size: Positive
    max_ngram_size: Positive
    max_verification_set_size: Count


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampling parameters, stop conditions and optional outputs."""

    max_tokens: Positive | None = None  # None: until the sequence is as long as the model allows
    min_tokens: Count = 0
    temperature: NotNegative = 1.0
    top_p: Fraction = 1.0
    top_k: Count = 0  # 0: every token
    min_p: Fraction = 0.0
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Factor = 1.0
    ignore_eos: bool = False
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: NumLogprobs | None = None  # how many alternatives to report; None: no logprobs at all

    # Each field below needs an engine that lists it in `EngineInfo.features`. None means unset.
    beam_width: Positive = 1
    num_beams_returned: Positive = 1  # the best of `beam_width`; not a feature of its own
    beam_width_array: tuple[Positive, ...] = ()
    beam_search_diversity_rate: NotNegative | None = None
    length_penalty: float | None = None
    early_stopping: Count | None = None
    top_p_min: Fraction | None = None
    top_p_reset_ids: Count | None = None
    top_p_decay: Fraction | None = None
    prompt_ignore_length: Count | None = None  # leading tokens that the penalties do not see
    no_repeat_ngram_size: Count | None = None
    bad_token_ids: frozenset[int] = frozenset()
    bad_words: tuple[BadWord, ...] = ()
    embedding_bias: tuple[float, ...] = ()  # added to the logits: one for each token id
    guided_decoding: Guide | None = None
    lookahead: Lookahead | None = None
    prompt_logprobs: NumLogprobs | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_encoder_output: bool = False
    return_perf_metrics: bool = False


@dataclass(frozen=True, slots=True)
class RankedLogprob:
    """One candidate token's logprob and rank, as a hand-off carries them."""

    token_id: int
    logprob: float
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor as raw bytes, so that frontends need neither NumPy nor torch."""

    data: bytes
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class Handoff:
    """Links a generation request to its context request. `kv/handoff.py` has the wire format."""

    request_id: int | None = None  # TensorRT-LLM's `ctx_request_id`
    first_tokens: tuple[int, ...] = ()  # one for each beam
    opaque_state: bytes | None = None  # how to reach the KV cache; only engines read it
    generation_first: bool = False  # both legs start together, and are matched by `shared_id`
    context_endpoint: str | None = None  # where the generation leg finds the context worker
    disagg_request_id: int | None = None  # chosen by whoever sends both legs
    context_dp_rank: int | None = None
    draft_tokens: tuple[int, ...] | None = None
    first_logprobs: tuple[float | tuple[RankedLogprob, ...], ...] | None = None
    first_logits: tuple[Tensor, ...] | None = None
    other: Mapping[str, Any] = field(default_factory=dict)  # newer fields, by their wire names

    @property
    def shared_id(self) -> int | None:
        return self.request_id if self.disagg_request_id is None else self.disagg_request_id


@dataclass(frozen=True, slots=True)
class Request:
    """A tokenized request, as a frontend passes it to an engine."""

    prompt: Sequence[int]
    sampling: Sampling
    type: RequestType = "context_and_generation"
    handoff: Handoff = field(default_factory=Handoff)
    cache_salt: str | None = None
    lora_id: int | None = None  # needs the feature `lora`; adapters are numbered from 1
    images: tuple[bytes, ...] = ()  # needs the feature `images`; each is an encoded image file


@dataclass(frozen=True, slots=True)
class Logprobs:
    """A token's logprob and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int  # 1 for the likeliest token
    top: tuple[tuple[int, float], ...]  # token id and logprob, likeliest first


@dataclass(frozen=True, slots=True)
class Token:
    """A token id, with its logprobs if the request asked for them."""

    id: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class PerfMetrics:
    """A request's timings, in seconds on a clock that the engine chooses. 0 means unknown."""

    arrival_time: float = 0.0
    first_scheduled_time: float = 0.0
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    kv_cache_transfer_start: float = 0.0
    kv_cache_transfer_end: float = 0.0
    kv_cache_size: int = 0  # bytes that were transferred


@dataclass(frozen=True, slots=True)
class Report:
    """A sequence's optional outputs: prompt logprobs, logits and metrics."""

    prompt_logprobs: Sequence[Token] = ()
    context_logits: bytes | None = None  # little-endian float32, a row for each token
    generation_logits: bytes | None = None
    perf_metrics: PerfMetrics | None = None
    spec_accepted_tokens: int = 0
    spec_draft_tokens: int = 0


@dataclass(slots=True)
class Delta:
    """One step of a sequence's output: a token, a finish reason, or both."""

    token: Token | None  # None only if the engine reports `finish_reason` after the last token
    finish_reason: FinishReason | None  # `stop`: the token, if any, is an EOS or a stop token
    cached_tokens: int
    handoff: Handoff | None = None  # set if a context request left KV cache to be claimed
    index: int = 0  # of the beam
    stop_token_id: int | None = None  # the stop token, if the engine left it out of `token`
    # Builds the report so far. Every delta needs it, because a stop string can end the sequence at
    # any token.
    report: Callable[[], Report] | None = None


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """An engine's limits, features and model shape. They do not change while it runs."""

    name: str
    simulated: bool
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    tokens_per_block: int
    context_endpoint: str
    features: frozenset[str] = frozenset()  # a subset of `checks.FEATURES`
    has_penalties: bool = True  # presence, frequency and repetition
    max_input_len: int | None = None  # None: `max_seq_len` - 1
    max_beam_width: int = 1
    hidden_size: int = 0  # these three are 0 where unknown
    num_layers: int = 0
    num_heads: int = 0
    version: str = ""
    backend: str = ""
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1


@dataclass(frozen=True, slots=True)
class Load:
    """An engine's current KV cache usage and request counts."""

    kv_blocks_used: int  # by requests and hand-offs; excludes blocks cached only for reuse
    kv_blocks_total: int
    requests_running: int
    requests_waiting: int


class Engine(Protocol):
    """Generates tokens. Every frontend works with any implementation."""

    @property
    def info(self) -> EngineInfo: ...

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Yield one delta per token. The request must have passed `checks.check_request`.

        Each returned beam ends with a `finish_reason`. A generation request first repeats the
        context leg's token. Raises RequestError or Unavailable. Closing or cancelling the generator
        aborts the request.
        """

    def release(self, handoff: Handoff) -> None:
        """Free the KV cache of a hand-off that this engine made and nobody will claim."""

    def take_events(self) -> Sequence[CacheEvent]:
        """The changes to the prefix cache since the last call, oldest first."""

    def stats(self) -> Mapping[str, int | str]: ...

    def load(self) -> Load: ...

    def fault(self) -> str | None:
        """Why the engine cannot serve, or None while it is healthy."""


class Tokenizer(Protocol):
    """Converts between text and token ids. It may be called from any thread."""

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
