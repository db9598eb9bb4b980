"""Checks of a proxy over two real vLLM prefill servers: KV events, a freeze and a death."""

import signal
import time

import click

from benchmarks.outcome import Json, read_outcome
from disagg_server.common.core.request import CHAT, COMPLETIONS
from interop import matrix
from interop.comparison import Comparison
from interop.servers import Server, wait_for
from interop.vllm_servers import MODEL

# Which prefill server caches each prompt: an order that no blind policy follows.
_HOLDERS = (1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0)
_HEALTH_SECONDS = 60


class RoutingCheck:
    """Runs these checks, tallies them in `comparison`, and leaves the second server dead."""

    def __init__(
        self, comparison: Comparison, first: Server, second: Server, proxy: Server
    ) -> None:
        self._expect = comparison.expect
        self._http = proxy.http
        self._prefills = (first, second)
        self._proxy = proxy

    def run(self) -> None:
        self._steering()
        second = self._prefills[1]
        self._fault("frozen", signal.SIGSTOP)
        second.process.signal(signal.SIGCONT)
        returned = wait_for(lambda: not self._ejected(), _HEALTH_SECONDS)
        self._expect(returned, f"after a thaw, these are still ejected: {self._ejected()}")
        self._fault("killed", signal.SIGKILL)

    def _steering(self) -> None:
        """Prompts are cached behind the proxy's back, so only events can tell it where they are."""
        steered = 0
        for number, holder in enumerate(self._prefills[side] for side in _HOLDERS):
            path = CHAT if number % 2 else COMPLETIONS
            body = self._cache(holder, path, f"Story {number}.")
            before = holder.metric("vllm:request_success_total")
            usage = self._http.post(self._proxy.url + path, json=body).json()["usage"]
            cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            time.sleep(0.5)
            served = holder.metric("vllm:request_success_total") - before
            steered += self._expect(
                served == 1 and cached >= usage["prompt_tokens"] - 32,
                f"prompt {number}: {holder.name} served {served:g}, and the usage was {usage}",
            )
        click.echo(f"Prompts that KV events steered to their cache: {steered} of {len(_HOLDERS)}")

    def _fault(self, how: str, number: int) -> None:
        """A request is steered to the second server just after it gets this signal."""
        first, second = self._prefills
        body = self._cache(second, COMPLETIONS, f"The {how} server.")
        wanted = matrix.ask(self._http, first.url, body)
        second.process.signal(number)
        started = time.monotonic()
        reply = self._http.post(self._proxy.url + COMPLETIONS, json=body)
        got, seconds = read_outcome(reply.status_code, reply.text), time.monotonic() - started
        self._expect(got == wanted and got.status == 200, f"a {how} server's request got {got}")
        ejected = wait_for(lambda: list(self._ejected()) == [second.url], _HEALTH_SECONDS)
        self._expect(ejected, f"with {second.url} {how}, these are ejected: {self._ejected()}")
        retries = self._proxy.cluster_info()["retries"]
        click.echo(f"A prefill server was {how}: answered in {seconds:.1f} s, retries {retries}")

    def _cache(self, holder: Server, path: str, title: str) -> Json:
        """A request whose prompt `holder` has just cached."""
        text = title + " The quick brown fox jumps over the lazy dog." * 12
        chat = [{"role": "user", "content": text}]
        body: Json = {"model": MODEL, "max_tokens": 2, "temperature": 0}
        body |= {"messages": chat} if path == CHAT else {"prompt": text}
        self._http.post(holder.url + path, json=body).raise_for_status()
        time.sleep(1)  # for its KV events
        return body

    def _ejected(self) -> Json:
        return dict(self._proxy.cluster_info()["ejected"])
