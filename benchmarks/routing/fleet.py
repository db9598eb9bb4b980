"""The live slice through one process, two processes on one port, and two separate replicas."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.failures import Failed
from benchmarks.routing.serving import LiveSlice, Replicas, Watcher
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.replay import percentile
from disagg_server.planner.trace.model import Trace

_WAYS = (("One process", 1, 1), ("Two processes", 2, 1), ("Two replicas", 1, 2))
# Looking up a connection takes milliseconds, so only one in this many is.
_SAMPLE_EVERY = 15
_MIN_SHARE = 0.25
_MIN_KEPT = 0.9


def fleet(whole: Trace) -> Iterator[str | Verdict]:
    load = LiveSlice(whole)
    yield f"{load} There are no KV events, and each request has a connection of its own."
    reused = {}
    for way, processes, replicas in _WAYS:
        census = _Census()
        config = load.config(processes=processes, replicas=replicas)
        reused[way], latencies = load.serve(config, watch=census.watch)
        counts = sorted(census.answered.values())
        split = " and ".join(map(str, counts))
        if len(counts) != processes * replicas or counts[0] < _MIN_SHARE * sum(counts):
            raise Failed(f"{way}: the sampled requests did not reach all alike: {split or 'none'}")
        yield (
            f"{way}: {reused[way]:.1%} reused, and a p90 reply of {percentile(latencies, 90):.2f} "
            f"s. Sampled requests by process: {split}."
        )
    alone = reused.pop(_WAYS[0][0])
    for way, share in reused.items():
        yield _kept_reuse(way, share, alone)


def _kept_reuse(what: str, reused: float, alone: float) -> Verdict:
    what, target = f"{what}, reuse over one process's", f"at least {_MIN_KEPT:.0%}"
    if not alone:
        return Verdict(what, "one process reused nothing", target, False)
    figure = f"{reused / alone:.1%}, or {reused:.1%} of tokens against {alone:.1%}"
    return Verdict(what, figure, target, reused >= _MIN_KEPT * alone)


class _Census:
    """Asks Linux which process is at the other end of a connection."""

    def __init__(self) -> None:
        self.answered: Counter[int] = Counter()  # by process id
        self._pids: list[int] = []
        self._replies = 0

    def watch(self, cluster: Replicas) -> Watcher:
        for pid in cluster.proxies.values():
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            self._pids += [pid, *map(int, children)]
        return self._count

    async def _count(self, response: httpx.Response) -> None:
        self._replies += 1
        if self._replies % _SAMPLE_EVERY == 0:
            extra = response.extensions["network_stream"].get_extra_info
            name = _socket_name(extra("server_addr")[1], extra("client_addr")[1])
            self.answered.update(pid for pid in self._pids if name in _open_files(pid))


def _socket_name(local_port: int, remote_port: int) -> str | None:
    local, remote = f":{local_port:04X}", f":{remote_port:04X}"
    for fields in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if fields[1].endswith(local) and fields[2].endswith(remote):
            return f"socket:[{fields[9]}]"
    return None


def _open_files(pid: int) -> Iterator[str]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            yield os.readlink(descriptor)
