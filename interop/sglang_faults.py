"""Faults put into real SGLang servers: cut streams, a frozen scheduler, a dead bootstrap port."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.outcome import Json
from interop import matrix, sglang_matrix
from interop.comparison import RESUMABLE, Comparison
from interop.servers import Launcher, Server, wait_for
from interop.sglang_servers import MODEL, Engines

_RESUMED = (
    *(kind for kind in RESUMABLE if kind != "list of prompts"),  # it has a listed difference
    *("rid", "chat ending in an assistant message", "continue_final_message"),
    *("penalties", "seeded sample", "tools on offer", "token ids"),
)
# No continuation of these kinds is right. Each is named for the field that the error must name.
_NOT_RESUMED = ("input_ids", "stop_regex")
# SGLang's /ready turns 503 after 20 s, and the proxy then wants three bad probes.
_EJECT_SECONDS = 60


def cut_streams(comparison: Comparison, launcher: Launcher, engines: Engines) -> None:
    cutter = launcher.cutter(engines.decode)
    proxy = launcher.proxy("cut-proxy", {"urls": [engines.prefill.url]}, {"urls": [cutter.url]})
    comparison.cut_streams(proxy, cutter, {kind: _stream(kind) for kind in _RESUMED})
    ended = 0
    for kind in _NOT_RESUMED:
        wanted = matrix.ask(proxy.http, engines.plain.url, _stream(kind))
        cutter.events_left = 3
        got = matrix.ask(proxy.http, proxy.url, _stream(kind))
        cutter.events_left = None
        text = got.choices[0].text if got.choices else ""
        ended += comparison.expect(
            f"`{kind}`" in (got.error or "")
            and got.dones == 0
            and text != ""
            and wanted.choices[0].text.startswith(text),
            f"{kind}, cut, should end with an error:\n  proxy {got}\n  plain {wanted}",
        )
    click.echo(f"Cut streams that end with an error that says why: {ended} of {len(_NOT_RESUMED)}")
    proxy.process.kill()


def frozen_scheduler(comparison: Comparison, proxy: Server, engine: Server) -> None:
    """The engine's HTTP process goes on answering, so only its scheduler's silence shows."""

    def ejected() -> list[str]:
        return list(proxy.cluster_info()["ejected"])

    body = sglang_matrix.forms("completion", MODEL)[0]
    wanted = comparison.answer(proxy.url, "completion", body)
    with ThreadPoolExecutor() as threads:
        with _frozen(engine):
            # With no other worker to move to, this request waits for the thaw.
            caught = threads.submit(matrix.ask, proxy.http, proxy.url, body)
            out = _seconds_until(lambda: ejected() == [engine.url], _EJECT_SECONDS)
            if comparison.expect(out is not None, f"{engine.name} froze; ejected: {ejected()}"):
                refusal = matrix.ask(proxy.http, proxy.url, body)
                comparison.expect(refusal.status == 503, f"with no {engine.name}: {refusal}")
        back = _seconds_until(lambda: not ejected(), _EJECT_SECONDS)
        comparison.expect(back is not None, f"{engine.name} thawed; ejected: {ejected()}")
        got = caught.result()
    comparison.expect(got == wanted, f"the request that met the frozen {engine.name} got {got}")
    comparison.answer(proxy.url, "completion", body)
    click.echo(
        f"Frozen {engine.name} scheduler: ejected after {out} s, back {back} s after the thaw"
    )


def dead_bootstrap_port(comparison: Comparison, launcher: Launcher, engines: Engines) -> None:
    """The prefill server is listed twice. One entry's /server_info names a port that is closed."""
    relay = launcher.cutter(engines.prefill)
    field = b'"disaggregation_bootstrap_port":%5d'
    relay.rewrite = field % engines.bootstrap_port, field % launcher.port()
    context = {"urls": [relay.url, engines.prefill.url]}
    proxy = launcher.proxy("dead-port-proxy", context, {"urls": [engines.decode.url]})
    started = time.monotonic()
    answers = [
        comparison.answer(proxy.url, kind, body)
        for kind in ("rid", "completion", "chat")
        for body in sglang_matrix.forms(kind, MODEL)
    ]
    info = proxy.cluster_info()
    comparison.expect(bool(info["retries"]), "no request met the dead bootstrap port")
    blamed = set(info["ejected"]) - {relay.url}
    comparison.expect(not blamed, f"the dead bootstrap port got {blamed} ejected")
    click.echo(
        f"Dead bootstrap port: {sum(map(bool, answers))} of {len(answers)} answered rightly "
        f"in {time.monotonic() - started:.0f} s, with retries {info['retries']}"
    )
    proxy.process.kill()


def _stream(kind: str) -> Json:
    return sglang_matrix.forms(kind, MODEL)[1] | {"max_tokens": 12}


@contextmanager
def _frozen(engine: Server) -> Iterator[None]:
    # A process's id is that of its first thread, which is the lowest.
    scheduler = min(
        thread
        for thread in engine.process.thread_seconds()
        if Path(f"/proc/{thread}/cmdline").read_text().startswith("sglang::scheduler")
    )
    os.kill(scheduler, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(scheduler, signal.SIGCONT)


def _seconds_until(condition: Callable[[], bool], limit: float) -> int | None:
    started = time.monotonic()
    return round(time.monotonic() - started) if wait_for(condition, limit) else None
