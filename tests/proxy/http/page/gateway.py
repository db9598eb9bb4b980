"""A load balancer that serves proxies under a prefix, in turn, and can change their status."""

from itertools import count

import httpx

from tests.support.scripted.server import Server

PREFIX = "/llm"


class Gateway(Server):
    def __init__(self):
        super().__init__()
        self.pages = self
        self.proxies = []
        self.edit = None  # gets each /status, and changes it in place
        self._turns = count()

    def get(self, path, default):
        """The handler of any GET."""
        return self.serve

    async def serve(self, call):
        proxy, path = self.proxies[next(self._turns) % len(self.proxies)], call.path[len(PREFIX) :]
        sent = {name: text for name, text in call.headers.items() if name == "x-request-id"}
        try:
            reply = await proxy.http.request(call.method, path or "/", json=call.body, headers=sent)
        except (httpx.TransportError, RuntimeError):  # the latter, once its client is closed
            await call.reply(b"", 502)
            return
        body = reply.content
        if self.edit and path.startswith("/status"):
            self.edit(body := reply.json())
        kept = (
            name for name in ("Content-Type", "Content-Security-Policy") if name in reply.headers
        )
        await call.reply(body, reply.status_code, {name: reply.headers[name] for name in kept})
