"""How vLLM and TensorRT-LLM workers read a request and spell a reply. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from benchmarks.scripted import script
from benchmarks.scripted.ledger import Ledger

Json = dict[str, Any]


class Unscripted(Exception):
    """A real worker would refuse this request, or would do work that the script leaves out."""


class Body(msgspec.Struct):
    messages: Raw = Raw()
    prompt: Raw = Raw()
    prompt_token_ids: Raw = Raw()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    user: str | None = None  # one of `script.CHUNKS`
    return_token_ids: bool | None = None
    kv_transfer_params: Json | None = None
    disaggregated_params: Json | None = None


@dataclass(slots=True)
class Request:
    body: Body
    chat: bool
    prompt: bytes
    is_token_ids: bool
    serial: int
    num_prompt_tokens: int
    num_tokens: int
    cached_tokens: int = 0

    @classmethod
    def parse(cls, data: bytes) -> "Request":
        try:
            body = msgspec.json.decode(data, type=Body)
        except msgspec.DecodeError as error:
            raise Unscripted(str(error)) from error
        chat = bool(body.messages)
        prompt = bytes(body.messages or body.prompt)
        serial = script.serial_of(prompt)
        if serial is None:
            raise Unscripted("the prompt does not begin with a serial number")
        if body.stream_options and not body.stream:
            raise Unscripted("stream_options needs stream")
        if body.stream_options and body.stream_options.get("continuous_usage_stats"):
            raise Unscripted("continuous_usage_stats is not scripted")
        is_ids = not chat and prompt.startswith(b"[")
        size = prompt.count(b",") + 1 if is_ids else len(prompt) // script.BYTES_PER_TOKEN + 1
        num_tokens = body.max_completion_tokens or body.max_tokens or 16
        return cls(body, chat, prompt, is_ids, serial, size, num_tokens)

    def token_ids(self) -> bytes:
        if self.is_token_ids:
            return self.prompt
        return script.token_ids(self.serial, self.num_prompt_tokens)


class Dialect(ABC):
    """Replies carry the null fields that real ones do, because a proxy pays for every byte."""

    owned_by: ClassVar[str]
    version: ClassVar[str]
    usage_by_default: ClassVar[bool]
    reply_fields: ClassVar[Json]
    message_fields: ClassVar[Json]
    choice_fields: ClassVar[Json]
    chunk_choice_fields: ClassVar[Json]

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._handoff_ids = count(1)

    @abstractmethod
    def prefill(self, request: Request) -> Json:
        """Issue a hand-off, and return the context reply."""

    @abstractmethod
    def claim(self, request: Request) -> None:
        """Enter the hand-off of a generation request in the ledger."""

    def reply(self, request: Request, num_tokens: int) -> Json:
        text = "".join(script.answer_tokens(request.serial, num_tokens))
        message = {"role": "assistant", "content": text, **self.message_fields}
        choice = _choice({"message": message} if request.chat else {"text": text}, "length")
        return {
            **_envelope(request, "chat.completion"),
            "choices": [choice | self.choice_fields],
            "usage": _usage(request, num_tokens),
            **self.reply_fields,
        }

    def events(self, request: Request) -> Iterator[list[bytes]]:
        """The events of a stream, in one group for each token."""
        envelope = _envelope(request, "chat.completion.chunk")

        with_ids, kind = request.body.return_token_ids, request.body.user
        places = count()
        once = {"prompt_token_ids": Raw(request.token_ids())} if with_ids else {}

        def event(delta: Json, finish_reason: str | None = None) -> bytes:
            content = {"delta": delta} if request.chat else {"text": delta["content"]}
            choice = _choice(content, finish_reason) | self.chunk_choice_fields
            chunk = envelope | {"choices": [choice]}
            if token := delta["content"]:
                if with_ids:
                    choice["token_ids"] = [1000 + len(token)] * (3 if kind == "tokens" else 1)
                choice.update(_carrying(kind, token, next(places)))
            (chunk if request.chat else choice).update(once)
            once.clear()
            return _event(chunk)

        *tokens, last = script.answer_tokens(request.serial, request.num_tokens)
        group = [event({"role": "assistant", "content": ""})] if request.chat else []
        for token in tokens:
            yield [*group, event({"content": token})]
            group = []
        group.append(event({"content": last}, "length"))
        options = request.body.stream_options
        if options is not None and options.get("include_usage", self.usage_by_default):
            usage = _usage(request, request.num_tokens)
            group.append(_event(envelope | {"choices": [], "usage": usage}))
        yield [*group, b"data: [DONE]\n\n"]


class Vllm(Dialect):
    owned_by = "vllm"
    version = "0.32.0"
    usage_by_default = False
    reply_fields: ClassVar[Json] = {
        "system_fingerprint": "vllm-0.32.0-5c1e07b2",
        **dict.fromkeys(["service_tier", "prompt_logprobs", "prompt_token_ids", "prompt_text"]),
        **dict.fromkeys(["kv_transfer_params", "ec_transfer_params", "metrics"]),
    }
    message_fields = dict.fromkeys(
        ["refusal", "annotations", "audio", "function_call", "reasoning"]
    )
    choice_fields = dict.fromkeys(["stop_reason", "token_ids", "routed_experts"])
    chunk_choice_fields = dict.fromkeys(["token_ids"])

    _TOKENS_PER_BLOCK = 16

    def prefill(self, request: Request) -> Json:
        if not (request.body.kv_transfer_params or {}).get("do_remote_decode"):
            raise Unscripted("a prefill request needs kv_transfer_params.do_remote_decode")
        if request.body.stream or request.num_tokens != 1:
            raise Unscripted("a prefill request asks for one token, unstreamed")
        reply = self.reply(request, 1)
        handoff = f"{reply['id']}-{next(self._handoff_ids):08x}"
        self._ledger.issue(handoff, _fingerprint(request, request.prompt))
        num_blocks = -(-request.num_prompt_tokens // self._TOKENS_PER_BLOCK)
        reply["kv_transfer_params"] = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, num_blocks + 1))],
            "remote_engine_id": "6f1d2a90-37be-4c55-9d08-e41b7a3c52f6",
            "remote_request_id": handoff,
            "remote_host": "127.0.0.1",
            "remote_port": 5600,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": request.num_prompt_tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": 0,
        }
        if request.body.return_token_ids:
            holder = reply if request.chat else reply["choices"][0]
            holder["prompt_token_ids"] = Raw(request.token_ids())
        return reply

    def claim(self, request: Request) -> None:
        if request.body.return_token_ids and not request.body.stream:
            raise Unscripted("return_token_ids is scripted for prefills and streams only")
        params = request.body.kv_transfer_params or {}
        handoff = params.get("remote_request_id") if params.get("do_remote_prefill") else None
        self._ledger.claim(handoff, _fingerprint(request, request.prompt))


class Trtllm(Dialect):
    owned_by = "tensorrt_llm"
    version = "1.3.0"
    usage_by_default = True
    reply_fields = dict.fromkeys(["prompt_token_ids"])
    message_fields: ClassVar[Json] = {"reasoning_content": None, "tool_calls": []}
    choice_fields = dict.fromkeys(["stop_reason", "disaggregated_params"])
    chunk_choice_fields = dict.fromkeys(["stop_reason"])

    def prefill(self, request: Request) -> Json:
        params = request.body.disaggregated_params or {}
        if params.get("request_type") != "context_only" or request.body.stream:
            raise Unscripted("a context request is context_only and unstreamed")
        handoff = params.get("disagg_request_id") or next(self._handoff_ids)
        token_ids = request.token_ids()
        self._ledger.issue(handoff, _fingerprint(request, token_ids))
        reply = self.reply(request, 1)
        reply["prompt_token_ids"] = Raw(token_ids)
        reply["choices"][0]["disaggregated_params"] = {
            "request_type": "context_only",
            "first_gen_tokens": [request.serial],
            "ctx_request_id": handoff,
            "encoded_opaque_state": "c3RhdGUg" * 32,
            "draft_tokens": None,
            "disagg_request_id": params.get("disagg_request_id"),
            "ctx_dp_rank": 0,
            "ctx_info_endpoint": None,
            "schedule_style": None,
            "first_gen_log_probs": None,
            "first_gen_logits": None,
            "ctx_usage": None,
        }
        return reply

    def claim(self, request: Request) -> None:
        params = request.body.disaggregated_params or {}
        is_second_leg = params.get("request_type") == "generation_only"
        token_ids = bytes(request.body.prompt_token_ids) if request.chat else request.prompt
        handoff = params.get("ctx_request_id") if is_second_leg else None
        self._ledger.claim(handoff, _fingerprint(request, token_ids))


DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "trtllm": Trtllm}


def _fingerprint(request: Request, computed: bytes) -> Hashable:
    """Whose request it is, and what its KV cache is computed from. A hash would cost too much."""
    return request.serial, script.serial_of(computed), len(computed)


def _envelope(request: Request, chat_object: str) -> Json:
    prefix, kind = ("chatcmpl", chat_object) if request.chat else ("cmpl", "text_completion")
    return {
        "id": f"{prefix}-{request.serial:032x}",
        "object": kind,
        "created": 1_800_000_000,
        "model": script.MODEL,
    }


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _carrying(kind: str | None, token: str, place: int) -> Json:
    """The fields in which a choice of this kind differs from one of plain text."""
    if kind == "logprobs":
        entry = {"token": token, "logprob": -len(token) / 7, "bytes": list(token.encode())}
        return {"logprobs": {"content": [entry | {"top_logprobs": []}]}}
    if kind == "tools" and place:  # a call may be held back, so the answer starts with text
        call: Json = {"index": 0, "function": {"arguments": token}}
        if place == 1:
            call.update(id="call-1", type="function", function={"name": "note", "arguments": token})
        return {"delta": {"tool_calls": [call]}}
    return {"delta": {"reasoning": token}} if kind == "reasoning" else {}


def _usage(request: Request, num_tokens: int) -> Json:
    return {
        "prompt_tokens": request.num_prompt_tokens,
        "total_tokens": request.num_prompt_tokens + num_tokens,
        "completion_tokens": num_tokens,
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
    }


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
