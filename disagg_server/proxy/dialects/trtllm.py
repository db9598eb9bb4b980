"""TensorRT-LLM's hand-off: `disaggregated_params`.

Its workers reject any field that their version does not know, and the hand-off has grown with
every release. So we add as little as we can, copy what the context worker returns without reading
it, and drop its nulls.
"""

import base64
import re
import struct
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from disagg_server.common.config.models import Config
from disagg_server.common.config.tenants import MAX_PRIORITY
from disagg_server.common.core.bounded import split_items
from disagg_server.common.core.errors import ApiError, Headers
from disagg_server.common.core.fields import (
    BAD_JSON,
    NULL,
    Fields,
    is_set,
    split_object,
    value,
    without,
)
from disagg_server.common.core.handoff_ids import new_disagg_request_id
from disagg_server.common.core.reply import usage_of
from disagg_server.common.core.request import Request, has_media
from disagg_server.common.core.signing import SIGNATURE_HEADER, SIGNED_FIELDS, sign_handoff
from disagg_server.proxy.dialects.base import (
    ConcurrentDialect,
    Dialect,
    GenerationOnly,
    Leg,
    Prefill,
    SequentialDialect,
    Target,
    bad_context_reply,
    only_choice,
    unstreamed,
)
from disagg_server.proxy.dialects.continuing import only_text

PARAMS = "disaggregated_params"
_TOKEN_IDS = ("prompt_token_ids_b64", "prompt_token_ids")
_GENERATION_FIRST = 1
_MAX_STRIPPED_MESSAGES = 4096  # a longer history is cheaper to send than to look through
_NOT_FOR_RELEASE = (
    *("stream_options", "max_completion_tokens", "min_tokens"),
    *("logprobs", "top_logprobs"),  # an older worker would fail for want of the first token's
)

# A worker too old to know one of these gives the same answer without it.
_DISPENSABLE = frozenset(
    {"disagg_request_id", "ctx_usage", "ctx_dp_rank", "return_prompt_token_ids_b64"}
)
# Validation gives {"error": "text"}. The engine's own errors, also 400s, have a `message`.
_failed_validation = re.compile(rb'\s*\{\s*"error"\s*:\s*"').match
_says_unknown = re.compile(
    rb"(?i)extra inputs are not permitted|extra_forbidden|unknown field"
).search
# Without attention DP, a transfer that times out is reported only as "Request N timed out".
# The engine times out nothing else.
_names_transfer = re.compile(
    r"(?i)\bkv[ _]?(?:cache[ _])?transfer|cache transceiver|(?:^|: )Request \d+ timed out"
).search
_SHUTTING_DOWN = "LLM is shutting down"
# TensorRT-LLM's message, or our own worker's.
_BAD_SIGNATURE = f"Invalid internal disaggregated request authentication|the {SIGNATURE_HEADER} "
_names_signature = re.compile(_BAD_SIGNATURE).match
# A failed forward pass is reported in the words of PyTorch or of the C++ runtime.
_names_engine_failure = re.compile(
    rf"{_SHUTTING_DOWN}|CUDA (?:runtime |driver )?error|CUDA out of memory|NCCL error"
    r"|CU(?:BLAS|DNN)_STATUS_[A-Z_]{1,32}"
).search
# Refusals that come before a generation worker asks for the KV. Only a message's start counts,
# since the rest may quote the request.
_refused_before_transfer = re.compile(
    rf'"message"\s*:\s*"(?:{_SHUTTING_DOWN}|{_BAD_SIGNATURE}'
    r"|The sum of prompt length|Request beam width)".encode()
).search


