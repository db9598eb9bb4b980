"""A TensorRT-LLM worker of any era. Like the real one, it rejects every field it does not know,
answers its own failures with a 400, and notices a closed connection at the worst moment.
"""

import asyncio
import base64
import hashlib
import hmac
import json
import struct

from tests.support.scripted.model import Answer, limit, prompt_ids, words
from tests.support.scripted.server import Server, either

_SHARED = {
    *("model", "max_tokens", "min_tokens", "stream", "stream_options", "n", "best_of", "seed"),
    *("temperature", "top_p", "stop", "logprobs", "echo", "use_beam_search", "ignore_eos"),
    *(
        "response_format",
        "disaggregated_params",
        "cache_salt",
        "lora_request",
        "conversation_params",
        "add_special_tokens",
    ),
}
_COMPLETION = _SHARED | {"prompt"}
_CHAT = _SHARED | {
    *("messages", "max_completion_tokens", "tools", "tool_choice", "top_logprobs"),
    *("chat_template", "chat_template_kwargs", "prompt_token_ids", "prompt_token_ids_b64"),
}
_OLD = (
    "request_type",
    "first_gen_tokens",
    "ctx_request_id",
    "encoded_opaque_state",
    "draft_tokens",
)
_NEW = (
    *_OLD,
    *("disagg_request_id", "ctx_dp_rank", "ctx_info_endpoint", "schedule_style", "ctx_usage"),
    *("first_gen_log_probs", "return_prompt_token_ids_b64", "remote_tail_start"),
)


SHUTTING_DOWN = "LLM is shutting down"
CUDA_ERROR = "CUDA error: invalid configuration argument"


def engine_error(message):
    return {
        "object": "error",
        "message": message,
        "type": "BadRequestError",
        "param": None,
        "code": 400,
    }


