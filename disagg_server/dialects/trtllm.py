"""TensorRT-LLM's hand-off: `disaggregated_params`.

Its workers reject any field that their version does not know, and the hand-off has grown with
every release. So we add as little as we can, copy what the context worker returns without reading
it, and drop its nulls.
"""

import base64
import re
import secrets
import struct
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct, json

from disagg_server.config.models import Config
from disagg_server.core.address import Address
from disagg_server.core.bounded import split_items
from disagg_server.core.errors import ApiError, Headers
from disagg_server.core.fields import (
    BAD_JSON,
    NULL,
    Fields,
    is_set,
    split_object,
    value,
)
from disagg_server.core.request import Request, has_media
from disagg_server.core.signing import SIGNATURE_HEADER, SIGNED_FIELDS, sign_handoff
from disagg_server.dialects.base import (
    AtOnce,
    Dialect,
    GenerationOnly,
    InTurn,
    Leg,
    Prefill,
    bad_context_reply,
    only_choice,
    unstreamed,
)
from disagg_server.dialects.continuing import only_text

PARAMS = "disaggregated_params"
_TOKEN_IDS = ("prompt_token_ids_b64", "prompt_token_ids")
_GENERATION_FIRST = 1
_MAX_STRIPPED_MESSAGES = 4096  # a longer history is cheaper to send than to look through

# A worker too old to know one of these gives the same answer without it.
_DISPENSABLE = frozenset(
    {"disagg_request_id", "ctx_usage", "ctx_dp_rank", "return_prompt_token_ids_b64"}
)
# Validation gives {"error": "text"}. The engine's own errors, also 400s, have a `message`.
_failed_validation = re.compile(rb'\s*\{\s*"error"\s*:\s*"').match
_says_unknown = re.compile(
    rb"(?i)extra inputs are not permitted|extra_forbidden|unknown field"
).search
_names_transfer = re.compile(r"(?i)\bkv[ _]?(?:cache[ _])?transfer|cache transceiver").search


class _Trtllm(Dialect):
    name = "trtllm"
    adopts_request_id = False
    tokenize_path = None
    continues_chat_by_ids = True

    def __init__(self, config: Config) -> None:
        self._config = config
        key = config.internal_request_auth_key
        self._key = key.get_secret_value() if key else None

    def why_unsplit(self, request: Request) -> str | None:
        # The best of several samples is known only to a worker that made them all.
        return "best_of" if request.best_of != request.n and not request.beam_search else None

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        """It is a 400, like a client's mistake. Never validation, which may quote a prompt."""
        if PARAMS not in leg.fields or _failed_validation(body):
            return False
        return error.code == "kv_transfer_failed" or _names_transfer(error.message) is not None

    def handoff_id(self, leg: Leg) -> object:
        return leg.fields[PARAMS].get("ctx_request_id") if leg.handoff_field else None

    def default_max_tokens(self, server_info: Mapping[str, Any]) -> int | None:
        """TensorRT-LLM has none. Our own worker, known by this key, has OpenAI's."""
        return super().default_max_tokens(server_info) if "simulated" in server_info else None

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """Not with media: the ids have its placeholders, which the worker would expand again."""
        if ids is None or not only_text(request):
            return None
        return {**request.fields, "prompt_token_ids": ids}

    def prompt_ids(self, context: Fields) -> list[int] | None:
        packed = value(context, "prompt_token_ids_b64")
        if not isinstance(packed, str):
            ids = value(context, "prompt_token_ids")
            return ids if isinstance(ids, list) else None
        try:
            return [token for (token,) in struct.iter_unpack("<i", base64.b64decode(packed))]
        except (ValueError, struct.error):
            return None

    def _new_id(self) -> int:
        """Workers keep the ids below 2^42 for themselves. Random ones need no coordination."""
        if self._config.node_id is None:
            return 1 << 62 | secrets.randbits(62)
        return 1 << 62 | self._config.node_id << 54 | secrets.randbits(54)

    def _signed(self, path: str, fields: Fields, params: Fields) -> Leg:
        fields[PARAMS] = params
        headers: Headers = ()
        if self._key is not None:
            signed = {name: value(params, name) for name in SIGNED_FIELDS}
            if signature := sign_handoff(self._key, signed):
                headers = ((SIGNATURE_HEADER.encode(), signature.encode()),)
        return Leg(path, fields, headers, PARAMS)


