"""A hand-off on the wire: TensorRT-LLM's `disaggregated_params`, with its bytes in base64."""

import base64
import hmac
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from disagg_server.common.core.signing import SIGNATURE_HEADER, sign_handoff
from disagg_server.worker.engine import (
    Count,
    Handoff,
    Logprobs,
    RankedLogprob,
    RequestError,
    RequestType,
    Tensor,
    Token,
)

GENERATION_FIRST: Literal[1] = 1


class TokenDetails(Struct):
    """The `prompt_tokens_details` of a `Usage`."""

    cached_tokens: Count | None = None


class Usage(Struct):
    """OpenAI's `usage` object, as a context worker reports it."""

    prompt_tokens: Count = 0
    completion_tokens: Count | None = 0
    total_tokens: Count = 0
    prompt_tokens_details: TokenDetails | None = None

    @property
    def cached_tokens(self) -> int:
        details = self.prompt_tokens_details
        return (details.cached_tokens or 0) if details else 0


class DisaggregatedParams(Struct, forbid_unknown_fields=True, kw_only=True):
    """The `disaggregated_params` field of a request or a reply."""

    request_type: RequestType
    first_gen_tokens: tuple[int, ...] | None = None
    first_gen_log_probs: tuple[float | tuple[RankedLogprob, ...], ...] | None = None
    first_gen_logits: tuple[Tensor, ...] | None = None
    ctx_request_id: int | None = None
    encoded_opaque_state: str | None = None
    draft_tokens: tuple[int, ...] | None = None
    disagg_request_id: int | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | None = None
    schedule_style: Literal[0, 1] | None = None
    # These are for an HTTP frontend, and mean nothing to an engine.
    ctx_usage: Usage | None = None
    return_prompt_token_ids_b64: bool = False
    resolved_thinking: bool | None = None


def to_params(handoff: Handoff, type: RequestType) -> DisaggregatedParams:
    state = handoff.opaque_state
    return DisaggregatedParams(
        request_type=type,
        first_gen_tokens=handoff.first_tokens or None,
        first_gen_log_probs=handoff.first_logprobs,
        first_gen_logits=handoff.first_logits,
        ctx_request_id=handoff.request_id,
        encoded_opaque_state=None if state is None else base64.b64encode(state).decode(),
        draft_tokens=handoff.draft_tokens,
        disagg_request_id=handoff.disagg_request_id,
        ctx_dp_rank=handoff.context_dp_rank,
        ctx_info_endpoint=handoff.context_endpoint,
        schedule_style=GENERATION_FIRST if handoff.generation_first else None,
    )


def from_params(params: DisaggregatedParams, other: Mapping[str, Any] | None = None) -> Handoff:
    state = params.encoded_opaque_state
    try:
        opaque_state = None if state is None else base64.b64decode(state, validate=True)
    except ValueError:
        name = "encoded_opaque_state"
        raise RequestError(f"{name} is not base64", param=name) from None
    return Handoff(
        request_id=params.ctx_request_id,
        first_tokens=params.first_gen_tokens or (),
        opaque_state=opaque_state,
        generation_first=params.schedule_style == GENERATION_FIRST,
        context_endpoint=params.ctx_info_endpoint,
        disagg_request_id=params.disagg_request_id,
        context_dp_rank=params.ctx_dp_rank,
        draft_tokens=params.draft_tokens,
        first_logprobs=params.first_gen_log_probs,
        first_logits=params.first_gen_logits,
        other=other or {},
    )


def encode_handoff(handoff: Handoff, type: RequestType) -> dict[str, Any]:
    """Encode as plain JSON values. Unset fields are omitted: an older worker may reject them."""
    values = msgspec.json.decode(msgspec.json.encode(to_params(handoff, type)))
    kept = {name: item for name, item in values.items() if item is not None and item is not False}
    return {**handoff.other, **kept}


def decode_handoff(values: object) -> tuple[Handoff, RequestType]:
    """Decode from plain JSON values. Unknown fields are kept, in `Handoff.other`."""
    name = "disaggregated_params"
    try:
        given = msgspec.convert(values, dict[str, Any])
        other = {key: item for key, item in given.items() if item is not None}
        known = {k: other.pop(k) for k in DisaggregatedParams.__struct_fields__ if k in other}
        params = msgspec.convert(known, DisaggregatedParams)
    except msgspec.ValidationError as error:
        raise RequestError(f"{name}: {error}", param=name) from None
    return from_params(params, other), params.request_type


def check_signature(key: str | None, params: DisaggregatedParams, signature: str | None) -> None:
    """With an auth key, raise RequestError unless the hand-off has a valid signature.

    The engine then connects to any address that a hand-off names, so this check is its only guard.
    """
    expected = sign_handoff(key, msgspec.structs.asdict(params)) if key else None
    if expected and not hmac.compare_digest(expected.encode(), (signature or "").encode()):
        raise RequestError(
            f"the {SIGNATURE_HEADER} header is missing or wrong: "
            "give the proxy and the workers the same internal_request_auth_key"
        )


def ranked_logprobs(token: Token) -> tuple[tuple[RankedLogprob, ...]] | None:
    """A first token's logprobs, as a hand-off carries them."""
    if token.logprobs is None:
        return None
    ranked = {id: (logprob, rank) for rank, (id, logprob) in enumerate(token.logprobs.top, 1)}
    ranked[token.id] = token.logprobs.logprob, token.logprobs.rank
    return (tuple(RankedLogprob(id, *scored) for id, scored in ranked.items()),)


def first_token(handoff: Handoff, num_logprobs: int | None) -> Token | None:
    """The first token of the first beam, with its logprobs if requested and present."""
    if not handoff.first_tokens:
        return None
    id = handoff.first_tokens[0]
    if num_logprobs is None or not handoff.first_logprobs:
        return Token(id)
    entries = handoff.first_logprobs[0]
    if not isinstance(entries, tuple):
        entries = (RankedLogprob(id, entries),)
    entries = tuple(sorted(entries, key=lambda entry: -entry.logprob))
    top = tuple((entry.token_id, entry.logprob) for entry in entries[:num_logprobs])
    for rank, entry in enumerate(entries, 1):
        if entry.token_id == id:
            return Token(id, Logprobs(entry.logprob, entry.rank or rank, top))
    return Token(id)
