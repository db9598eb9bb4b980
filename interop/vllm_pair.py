"""Checks of one real vLLM prefill and decode server: answers, transfers, releases and resuming."""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

import click
import httpx

from benchmarks.outcome import Json
from disagg_server.common.core.address import Address
from disagg_server.common.core.reply import split_reply
from disagg_server.common.core.request import COMPLETIONS
from disagg_server.proxy.dialects.base import Leg
from disagg_server.proxy.dialects.vllm.nixl import Nixl
from disagg_server.proxy.routing.worker import Worker
from interop import matrix
from interop.comparison import RESUMABLE, Comparison, streams
from interop.servers import Server, wait_for
from interop.vllm_servers import MODEL, Pair
from tests.support.parsing import parse_request

# Well inside the 30 s lease, so that only a release can explain an empty cache.
_FREE_SECONDS = 10
_SENT_WHOLE = ("echo with logprobs", "prompt logprobs", "beam search")
# The answer is " Paris. Paris is the largest city", cut after " is".
_STOPS = ({"stop": "is the largest"}, {"stop": " city", "include_stop_str_in_output": True})
# Guided decoding cannot be resumed, so here the model copies its earlier turns' reasoning.
_QUESTION = {"role": "user", "content": "Is the sky blue?"}
_THOUGHT = (
    "Here is my thought process: The sky is blue on a clear day. Here is my response: Yes, it is."
)
_REASONING = [*[_QUESTION, {"role": "assistant", "content": _THOUGHT}] * 3, _QUESTION]
# In the opening marker, the reasoning, the closing marker and the content.
_REASONING_CUTS = (4, 10, 18, 23)