class _Trtllm(Dialect):
    """What TensorRT-LLM's dialects share."""

    name = "trtllm"
    adopts_request_id = False
    tokenize_path = None
    continues_chat_by_ids = True
    dispensable: ClassVar[frozenset[str]] = frozenset()  # of the hand-off's fields

    def __init__(self, config: Config) -> None:
        self._config = config
        key = config.internal_request_auth_key
        self._key = key.get_secret_value() if key else None

    def why_unsplit(self, request: Request) -> str | None:
        # The best of several samples is known only to a worker that made them all.
        return "best_of" if request.best_of != request.n and not request.beam_search else None

    def with_priority(self, leg: Leg, priority: int, worker: Target) -> Leg:
        """From 0 to 1, and 0.5 by default. Only a refusal shows that a worker is too old for it."""
        if not priority or _is_our_worker(worker.server_info):
            return leg
        fields = {**leg.fields, "priority": 0.5 + priority / (2 * MAX_PRIORITY)}
        return replace(leg, fields=fields, optional=("priority",))

    def rejected_fields(self, leg: Leg, status: int, body: bytes) -> frozenset[str]:
        if status != 400 or not (_failed_validation(body) or _says_unknown(body)):
            return frozenset()
        sent = self.dispensable.intersection(leg.fields.get(PARAMS, ())).union(leg.optional)
        return frozenset(name for name in sent if name.encode() in body)

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        """A failed transfer is a 400, like a client's mistake, so only its message identifies it.

        Validation errors are never matched, since they may quote the prompt.
        """
        if PARAMS not in leg.fields or _failed_validation(body):
            return False
        return error.code == "kv_transfer_failed" or _names_transfer(error.message) is not None

    def own_fault(self, error: ApiError, body: bytes) -> ApiError | None:
        """The server answers nearly every exception with a 400."""
        if error.status != 400 or _failed_validation(body):
            return None
        if _names_signature(error.message):
            problem = (
                "The worker refused the hand-off's signature. "
                "Give the proxy and the workers the same internal_request_auth_key."
            )
            return ApiError(502, problem)
        if found := _names_engine_failure(error.message):
            return ApiError(502, f"The worker's engine failed: {found[0]}.")
        return None

    def handoff_id(self, leg: Leg) -> object:
        return leg.fields[PARAMS].get("ctx_request_id") if leg.handoff_field else None

    def default_max_tokens(self, server_info: Mapping[str, Any]) -> int | None:
        """TensorRT-LLM has no default limit. Our own worker has OpenAI's, of 16 tokens."""
        return super().default_max_tokens(server_info) if _is_our_worker(server_info) else None

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """None for a chat with media: the worker would expand the placeholders in `ids` again."""
        if ids is None or not only_text(request):
            return None
        return {**request.fields, "prompt_token_ids": ids}

    def asking_for_prompt_ids(self, leg: Leg, worker: Target) -> Leg:
        """TensorRT-LLM gives the ids only in a context reply."""
        if not _is_our_worker(worker.server_info):
            return leg
        return Leg(leg.path, {**leg.fields, "return_prompt_token_ids": True})

    def prompt_ids(self, context: Fields) -> list[int] | None:
        packed = value(context, "prompt_token_ids_b64")
        if not isinstance(packed, str):
            ids = value(context, "prompt_token_ids")
            return ids if isinstance(ids, list) else None
        try:
            return [token for (token,) in struct.iter_unpack("<i", base64.b64decode(packed))]
        except (ValueError, struct.error):
            return None

    def _signed(self, path: str, fields: Fields, params: Fields) -> Leg:
        fields[PARAMS] = params
        headers: Headers = ()
        if self._key is not None:
            signed = {name: value(params, name) for name in SIGNED_FIELDS}
            if signature := sign_handoff(self._key, signed):
                headers = ((SIGNATURE_HEADER.encode(), signature.encode()),)
        return Leg(path, fields, headers, PARAMS)


