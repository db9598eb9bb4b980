"""`scripts/interop sglang`: the same answers from real SGLang, split and unsplit."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
import httpx

from benchmarks.outcome import Json
from disagg_server.common.core.request import COMPLETIONS
from interop import matrix, sglang_faults, sglang_matrix
from interop.comparison import Comparison
from interop.namespace import isolated, require
from interop.servers import Launcher, wait_for
from interop.sglang_servers import MODEL, VERSION, Engines, prepare, start

# Keys and values, for 30 layers of 3 heads of 64 float32s.
_TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
# Well inside SGLang's own timeouts of 300 s, so that they cannot explain an empty cache.
_FREE_SECONDS = 40
_HELD = (
    *("num_used_tokens", "num_running_reqs", "num_waiting_reqs"),
    *("prefill_bootstrap_queue_reqs", "prefill_inflight_queue_reqs"),
    *("decode_prealloc_queue_reqs", "decode_transfer_queue_reqs"),
)


@click.command()
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(sglang_matrix.KINDS),
    metavar="NAME",
    help="Only these kinds of request, and no faults.",
)
def sglang(kinds: tuple[str, ...]) -> None:
    """Compare the proxy over an SGLang prefill and decode server with one plain SGLang server."""
    require(ip="iproute2")
    logs = Path(tempfile.mkdtemp(prefix="interop-sglang-"))
    click.echo(f"SGLang {VERSION}, {MODEL}; logs in {logs}")
    env, model = prepare()
    with (
        isolated(),
        httpx.Client(timeout=300, trust_env=False) as http,
        Launcher(http, logs) as launcher,
    ):
        check = Check(launcher, start(launcher, env, model))
        check.requests(kinds or sglang_matrix.KINDS)
        if not kinds:
            check.faults()
    check.comparison.finish()


class Check:
    """Our proxy at its default settings over the SGLang servers, and what is asked of it."""

    def __init__(self, launcher: Launcher, engines: Engines) -> None:
        pools = ({"urls": [server.url]} for server in (engines.prefill, engines.decode))
        self._proxy = launcher.proxy("proxy", *pools)
        self._http = self._proxy.http
        self._launcher = launcher
        self._engines = engines
        self.comparison = Comparison(self._http, engines.plain.url, refused=sglang_matrix.REFUSED)

    def requests(self, kinds: Sequence[str]) -> None:
        dialect = self._proxy.cluster_info()["dialect"]
        self.comparison.expect(dialect == "sglang", f"the dialect was taken for {dialect}")
        # The prefill server has no metric of transfers until it has made one.
        self.comparison.answer(self._proxy.url, "chat", sglang_matrix.forms("chat", MODEL)[0])
        click.echo("\n| Kind | Unstreamed | Streamed |\n|---|---|---|")
        tally: Counter[str] = Counter()
        for kind in kinds:
            cells = [self._request(kind, body) for body in sglang_matrix.forms(kind, MODEL)]
            click.echo(f"| {kind} | {' | '.join(cells)} |")
            tally.update(cell.partition(",")[0] for cell in cells)
        click.echo("Answers: " + "; ".join(f"{n} {how}" for how, n in tally.items()))
        click.echo(f"Prompt tokens whose KV was handed off: {self._tokens_sent()}")
        self._nothing_held("after the matrix")

    def faults(self) -> None:
        comparison, launcher, engines = self.comparison, self._launcher, self._engines
        self._client_that_leaves()
        for engine in (engines.decode, engines.prefill):
            sglang_faults.frozen_scheduler(comparison, self._proxy, engine)
        self._nothing_held("after the freezes")
        self._proxy.process.kill()  # each proxy's probes make the engines generate
        sglang_faults.cut_streams(comparison, launcher, engines)
        self._nothing_held("after the cut streams")
        sglang_faults.dead_bootstrap_port(comparison, launcher, engines)
        self._nothing_held("after the dead bootstrap port")

    def _request(self, kind: str, body: Json) -> str:
        """Send one request both ways, and say how the proxy served it."""
        name, before = matrix.name(kind, body), self._tokens_sent()
        if difference := sglang_matrix.DIFFERENCES.get(name):
            wanted = matrix.ask(self._http, self._engines.plain.url, body)
            got = matrix.ask(self._http, self._proxy.url, body)
            problem = f"{name} is not the listed difference:\n  proxy {got}\n  plain {wanted}"
            if not self.comparison.expect(difference(got, wanted), problem):
                return "DIFFERENT"
            verdict = "listed difference"
        elif got := self.comparison.answer(self._proxy.url, kind, body):
            verdict = "same" if got.error is None else "same refusal"
        else:
            return "DIFFERENT"
        if got.error is not None:
            return f"{verdict}, {got.status}"
        # Usage counts a prompt once, and each of its samples has a hand-off.
        least = got.usage[0] * body.get("n", 1) if got.usage else 1
        wait_for(lambda: self._tokens_sent() - before >= least, 10)
        sent = self._tokens_sent() - before
        problem = f"{name}: prefill sent the KV of {sent} tokens, and the prompts have {least}"
        if not self.comparison.expect(sent >= least, problem):
            return "NOT TRANSFERRED"
        if kind in sglang_matrix.EXTENSIONS and not self._same_extension(kind, "stream" in body):
            return "DIFFERENT"
        return f"{verdict}, {sent} tokens sent"

    def _same_extension(self, kind: str, streamed: bool) -> bool:
        """Compare a field of the reply that an `Outcome` leaves out."""
        body = sglang_matrix.forms(kind, MODEL)[streamed]
        got, wanted = (
            sglang_matrix.extension(self._http, server.url, kind, body)
            for server in (self._proxy, self._engines.plain)
        )
        problem = f"{matrix.name(kind, body)}: the proxy gave {got}, and the plain server {wanted}"
        return self.comparison.expect(bool(got) and got == wanted, problem)

    def _client_that_leaves(self) -> None:
        """This also shows that held KV is seen. The answer would outlast `_FREE_SECONDS`."""
        body = {"prompt": "Count:", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with self._http.stream("POST", self._proxy.url + COMPLETIONS, json=body) as response:
            chunks = response.iter_bytes()  # kept, since dropping it closes the connection
            next(chunks)
            seen = wait_for(lambda: self._held()["num_used_tokens"] > 1, 10)
            self.comparison.expect(seen, "a running stream held no KV, so none proves nothing")
        self._nothing_held("after a client left mid-stream")

    def _nothing_held(self, when: str) -> None:
        free = wait_for(lambda: not self._held(), _FREE_SECONDS)
        held = "none" if free else dict(self._held())
        self.comparison.expect(free, f"KV is held {when}: {held}")
        click.echo(f"KV held {when}: {held}")

    def _held(self) -> Counter[str]:
        """Tokens in use and requests in any queue. The gauges of /metrics can be 30 s old."""
        held: Counter[str] = Counter()
        for server in (self._engines.prefill, self._engines.decode):
            [load] = self._http.get(server.url + "/v1/loads").json()["loads"]
            figures = load | load["disaggregation"]
            held += {name: figures[name] for name in _HELD}
        return held

    def _tokens_sent(self) -> int:
        """Prompt tokens whose KV the prefill server has sent. Its health checks do not count."""
        megabytes = self._engines.prefill.metric("sglang:kv_transfer_total_mb_sum")
        return round(megabytes * (1 << 20) / _TOKEN_BYTES)
