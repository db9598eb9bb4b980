"""The live slice through HAProxy: one proxy, and two replicas with and without a real store."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.failures import Failed
from benchmarks.process import Process, free_ports
from benchmarks.routing.replicas import MIN_CAPACITY
from benchmarks.routing.serving import LiveSlice, Replicas, Watcher
from benchmarks.verdict import Skipped, Verdict
from disagg_server.planner.simulator.replay import percentile
from disagg_server.planner.trace.model import Trace

_HAPROXY_CONFIG = Path(__file__).parents[2] / "deploy/compose/haproxy.cfg"
_START_SECONDS = 30
_MIN_SHARE = 0.25
# Of the slice's speed. It keeps the workers about 90% busy, so that queues set the latency.
_FULL_LOAD = 1.25
_ALONE, _SHARING = "One proxy", "Two replicas with a store"
# Replicas get a share of the load. If they are no slower, they have that share of the capacity.
_WAYS = (
    (_ALONE, 1, False, 1),
    (_SHARING, 2, True, MIN_CAPACITY),
    ("Two replicas with none", 2, False, MIN_CAPACITY),
)


def shared_state(whole: Trace) -> Iterator[str | Verdict | Skipped]:
    haproxy = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    redis = shutil.which("redis-server")
    if haproxy is None or redis is None:
        yield Skipped("it needs the programs haproxy and redis-server")
        return
    live, p90 = LiveSlice(whole), {}
    yield f"{live} The whole load is {_FULL_LOAD}x that speed.\n"
    yield "| Proxies | Load | Reused | Reply p50, p90, p99 (s) | Requests by replica |"
    for way, replicas, has_store, share in _WAYS:
        with ExitStack() as stack:
            servers = _Servers(haproxy, redis, stack)
            store = servers.start_store() if has_store else None
            config = live.config(replicas=replicas, store=store)
            reused, latencies = live.serve(
                config,
                load=_FULL_LOAD * share,
                balancer=servers.start_balancer,
                watch=servers.watch,
            )
        counts = sorted(servers.answered.values())
        if len(counts) != replicas or counts[0] < _MIN_SHARE * sum(counts):
            raise Failed(f"{way}: HAProxy did not spread the requests: {counts}")
        p90[way] = percentile(latencies, 90)
        times = ", ".join(f"{percentile(latencies, at):.2f}" for at in (50, 90, 99))
        yield f"| {way} | {share:.0%} | {reused:.1%} | {times} | {', '.join(map(str, counts))} |"
    yield Verdict(
        f"p90 of two replicas with a store, at {MIN_CAPACITY:.0%} of the load",
        f"{p90[_SHARING]:.3f} s",
        f"one proxy's {p90[_ALONE]:.3f} s at the whole load",
        p90[_SHARING] <= p90[_ALONE],
    )


class _Servers:
    """The store and the load balancer of one replay."""

    def __init__(self, haproxy: str, redis: str, stack: ExitStack) -> None:
        self.answered: Counter[str] = Counter()  # by the proxy's address
        self._haproxy, self._redis = haproxy, redis
        self._stack = stack
        self._folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="disagg-bench-"))
        )
        self._proxies: dict[str, str] = {}  # by HAProxy's names

    def start_store(self) -> str:
        [port] = free_ports(1)
        self._start(
            [self._redis, "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port, {}
        )
        return f"redis://127.0.0.1:{port}"

    def start_balancer(self, urls: Sequence[str]) -> str:
        """The shipped config names two proxies, so a lone one stands for both."""
        first, second = (url.removeprefix("http://") for url in (urls[0], urls[-1]))
        self._proxies = {"proxy-1": first, "proxy-2": second}
        [port] = free_ports(1)
        env = {"PROXY_1": first, "PROXY_2": second, "BIND": f"127.0.0.1:{port}"}
        self._start([self._haproxy, "-f", str(_HAPROXY_CONFIG)], port, env)
        return f"http://127.0.0.1:{port}"

    def watch(self, cluster: Replicas) -> Watcher:
        return self._count

    async def _count(self, response: httpx.Response) -> None:
        if (name := response.headers.get("x-proxy")) is not None:
            self.answered[self._proxies[name]] += 1

    def _start(self, command: Sequence[str], port: int, env: Mapping[str, str]) -> None:
        name = Path(command[0]).name
        process = Process(command, None, self._folder / f"{name}.log", env)
        self._stack.callback(process.kill)
        deadline = time.monotonic() + _START_SECONDS
        while port not in {number for _, number in process.listeners()}:
            if (obituary := process.obituary()) or time.monotonic() > deadline:
                raise Failed(f"{name} {obituary or 'did not start'}")
            time.sleep(0.05)