class ContextFirst(_Trtllm, SequentialDialect):
    """TensorRT-LLM's default order: the generation leg follows the context worker's reply."""

    dispensable = _DISPENSABLE

    def context_request(self, request: Request, worker: Target) -> Leg:
        request_id = new_disagg_request_id(self._config.node_id)
        params = {"request_type": "context_only", "disagg_request_id": request_id}
        if self._config.gen_tokids_ctxbytes and request.chat:
            params["return_prompt_token_ids_b64"] = True
        fields = unstreamed(request)
        fields[PARAMS] = params
        return Leg(request.path, fields, handoff_field=PARAMS)

    def verify(self, request: Request, leg: Leg, reply: Fields) -> Prefill:
        choice = only_choice(request, reply)
        params = _params(choice)
        ended = _ended(choice, params)
        if (ended and not is_set(params, "ctx_request_id")) or (not params and _ran_whole(reply)):
            return Prefill(reply, None, _as_answer(request, reply))
        if not params:
            raise bad_context_reply(f"has no `{PARAMS}`. Give it a cache_transceiver_config")
        if not is_set(params, "ctx_request_id"):
            raise bad_context_reply(f"has no `ctx_request_id` in its `{PARAMS}`")

        handoff: Fields = {name: raw for name, raw in params.items() if raw != NULL}
        handoff["request_type"] = "generation_only"
        # The reply lists every field that its worker knows, so `ctx_usage` is safe to send.
        if "ctx_usage" in params and is_set(reply, "usage"):
            handoff["ctx_usage"] = reply["usage"]
        if ended or (_wants_one_token(request) and "remote_tail_start" not in handoff):
            return Prefill(reply, handoff, _as_answer(request, reply))
        if "first_gen_log_probs" in handoff:
            return Prefill(reply, handoff)
        return Prefill(reply, handoff, unsplit=_needs_first_logprobs(request, params))

    def generation_request(self, request: Request, prefill: Prefill) -> Leg:
        fields = dict(request.fields)
        if not _needs_original_prompt(request):
            self._use_token_ids(request, fields, prefill.reply)
        return self._signed(request.path, fields, prefill.handoff or {})

    def release_request(self, request: Request, prefill: Prefill) -> Leg:
        """No route frees the KV, so a generation worker must collect it, for one token."""
        leg = self.generation_request(request, prefill)
        fields = without(leg.fields, *_NOT_FOR_RELEASE)
        fields.update(stream=False, max_tokens=1)
        return Leg(leg.path, fields, leg.headers, PARAMS)

    def left_unclaimed(self, leg: Leg, status: int, body: bytes) -> bool:
        return status in (401, 403, 404, 413, 422, 429) or (
            status == 400 and bool(_failed_validation(body) or _refused_before_transfer(body))
        )

    def cancel_strands_kv(self, server_info: Mapping[str, Any]) -> bool:
        """TensorRT-LLM looks for a closed connection once a second, and a prefill may end first.

        And a generation worker that drops a queued request does not tell the context worker.
        """
        return not _is_our_worker(server_info)

    def _use_token_ids(self, request: Request, fields: Fields, reply: Fields) -> None:
        """Spare the generation worker a second tokenisation, where the reply has the ids."""
        if not request.chat:
            if is_set(reply, "prompt_token_ids"):
                fields["prompt"] = reply["prompt_token_ids"]
            return
        name = next((name for name in _TOKEN_IDS if is_set(reply, name)), None)
        if name is None:
            return
        fields.pop("prompt_token_ids", None)
        fields[name] = reply[name]
        if not self._config.gen_strip_message_history:
            return
        messages = split_items(fields["messages"], _MAX_STRIPPED_MESSAGES)
        if messages and not has_media(fields["messages"]):
            *history, last = messages
            fields["messages"] = [*filter(_declares_tools, history), last]


class GenerationFirst(_Trtllm, ConcurrentDialect):
    """`schedule_style: generation_first`: both legs start together, under one request id."""

    def why_unsplit(self, request: Request) -> str | None:
        # The first token of each beam, and its score, travel only in a context reply.
        return "beam_search" if _has_beams(request) else super().why_unsplit(request)

    def requests(self, request: Request, context: Target) -> tuple[Leg, Leg]:
        request_id = new_disagg_request_id(self._config.node_id)
        shared = {"disagg_request_id": request_id, "schedule_style": _GENERATION_FIRST}
        context_fields = unstreamed(request)
        context_fields[PARAMS] = {"request_type": "context_only", **shared}

        advertised = context.server_info.get(PARAMS) or {}
        params = {name: item for name, item in advertised.items() if item not in (None, [])}
        if isinstance(params.get("ctx_info_endpoint"), list):
            params["ctx_info_endpoint"] = params["ctx_info_endpoint"][0]
        if "ctx_info_endpoint" not in params:
            raise ApiError(
                502,
                "The context worker's /server_info has no `ctx_info_endpoint`, which "
                "`schedule_style: generation_first` needs. Only the Python transceiver gives one.",
            )
        params.update(shared, request_type="generation_only", ctx_request_id=request_id)
        generation = self._signed(request.path, dict(request.fields), params)
        return Leg(request.path, context_fields), generation

    def context_always_answers(self, request: Request) -> bool:
        return _wants_one_token(request)

    def ended_at_context(self, reply: Fields) -> bool:
        if not (choices := reply.get("choices")):
            return False
        params = _params(choices[0])
        return _ended(choices[0], params) and not is_set(params, "ctx_request_id")

    def as_answer(self, request: Request, reply: Fields) -> Fields:
        return _as_answer(request, reply)


