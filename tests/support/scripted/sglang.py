"""An SGLang worker. Like the real one, it stalls until its partner is in the same room."""

import asyncio
from http import HTTPStatus

from tests.support.scripted.model import Answer, limit, prompt_ids, tokenize, words
from tests.support.scripted.server import Server, either

HEALTH_SECONDS = 0.015  # stands for the real server's second, so that tests stay quick


def error(message, code=400):
    kind = "BadRequestError" if code == 400 else str(code)
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


async def abort(call, message, code):
    """An error from the scheduler. A stream has it as an event, after a 200."""
    if call.body.get("stream"):
        await call.stream([{"error": error(message, code) | {"type": HTTPStatus(code).name}}])
    else:
        await call.reply(error(message, code), code)


class Worker(Server):
    def __init__(self, kv, mode):
        super().__init__()
        self.kv = kv
        self.mode = mode
        self.cached = 0
        self.rids = set()  # a real one forgets each some time after its request has ended
        self.bootstrap_port = self.port + 1  # never connected to
        self.dead_ports = set()  # bootstrap ports that this decode worker cannot reach
        self.scheduler = asyncio.Event()  # clear it, and only the HTTP server still runs
        self.scheduler.set()
        self.health_seconds = HEALTH_SECONDS
        self.ready = True
        self.pages["/health"] = self.health
        self.pages["/ready"] = lambda call: call.reply(b"", 200 if self.ready else 503)
        info = {"disaggregation_mode": mode, "disaggregation_bootstrap_port": self.bootstrap_port}
        self.pages["/server_info"] = (200, info)
        self.info = info
        self.pages["/v1/models"] = (200, {"data": [{"id": "m", "owned_by": "sglang"}]})

    def enable_role_switch(self, backend="mooncake", batch_size=256):
        """Like the real one, it goes on reporting the mode of its launch at the top level."""
        self.info |= {"enable_pd_role_switch": True, "disaggregation_transfer_backend": backend}
        self.graph_memory = 1.5 if self.mode == "decode" else 0

        async def server_info(call):
            state = {
                "disaggregation_mode": self.mode,
                "decode_cuda_graph_memory_gb": self.graph_memory,
                "effective_max_running_requests_per_dp": batch_size,
            }
            await call.reply(self.info | {"internal_states": [state]})

        self.pages["/server_info"] = server_info

    async def switch_role(self, call):
        role, memory = call.body["new_role"], call.body.get("decode_cuda_graph_memory_gb")
        refusal = None
        if not self.info.get("enable_pd_role_switch"):
            refusal = "--enable-pd-role-switch is not set on this server"
        elif self.open > 1:
            refusal = "instance is not idle; drain all requests before switching"
        elif role == "decode" and not self.graph_memory and memory is None:
            refusal = "decode_cuda_graph_memory_gb is required before capturing decode graphs"
        if refusal:
            await call.reply({"success": False, "message": refusal, "safe_to_restore": True}, 400)
        else:
            self.mode, self.graph_memory = role, self.graph_memory or memory or 0
            await call.reply({"success": True, "message": "ok", "safe_to_restore": False})

    async def health(self, call):
        """Looks for the scheduler 20 times, even if the caller has left, and tells /ready."""
        for _ in range(20):
            await asyncio.sleep(self.health_seconds)
            if self.scheduler.is_set():
                break
        self.ready = self.scheduler.is_set()
        await call.reply(b"", 200 if self.ready else 503)

    async def serve(self, call):
        if call.path == "/tokenize":
            await call.reply({"tokens": tokenize(call.body["prompt"])})
        elif call.path == "/pd_role_switch":
            await self.switch_role(call)
        elif self.mode == "null":
            body = call.body
            await Answer(body, words(prompt_ids(body), limit(body), body.get("seed"))).send(call)
        elif not call.body.get("bootstrap_room"):
            await abort(call, "Invalid request: Disaggregated request received without a room", 400)
        elif call.body.get("n", 1) > 1:
            await call.reply(error("n > 1 is not supported when disaggregated"), 400)
        elif (rid := call.body.get("rid")) in self.rids:
            await call.reply(error(f"Duplicate request ID detected: {rid}"), 400)
        elif not self.scheduler.is_set() and not await either(self.scheduler, call.left):
            return
        elif call.body["bootstrap_port"] in self.dead_ports:
            room = call.body["bootstrap_room"]
            await abort(call, f"Decode handshake failed for request bootstrap_room={room}", 500)
        elif answer := await (self.transfer if self.mode == "prefill" else self.collect)(call):
            await answer.send(call)

    async def transfer(self, call):
        """Send the KV once the decode worker asks for it. None if the proxy left first."""
        body, room = call.body, _room(call.body)
        self.rids.update(filter(None, [body.get("rid")]))
        if room[:2] != ("127.0.0.1", self.bootstrap_port) or self.kv.sent(room).is_set():
            self.kv.misuses.append(body)
        if not await either(self.kv.asked_for(room), call.left):
            return None
        ids = self.kv.held[room] = prompt_ids(body)
        self.kv.sent(room).set()
        return Answer(body, words(ids, 1, body.get("seed")), cached=self.cached)

    async def collect(self, call):
        body, room = call.body, _room(call.body)
        self.rids.update(filter(None, [body.get("rid")]))
        if self.kv.asked_for(room).is_set():
            self.kv.misuses.append(body)
        self.kv.asked_for(room).set()
        if not await either(self.kv.sent(room), call.left):
            self.kv.asked_for(room).clear()
            return None
        ids = self.kv.held.pop(room)
        self.kv.claimed.append(room)
        return Answer(body, words(ids, limit(body), body.get("seed")), cached=len(ids))


def _room(body):
    return body["bootstrap_host"], body["bootstrap_port"], body["bootstrap_room"]
