"""A vLLM server with NIXL. Like the real one, it trusts whatever hand-off it is given."""

import uuid

from tests.support.scripted.model import Answer, detokenize, limit, prompt_ids, tokenize, words
from tests.support.scripted.server import Server

MAX_MODEL_LEN = 2048


def error(message, code=400):
    return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": code}}


class Worker(Server):
    def __init__(self, kv):
        super().__init__()
        self.kv = kv
        self.cached = 0
        # For push mode, what pairs the legs: "x-request-id" in vLLM 0.32, "transfer_id" in 0.36.
        self.pushes_by = None
        self.pages["/v1/models"] = (200, {"data": [{"id": "m", "owned_by": "vllm"}]})

    async def serve(self, call):
        body = call.body
        params = body.get("kv_transfer_params") or {}
        paired = not self.pushes_by or self._push_key(call)  # else it serves the request alone
        if call.path == "/tokenize":
            await call.reply({"tokens": tokenize(body["prompt"])})
        elif call.path == "/detokenize":
            await call.reply({"prompt": detokenize(body["tokens"])})
        elif body.get("stream_options") and not body.get("stream"):
            await call.reply(error("Stream options can only be defined when `stream=True`."), 400)
        elif problem := _engine_problem(body):
            if not self.pushes_by and self.kv.held.pop(params.get("remote_request_id"), None):
                self.kv.released.append(params["remote_request_id"])
            await call.reply(error(problem), 400)
        elif params.get("do_remote_decode") and paired:
            await call.reply(self.prefill(body, key=self._push_key(call)))
        elif params.get("do_remote_prefill") and paired:
            await (await self.collect(call)).send(call)
        else:
            await Answer(body, words(prompt_ids(body), limit(body), body.get("seed"))).send(call)

    def prefill(self, body, finish="length", key=None):
        ids, request_id = prompt_ids(body), f"cmpl-{uuid.uuid4().hex}"
        if limit(body) != 1 or body.get("stream") or body.get("n", 1) != 1:
            self.kv.misuses.append(body)
        self.kv.held[key or request_id] = ids
        answer = Answer(body, words(ids, 1, body.get("seed")), cached=self.cached, finish=finish)
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[1]],
            "remote_engine_id": f"engine-{self.port}",
            "remote_request_id": request_id,
            "remote_host": "127.0.0.1",
            "remote_port": 15600,
            "tp_size": 1,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "push" if self.pushes_by else "pull",
        }
        return answer.whole() | {"kv_transfer_params": params}

    async def collect(self, call):
        body, params = call.body, call.body["kv_transfer_params"]
        ids = self.kv.held.pop(self._push_key(call) or params.get("remote_request_id"), None)
        needed = "tp_size" if self.pushes_by else "remote_block_ids"
        if ids is None or ids != prompt_ids(body) or not params.get(needed):
            self.kv.misuses.append(body)
        else:
            self.kv.claimed.append(params["remote_request_id"])
        return Answer(body, words(ids, limit(body), body.get("seed")), cached=len(ids or ()))

    def _push_key(self, call):
        if self.pushes_by == "x-request-id":
            return call.headers["x-request-id"]
        return self.pushes_by and (call.body.get("kv_transfer_params") or {}).get("transfer_id")


def _engine_problem(body):
    if limit(body) > MAX_MODEL_LEN:
        return f"max_tokens cannot be greater than max_model_len={MAX_MODEL_LEN}."
    if body.get("min_tokens", 0) > limit(body):
        return "min_tokens must be less than or equal to max_tokens."
    return None