class Worker(Server):
    def __init__(self, kv, *, old=False, key=None, extra_fields=()):
        super().__init__()
        self.kv = kv
        self.key = key
        self.known = {*(_OLD if old else _NEW), *extra_fields}
        self.extra_fields = set(extra_fields)
        self.cached = 0
        self.events = []
        self.poll_seconds = 0  # 1.2 waits 2 s for events, and answers nothing else meanwhile
        self.polls = 0
        self.failure = None  # the exception of every request, while /health stays 200
        self.running = asyncio.Event()  # clear it, and requests queue in the engine
        self.running.set()
        self.endpoint = f"tcp://127.0.0.1:{self.port}"
        self.pages["/v1/models"] = (200, {"object": "list", "data": [_MODEL]})
        if not old:
            params = {"ctx_dp_rank": 0, "ctx_info_endpoint": [self.endpoint]}
            self.pages["/server_info"] = (200, {"disaggregated_params": params})

    async def serve(self, call):
        body = call.body
        params = body.get("disaggregated_params") or {}
        if problem := self._validate(body, params):
            await call.reply({"error": problem}, 400)
        elif self.failure:
            await call.reply(engine_error(self.failure), 400)
        elif not self.running.is_set():
            await self._queue(call)
        elif params.get("request_type") == "context_only":
            if params.get("schedule_style") == 1:
                asked = self.kv.asked_for(params["disagg_request_id"])
                if not await either(asked, call.left):
                    return
            await call.reply(self.prefill(body))
        elif params.get("request_type") == "generation_only":
            if answer := await self.collect(call):
                await answer.send(call)
        else:
            await Answer(body, words(prompt_ids(body), limit(body), body.get("seed"))).send(call)

    async def _queue(self, call):
        """The real worker looks for a closed connection once a second.

        So a prefill can end before the look, with its reply dropped, and a generation request
        can be aborted before it has asked for the KV.
        """
        await self.running.wait()
        if not call.left.is_set():
            await self.serve(call)
        elif call.body["disaggregated_params"]["request_type"] == "context_only":
            self.prefill(call.body)

    async def serve_events(self, call):
        self.polls += 1
        if self.poll_seconds and not self.events:
            self.thawed.clear()
            await asyncio.sleep(self.poll_seconds)
            self.thawed.set()
        await super().serve_events(call)

    def prefill(self, body, finish="length"):
        """The context reply. Unless the engine itself ends the answer, the KV is then held."""
        sent, ids = body["disaggregated_params"], prompt_ids(body)
        answer = Answer(body, words(ids, 1, body.get("seed")), cached=self.cached, finish=finish)
        params = dict.fromkeys(self.known - self.extra_fields) | {"request_type": "context_only"}
        if "return_prompt_token_ids_b64" in params:
            params["return_prompt_token_ids_b64"] = False
        if finish in ("length", "not_finished"):
            request_id = sent.get("disagg_request_id") or self.port * 10_000 + len(self.calls)
            self.kv.held[request_id] = ids
            params.update(
                first_gen_tokens=[7], ctx_request_id=request_id, encoded_opaque_state="b3BhcXVl"
            )
            if "disagg_request_id" in params:
                params["disagg_request_id"] = sent.get("disagg_request_id")
        reply = answer.whole() | {"prompt_token_ids": ids}
        if isinstance(stop := body.get("stop"), str) and stop in answer.tokens[0]:
            cut = answer.tokens[0].partition(stop)[0]  # by the server, after the engine has ended
            reply["choices"] = Answer(body, [cut], finish="stop").whole()["choices"]
        if "first_gen_log_probs" in params and body.get("use_beam_search"):
            params["first_gen_log_probs"] = [-0.5] * body.get("n", 1)
        reply["choices"][0]["disaggregated_params"] = params
        if sent.get("return_prompt_token_ids_b64"):
            packed = base64.b64encode(struct.pack(f"<{len(ids)}i", *ids)).decode()
            reply.update(prompt_token_ids=None, prompt_token_ids_b64=packed)
        return reply

    async def collect(self, call):
        """Take the KV that a generation request names. If that fails, refuse and return None."""
        body, params = call.body, call.body["disaggregated_params"]
        request_id = params.get("disagg_request_id") or params.get("ctx_request_id")
        if self.key and call.headers.get("x-trtllm-disagg-auth") != self._signature(params):
            problem = "Invalid internal disaggregated request authentication"
            return await call.reply(engine_error(problem), 400)
        if params.get("schedule_style") == 1:
            self.kv.asked_for(request_id).set()
            while request_id not in self.kv.held:
                if call.left.is_set():
                    return None
                await asyncio.sleep(0.002)
        ids = self.kv.held.pop(request_id, None)
        if ids is None or ids != _generation_prompt(body):
            self.kv.misuses.append(body)
            return await call.reply(engine_error("KV cache transfer failed"), 400)
        self.kv.claimed.append(request_id)
        if body.get("logprobs") and "first_gen_log_probs" not in self.known:
            problem = "token_ids and logprobs have different lengths"
            return await call.reply(engine_error(problem), 400)
        tokens = words(ids, limit(body), body.get("seed"))
        # It counts what it was sent as cached, and is too old to honour `ctx_usage`.
        return Answer(body, tokens, prompt_tokens=len(ids), cached=len(ids))

    def _validate(self, body, params):
        allowed = (_CHAT if "messages" in body else _COMPLETION) | self.extra_fields
        unknown = [("body", name) for name in body.keys() - allowed]
        unknown += [("body", "disaggregated_params", name) for name in params.keys() - self.known]
        if unknown:
            errors = [{"loc": loc, "msg": "Extra inputs are not permitted"} for loc in unknown]
            return repr(errors)
        if {"max_tokens", "max_completion_tokens"} <= body.keys():
            return "max_tokens: Extra inputs are not permitted"  # it is the other's alias
        if body.get("stream_options") is not None and not body.get("stream"):
            return "stream_options can only be set if stream is true"
        if params and body.get("n", 1) > 1 and not body.get("use_beam_search"):
            return "n > 1 needs beam search"
        if isinstance(body.get("tool_choice"), dict) and body.get("prompt_token_ids"):
            return "a named tool_choice cannot go with prompt_token_ids"
        return None

    def _signature(self, params):
        signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
        message = json.dumps(signed, separators=(",", ":")).encode()
        return "sha256=" + hmac.new(self.key.encode(), message, hashlib.sha256).hexdigest()


_MODEL = {"id": "m", "object": "model", "created": 1, "owned_by": "tensorrt_llm"}


def _generation_prompt(body):
    if packed := body.get("prompt_token_ids_b64"):
        return [token for (token,) in struct.iter_unpack("<i", base64.b64decode(packed))]
    return body.get("prompt_token_ids") or prompt_ids(body)