class ContextFirst(_Trtllm, InTurn):
    def context_request(self, request: Request) -> Leg:
        params = {"request_type": "context_only", "disagg_request_id": self._new_id()}
        if self._config.gen_tokids_ctxbytes and request.chat:
            params["return_prompt_token_ids_b64"] = True
        fields = unstreamed(request)
        fields[PARAMS] = params
        return Leg(request.path, fields, handoff_field=PARAMS)

    def verify(self, request: Request, reply: Fields) -> Prefill:
        choice = only_choice(request, reply)
        params = _params(choice)
        if _ended(choice, params):
            return Prefill(reply, None, _as_answer(request, reply))
        if not params:
            raise bad_context_reply(f"has no `{PARAMS}`; is its KV cache transceiver configured?")
        if not is_set(params, "ctx_request_id"):
            raise bad_context_reply(f"has no `ctx_request_id` in its `{PARAMS}`")

        handoff: Fields = {name: raw for name, raw in params.items() if raw != NULL}
        handoff["request_type"] = "generation_only"
        # The reply lists every field that its worker knows, so this tells us that it is safe.
        if "ctx_usage" in params and is_set(reply, "usage"):
            handoff["ctx_usage"] = reply["usage"]
        if _wants_one_token(request) and "remote_tail_start" not in handoff:
            return Prefill(reply, handoff, _as_answer(request, reply))
        return Prefill(reply, handoff)

    def generation_request(self, request: Request, prefill: Prefill) -> Leg:
        fields = dict(request.fields)
        if not _needs_original_prompt(request):
            self._use_token_ids(request, fields, prefill.reply)
        return self._signed(request.path, fields, prefill.handoff or {})

    def release_request(self, request: Request, prefill: Prefill) -> Leg:
        """No route frees the KV, so a generation worker must collect it, for one token."""
        leg = self.generation_request(request, prefill)
        fields = dict(leg.fields)
        for name in ("stream_options", "max_completion_tokens", "min_tokens"):
            fields.pop(name, None)
        fields.update(stream=False, max_tokens=1)
        return Leg(leg.path, fields, leg.headers, PARAMS)

    def left_unclaimed(self, status: int, body: bytes) -> bool:
        return status in (401, 403, 404, 413, 422, 429) or (
            status == 400 and _failed_validation(body) is not None
        )

    def rejected_fields(self, leg: Leg, status: int, body: bytes) -> frozenset[str]:
        if status != 400 or not (_failed_validation(body) or _says_unknown(body)):
            return frozenset()
        sent = _DISPENSABLE.intersection(leg.fields.get(PARAMS, ()))
        return frozenset(name for name in sent if name.encode() in body)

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


class GenerationFirst(_Trtllm, AtOnce):
    def requests(
        self, request: Request, context: Address, server_info: Mapping[str, Any]
    ) -> tuple[Leg, Leg]:
        request_id = self._new_id()
        shared = {"disagg_request_id": request_id, "schedule_style": _GENERATION_FIRST}
        context_fields = unstreamed(request)
        context_fields[PARAMS] = {"request_type": "context_only", **shared}

        advertised = server_info.get(PARAMS) or {}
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
        choices = reply.get("choices")
        return bool(choices and _ended(choices[0], _params(choices[0])))

    def as_answer(self, request: Request, reply: Fields) -> Fields:
        return _as_answer(request, reply)


class BenchmarkGenerationOnly(_Trtllm, GenerationOnly):
    def generation_request(self, request: Request) -> Leg:
        params = {"request_type": "generation_only", "first_gen_tokens": [7], "ctx_request_id": 1}
        return Leg(request.path, {**request.fields, "ignore_eos": True, PARAMS: params})


def _params(choice: Fields) -> Fields:
    try:
        return split_object(choice[PARAMS]) if is_set(choice, PARAMS) else {}
    except BAD_JSON:
        raise bad_context_reply(f"has `{PARAMS}` that are not an object") from None


def _ended(choice: Fields, params: Fields) -> bool:
    """Whether the first token ended the answer, so that the worker holds no KV."""
    unfinished = value(choice, "finish_reason") in ("length", "not_finished")
    return not unfinished and not is_set(params, "remote_tail_start")


def _wants_one_token(request: Request) -> bool:
    """The context worker has that token, and some generation workers would add a second."""
    ambiguous = not request.chat and is_set(request.fields, "max_completion_tokens")
    return request.max_tokens == 1 and not request.beam_search and not ambiguous


def _as_answer(request: Request, reply: Fields) -> Fields:
    """A context reply without what only a context-only request gets."""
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