class PairCheck:
    """Runs these checks in one `mode` of NIXL, and tallies them in `comparison`."""

    def __init__(self, comparison: Comparison, plain: Server, pair: Pair, mode: str) -> None:
        self._comparison = comparison
        self._expect = comparison.expect
        self._http = plain.http
        self._plain = plain
        self._pair = pair
        self._pushes = mode == "push"

    def run(self, kinds: Sequence[str]) -> None:
        self._detection()
        self._comparison.table(kinds, MODEL, self._request)
        self._nothing_held("after the matrix")
        self._release()
        self._refusal_by_decode()
        self._clients_that_leave()
        self._resuming()
        self._counters()

    def _detection(self) -> None:
        dialect = self._pair.proxy.cluster_info()["dialect"]
        self._expect(dialect == "vllm", f"the dialect was taken for {dialect}")
        body = {"model": MODEL, "prompt": "The capital of France is"}
        relayed, direct = (
            self._http.post(server.url + "/tokenize", json=body).json()
            for server in (self._pair.proxy, self._plain)
        )
        self._expect(relayed == direct and direct["count"] > 0, f"/tokenize gave {relayed}")

    def _request(self, kind: str, body: Json) -> str:
        """Send one request both ways, and say how the proxy served it."""
        proxy, name = self._pair.proxy, matrix.name(kind, body)
        unsplit, moved = proxy.cluster_info()["unsplit_requests"], self._bytes_moved()
        received, computed = self._decode_tokens()
        got = self._comparison.answer(proxy.url, kind, body)
        if got is None:
            return "FAILED"
        if got.error is not None:
            self._expect(self._freed(), f"{name}: KV is held after the refusal")
            return f"same {got.status}"
        if proxy.cluster_info()["unsplit_requests"] != unsplit:
            self._expect(kind in _SENT_WHOLE, f"{name}: it was not split")
            return "same, sent whole"
        received_now, computed_now = self._decode_tokens()
        received, computed = received_now - received, computed_now - computed
        # Decode always redoes a prompt's last token, and books it as its own if there is no other.
        if kind == "one-token prompt":
            split = (received, computed) == (0, 1)
        else:
            split = received > computed == 0
        split = split and wait_for(lambda: self._bytes_moved() > moved, _FREE_SECONDS)
        self._expect(split, f"{name}: decode received {received} tokens and computed {computed}")
        return f"same, {received} tokens transferred" if split else "NOT TRANSFERRED"

    def _release(self) -> None:
        """The request with which the proxy frees a hand-off, when no client can time that gap."""
        dialect, pair = Nixl(), self._pair
        headers = {"content-type": "application/json", "x-request-id": uuid.uuid4().hex}

        def send(server: Server, leg: Leg) -> httpx.Response:
            return self._http.post(server.url + leg.path, content=leg.body(), headers=headers)

        request = parse_request(COMPLETIONS, b'{"prompt": "Nobody wants this", "min_tokens": 2}')
        leg = dialect.context_request(request, Worker(Address.parse(pair.prefill.url), "context"))
        prefill = dialect.verify(request, leg, split_reply(send(pair.prefill, leg).content))
        time.sleep(1)
        self._expect(self._held() > 0, "a prefill held no KV, so a release proves nothing")
        status = send(pair.decode, dialect.release_request(request, prefill)).status_code
        self._expect(status == (200 if self._pushes else 400), f"a release got {status}")
        self._nothing_held("after a release")

    def _refusal_by_decode(self) -> None:
        """Prefill is asked for one token, so only decode sees that the limit is too high."""
        body = {"prompt": "Too much to ask", "max_tokens": 5000}
        status = matrix.ask(self._http, self._pair.proxy.url, body).status
        self._expect(status == 400, f"a max_tokens above the context length got {status}")
        self._nothing_held("after decode refused a request")

    def _clients_that_leave(self) -> None:
        url = self._pair.proxy.url + COMPLETIONS
        body = {"prompt": "Count to a thousand:", "max_tokens": 1000, "ignore_eos": True}
        with self._http.stream("POST", url, json=body | {"stream": True}) as response:
            next(response.raise_for_status().iter_bytes())
        self._nothing_held("after a client left mid-stream")
        with suppress(httpx.ReadTimeout):
            reply = self._http.post(url, json=body | {"prompt": [504] * 600}, timeout=0.5)
            self._expect(False, f"a client got {reply.status_code} before it could leave")
        time.sleep(_FREE_SECONDS)  # the step that was running must end before it shows
        self._nothing_held("after a client left during prefill")

    def _resuming(self) -> None:
        """With a stop string, vLLM's text lags behind its token ids and ends inside a word."""
        cut_streams, pair = self._comparison.cut_streams, self._pair
        cases = streams(RESUMABLE, MODEL)
        cases |= streams(("completion", "token prompt", "chat"), MODEL, stop="never")
        for stop in _STOPS:
            stopping = streams(("completion", "token prompt", "logprobs"), MODEL, **stop)
            self._require(stopping, "finish_reason", "stop")
            cases |= stopping
        cut_streams(pair.cut_proxy, pair.cutter, cases)

        chat = streams(["chat"], MODEL)["chat"] | {"messages": _REASONING, "max_tokens": 32}
        reasoning = {
            "reasoning": chat,
            "reasoning without usage": chat | {"stream_options": None},
            "reasoning with a stop string": chat | {"stop": "it is"},
        }
        self._require(reasoning, "reasoning", "clear day")
        for after in _REASONING_CUTS:
            cut_streams(pair.cut_proxy, pair.cutter, reasoning, after)
        self._nothing_held("after resuming")

    def _require(self, cases: dict[str, Json], part: str, text: str) -> None:
        """A case proves nothing unless this part of the plain server's answer has `text`."""
        for name, body in cases.items():
            choice = matrix.ask(self._http, self._plain.url, body).choices.get(0)
            self._expect(text in getattr(choice, part, ""), f"{name}: no {text!r} in {choice}")

    def _counters(self) -> None:
        pair = self._pair
        expired = pair.prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
        failed = self._sum("vllm:nixl_num_failed_transfers_total")
        self._expect(expired == failed == 0, "a lease expired, or a transfer failed")
        click.echo(f"Prompt tokens that decode received: {self._decode_tokens()[0]}")
        click.echo(f"Leases expired: {expired:g}; transfers failed: {failed:g}")
        info = pair.proxy.cluster_info()
        troubles = {name: info[name] for name in ("ejected", "retries", "resumed_streams")}
        self._expect(not any(troubles.values()), f"with healthy workers, the proxy has {troubles}")

    def _nothing_held(self, when: str) -> None:
        freed, held = self._freed(), self._held()
        self._expect(freed, f"{held:.1%} of the KV cache is held {when}")
        click.echo(f"KV held {when}: {held:.1%}")

    def _freed(self) -> bool:
        return wait_for(lambda: self._held() == 0, _FREE_SECONDS)

    def _held(self) -> float:
        return self._sum("vllm:kv_cache_usage_perc")

    def _bytes_moved(self) -> float:
        """Decode counts them in pull mode, and prefill in push mode."""
        return self._sum("vllm:nixl_bytes_transferred_sum")

    def _sum(self, metric: str) -> float:
        return self._pair.prefill.metric(metric) + self._pair.decode.metric(metric)

    def _decode_tokens(self) -> tuple[int, int]:
        """Prompt tokens that the decode server has received, and has computed itself."""
        received, computed = (
            int(self._pair.decode.metric("vllm:prompt_tokens_by_source_total", source))
            for source in ('source="external_kv_transfer"', 'source="local_compute"')
        )
        return received, computed