class BenchmarkGenerationOnly(_Trtllm, GenerationOnly):
    """TRTLLM_DISAGG_BENCHMARK_GEN_ONLY: generation workers get a dummy hand-off, and no KV."""

    def generation_request(self, request: Request) -> Leg:
        params = {"request_type": "generation_only", "first_gen_tokens": [7], "ctx_request_id": 1}
        return Leg(request.path, {**request.fields, "ignore_eos": True, PARAMS: params})


def _params(choice: Fields) -> Fields:
    try:
        return split_object(choice[PARAMS]) if is_set(choice, PARAMS) else {}
    except BAD_JSON:
        raise bad_context_reply(f"has `{PARAMS}` that are not an object") from None


def _ended(choice: Fields, params: Fields) -> bool:
    """Whether the first token ended the answer.

    The worker may hold KV even so, since it matches stop strings after the engine has offered it.
    The reply then has a `ctx_request_id`.
    """
    unfinished = value(choice, "finish_reason") in ("length", "not_finished")
    return not unfinished and not is_set(params, "remote_tail_start")


def _ran_whole(reply: Fields) -> bool:
    """Older workers ignore `disaggregated_params` in a gpt-oss chat, and generate the answer."""
    tokens = (usage_of(reply) or {}).get("completion_tokens")
    return isinstance(tokens, int) and tokens > 1


def _needs_first_logprobs(request: Request, params: Fields) -> str | None:
    """Why a hand-off without the first token's logprobs cannot serve this request, if so."""
    if _has_beams(request):
        return "beam_search"  # workers that can hand beams over put scores in `first_gen_log_probs`
    if "first_gen_log_probs" not in params and value(request.fields, "logprobs"):
        return "logprobs"
    return None


def _has_beams(request: Request) -> bool:
    return request.beam_search and request.best_of > 1


def _is_our_worker(server_info: Mapping[str, Any]) -> bool:
    return "simulated" in server_info


def _wants_one_token(request: Request) -> bool:
    """Whether the context worker's token is the answer. Some generation workers would add one."""
    ambiguous = not request.chat and is_set(request.fields, "max_completion_tokens")
    return request.max_tokens == 1 and not request.beam_search and not ambiguous


def _as_answer(request: Request, reply: Fields) -> Fields:
    """A context reply as a client should see it: no unasked-for ids, and no `not_finished`."""
    answer = dict(reply)
    if not value(request.fields, "return_token_ids"):
        answer.pop("prompt_token_ids", None)
    answer["choices"] = [
        choice | {"finish_reason": "length"}
        if value(choice, "finish_reason") == "not_finished"
        else dict(choice)
        for choice in reply["choices"]
    ]
    return answer


def _needs_original_prompt(request: Request) -> bool:
    if not request.chat:
        return request.echo  # token ids would echo as nothing
    # A worker refuses a named tool together with token ids.
    return bytes(request.fields.get("tool_choice", NULL)).startswith(b"{")


class _Message(Struct):
    """The keys of a message that `_declares_tools` needs. Any others are skipped."""

    role: str = ""
    tools: Raw = NULL


_decode_message = json.Decoder(_Message).decode


def _declares_tools(message: Any) -> bool:
    """The generation worker parses calls to the tools that a system message declares."""
    try:
        found = _decode_message(message)
    except BAD_JSON:
        return False
    return found.tools != NULL and found.role == "system"
