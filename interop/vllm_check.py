"""`scripts/interop vllm`: the same answers from real vLLM, split and unsplit."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import httpx

from disagg_server.core.reply import split_reply
from disagg_server.core.request import CHAT, COMPLETIONS, parse_request
from disagg_server.dialects.vllm import Vllm
from interop import matrix
from interop.comparison import RESUMABLE, Comparison, kind_option, streams
from interop.vllm_servers import MODEL, VERSION, Servers, running

# Well inside the 30 s lease, so that only a release can explain an empty cache.
_FREE_SECONDS = 10
# Which prefill server caches each prompt: an order that no blind policy follows.
_HOLDERS = (1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0)
# vLLM refuses to stream these.
_REFUSED = ("prompt logprobs, streamed", "beam search, streamed")
# With this reasoning parser, vLLM itself streams a tool call as plain text.
_UNPROVEN = ("named tool, streamed",)
_JSON = {"content-type": "application/json"}


@click.command()
@kind_option
def vllm(kinds: tuple[str, ...]) -> None:
    """Compare the proxy over a vLLM prefill and decode server with one plain vLLM server."""
    logs = Path(tempfile.mkdtemp(prefix="interop-vllm-"))
    click.echo(f"vLLM {VERSION}, {MODEL}; logs in {logs}")
    with httpx.Client(timeout=300, trust_env=False) as http, running(http, logs) as servers:
        check = Check(http, servers)
        check.detection()
        check.table(kinds, MODEL, check.request)
        check.nothing_held("after the matrix")
        check.release()
        check.clients_that_leave()
        check.resuming()
        check.counters()
        check.steering()
    check.finish()


class Check(Comparison):
    """The comparison, and the checks that read vLLM's own metrics."""

    def __init__(self, http: httpx.Client, servers: Servers) -> None:
        super().__init__(http, servers.plain.url, refused=_REFUSED, unproven=_UNPROVEN)
        self._servers = servers

    def detection(self) -> None:
        dialect = self._servers.proxy.cluster_info()["dialect"]
        self.expect(dialect == "vllm", f"the dialect was taken for {dialect}")
        body = {"model": MODEL, "prompt": "The capital of France is"}
        relayed, direct = (
            self._http.post(server.url + "/tokenize", json=body).json()
            for server in (self._servers.proxy, self._servers.plain)
        )
        self.expect(relayed == direct and direct["count"] > 0, f"/tokenize gave {relayed}")

    def request(self, kind: str, body: matrix.Json) -> str:
        """Send one request both ways, and say how the proxy served it."""
        unsplit, (pulled, computed) = (
            self._servers.proxy.cluster_info()["unsplit_requests"],
            self._decode_tokens(),
        )
        moved = self._bytes_pulled()
        got = self.answer(self._servers.proxy.url, kind, body)
        if got is None:
            return "FAILED"
        if got.error is not None:
            return f"same {got.status}"
        if self._servers.proxy.cluster_info()["unsplit_requests"] != unsplit:
            return "same, sent whole"
        pulled_now, computed_now = self._decode_tokens()
        pulled, computed = pulled_now - pulled, computed_now - computed
        # Decode always redoes a prompt's last token, and books it as its own if there is no other.
        split = (
            (pulled, computed) == (0, 1) if kind == "one-token prompt" else pulled > computed == 0
        )
        split = split and self._bytes_pulled() > moved
        self.expect(
            split,
            f"{matrix.name(kind, body)}: decode pulled {pulled} tokens and computed {computed}",
        )
        return f"same, {pulled} tokens pulled" if split else "NOT TRANSFERRED"

    def release(self) -> None:
        """The request with which the proxy frees a hand-off, when no client can time that gap."""
        dialect, servers = Vllm(), self._servers
        request = parse_request(COMPLETIONS, b'{"prompt": "Nobody wants this", "min_tokens": 2}')
        body = dialect.context_request(request).body()
        reply = self._http.post(servers.prefill.url + COMPLETIONS, content=body, headers=_JSON)
        time.sleep(1)
        self.expect(self._held() > 0, "a prefill held no KV, so a release proves nothing")
        body = dialect.release_request(
            request, dialect.verify(request, split_reply(reply.content))
        ).body()
        reply = self._http.post(servers.decode.url + COMPLETIONS, content=body, headers=_JSON)
        self.expect(reply.status_code == 400, f"a release got {reply.status_code}")
        self.nothing_held("after a release")

    def clients_that_leave(self) -> None:
        url = self._servers.proxy.url + COMPLETIONS
        body = {"prompt": "Count to a thousand:", "max_tokens": 1000, "ignore_eos": True}
        with self._http.stream("POST", url, json=body | {"stream": True}) as response:
            next(response.iter_bytes())
        self.nothing_held("after a client left mid-stream")
        with suppress(httpx.ReadTimeout):
            self._http.post(url, json=body | {"prompt": [504] * 600}, timeout=0.5)
        time.sleep(_FREE_SECONDS)  # the step that was running must end before it shows
        self.nothing_held("after a client left during prefill")

    def resuming(self) -> None:
        """With a stop string, vLLM's text lags behind its token ids and ends inside a word."""
        cases = streams(RESUMABLE, MODEL)
        cases |= streams(("completion", "token prompt", "chat"), MODEL, stop="never")
        self.cut_streams(self._servers.cut_proxy, self._servers.cutter, cases)
        self.nothing_held("after resuming")

    def nothing_held(self, when: str) -> None:
        deadline = time.monotonic() + _FREE_SECONDS
        while self._held() and time.monotonic() < deadline:
            time.sleep(0.2)
        held = self._held()
        self.expect(held == 0, f"{held:.1%} of the KV cache is held {when}")
        click.echo(f"KV held {when}: {held:.1%}")

    def counters(self) -> None:
        prefill, decode = self._servers.prefill, self._servers.decode
        expired = prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
        failed = decode.metric("vllm:nixl_num_failed_transfers_total")
        self.expect(expired == failed == 0, "a lease expired, or a transfer failed")
        click.echo(f"Prompt tokens pulled by decode: {self._decode_tokens()[0]}")
        click.echo(f"Leases expired: {expired:g}; transfers failed: {failed:g}")

    def steering(self) -> None:
        """Prompts are cached behind the proxy's back, so only events can tell it where they are."""
        servers, http = self._servers, self._http
        prefills = (servers.prefill, servers.second_prefill)
        steered = 0
        for number, holder in enumerate(prefills[side] for side in _HOLDERS):
            text = f"Story {number}. " + "The quick brown fox jumps over the lazy dog. " * 12
            body: matrix.Json = {"model": MODEL, "max_tokens": 2, "temperature": 0}
            path = CHAT if number % 2 else COMPLETIONS
            chat = [{"role": "user", "content": text}]
            body |= {"messages": chat} if path == CHAT else {"prompt": text}
            http.post(holder.url + path, json=body).raise_for_status()
            time.sleep(1)
            before = holder.metric("vllm:request_success_total")
            usage = http.post(servers.steered_proxy.url + path, json=body).json()["usage"]
            cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            time.sleep(0.5)
            served = holder.metric("vllm:request_success_total") - before
            steered += self.expect(
                served == 1 and cached >= usage["prompt_tokens"] - 32,
                f"prompt {number}: {holder.name} served {served:g}, and the usage was {usage}",
            )
        click.echo(f"Prompts that KV events steered to their cache: {steered} of {len(_HOLDERS)}")

    def _held(self) -> float:
        servers = (self._servers.prefill, self._servers.decode)
        return sum(server.metric("vllm:kv_cache_usage_perc") for server in servers)

    def _decode_tokens(self) -> tuple[int, int]:
        """Prompt tokens that the decode server has pulled, and has computed itself."""
        pulled, computed = (
            int(self._servers.decode.metric("vllm:prompt_tokens_by_source_total", source))
            for source in ('source="external_kv_transfer"', 'source="local_compute"')
        )
        return pulled, computed

    def _bytes_pulled(self) -> float:
        return self._servers.decode.metric("vllm:nixl_bytes_transferred_sum")
