"""The rows of the table: how each figure is taken, and its target."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.deployment import Deployment, deploy
from benchmarks.failures import PeakTooLow, TooSlow
from benchmarks.overhead import agent_workloads
from benchmarks.overhead.agent_workloads import Conversation
from benchmarks.scripted.script import CHUNKS
from benchmarks.workloads import Workload

BASELINE = "vllm-router"
NUM_HELD_STREAMS = 5000

_SMALL = workloads.chat(1024)
_LARGE = workloads.chat(128 * 1024)
_TRTLLM_RATIO = 0.8  # its hand-off also carries the prompt's token ids
_NUM_TENANTS, _TENANT_TURNS = 1000, 7
_INDEX_FILLING = 2500  # requests
_WARM_UP_SECONDS = 0.1
_OPENING_SECONDS = 5  # For each fifth of the held streams.
_SATURATED = 0.9  # The share of a core above which it counts as the bottleneck.

_MakeWorkload = Callable[..., Workload]


@dataclass(frozen=True)
class Trial:
    deployment: Deployment
    scale: float  # Multiplies the length of every timed window.
    peaks: Mapping[str, float]  # Requests a second, by contender, in this round.


@dataclass(frozen=True)
class Sample:
    value: float
    caveat: str | None = None


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    unit: str
    take: Callable[[Trial], Awaitable[Sample]]
    max_ratio: float | None = None
    max_value: float | None = None
    fresh_process: bool = False
    ours_only: bool = False
    by_cache: bool = False
    baseline: str = BASELINE
    for_trtllm: bool = False  # the target holds for that dialect too, as `_TRTLLM_RATIO`

    def limit(self, contender: Contender) -> float | None:
        """The most that its ratio may be, or else its value."""
        if contender.held_to_targets:
            return self.max_ratio or self.max_value
        return _TRTLLM_RATIO if self.for_trtllm and contender.name == "fast-trtllm" else None

    def applies_to(self, contender: Contender) -> bool:
        # vllm-router routes by cache only if the workers tokenize for it, which these do not.
        if self.by_cache and (contender.single_hop or contender.name == BASELINE):
            return False
        return contender.ours or not self.ours_only


async def _cpu_at_rest(deployment: Deployment) -> float:
    # A proxy still has book-keeping to do after the last byte of a reply.
    await asyncio.sleep(0.01)
    return deployment.process.cpu_seconds()


async def _request_cpu(workload: Workload, at_once: int, trial: Trial) -> Sample:
    with trial.deployment.load(workload) as load:
        await load.closed_loop(at_once, _WARM_UP_SECONDS)
        before = await _cpu_at_rest(trial.deployment)
        started = time.perf_counter()
        num_requests = len(await load.closed_loop(at_once, 0.5 * trial.scale))
        elapsed = time.perf_counter() - started
        spent = await _cpu_at_rest(trial.deployment) - before
    # A proxy with time to spare sleeps and wakes more often. For a peer, that would flatter us.
    is_unfair = spent < _SATURATED * elapsed and not trial.deployment.contender.ours
    caveat = "the load did not keep it busy, so its true cost is lower" if is_unfair else None
    return Sample(spent / num_requests * 1e6, caveat)


async def _routed_cpu(trial: Trial) -> Sample:
    """No two prompts start alike, so each is indexed whole, and pushes an older one out."""
    with trial.deployment.load(_LARGE) as load:
        while load.num_answered < _INDEX_FILLING * trial.scale**2:
            await load.closed_loop(16, _WARM_UP_SECONDS)
    return await _request_cpu(_LARGE, 16, trial)


async def _tenants_cpu(trial: Trial, *, quotas: bool = False) -> Sample:
    """A second proxy has the tenants, and the two take turns on one core."""
    plain = trial.deployment
    shared = plain.contender.with_tenants(_NUM_TENANTS, quotas=quotas)
    async with deploy(shared, plain.core) as deployment:
        pair, ratios = (trial, replace(trial, deployment=deployment)), []
        for _ in range(_TENANT_TURNS):
            none, many = [await _request_cpu(_SMALL, 64, each) for each in pair]
            ratios.append(many.value / none.value)
    return Sample(statistics.median(ratios))


async def _chunk_cpu(make: _MakeWorkload, trial: Trial) -> Sample:
    """From when all streams are open to their end, so that work put off until then counts."""
    num_streams, num_chunks, interval = 256, max(round(75 * trial.scale), 2), 0.02
    deployment = trial.deployment
    workload = make(num_tokens=1 + num_chunks, stream=True)
    with deployment.load(workload) as load:
        await load.closed_loop(8, 0)
        deployment.workers.hold_streams(after_tokens=1)
        await load.open_streams(num_streams, num_events=workload.num_opening_events + 1)
        before = await _cpu_at_rest(deployment)
        started = time.perf_counter()
        deployment.workers.release_streams(interval)
        await load.finish_streams()
        elapsed = time.perf_counter() - started
        spent = await _cpu_at_rest(deployment) - before
    caveat = None
    if spent > _SATURATED * num_chunks * interval or elapsed > num_chunks * interval + 0.5:
        caveat = "it fell behind and read several chunks at once, so the true cost is higher"
    return Sample(spent / (num_streams * num_chunks) * 1e6, caveat)


async def _median_latency(trial: Trial) -> Sample:
    with trial.deployment.load(_SMALL) as load:
        await load.closed_loop(1, _WARM_UP_SECONDS)
        latencies = await load.closed_loop(1, 0.3 * trial.scale)
    return Sample(statistics.median(latencies) * 1e6)


async def _peak(trial: Trial) -> Sample:
    with trial.deployment.load(_SMALL) as load:
        await load.closed_loop(64, _WARM_UP_SECONDS)
        started, own_cpu = time.perf_counter(), time.process_time()
        num_requests = len(await load.closed_loop(64, 0.5 * trial.scale))
        elapsed, own_cpu = time.perf_counter() - started, time.process_time() - own_cpu
    caveat = "the load's core was full, so the true peak is higher"
    return Sample(num_requests / elapsed, caveat if own_cpu > _SATURATED * elapsed else None)


def offered_rate(peaks: Mapping[str, float]) -> float:
    """80% of the slowest peak among those that the target compares, or else of whoever ran."""
    compared = [
        peak for name, peak in peaks.items() if name == BASELINE or CONTENDERS[name].held_to_targets
    ]
    return 0.8 * min(compared or peaks.values())


async def _p99_latency(trial: Trial) -> Sample:
    lanes = 256
    peak = trial.peaks.get(trial.deployment.contender.name)
    if peak is None:
        raise TooSlow("it has no peak to hold against the offered load")
    rate = offered_rate(trial.peaks)
    if peak < rate:
        raise PeakTooLow(f"its peak of {peak:,.0f} requests/s is below the {rate:,.0f} offered")
    with trial.deployment.load(_SMALL) as load:
        await load.closed_loop(lanes, 0)
        latencies = await load.open_loop(rate, 1.5 * trial.scale, lanes)
    return Sample(statistics.quantiles(latencies, n=100, method="inclusive")[98] * 1e3)


async def _stream_memory(trial: Trial) -> Sample:
    """Streams are held 16 tokens in, so that what a proxy keeps of the answer counts."""
    deployment = trial.deployment
    with deployment.load(workloads.chat(1024, num_tokens=18, stream=True)) as load:
        await load.closed_loop(8, _WARM_UP_SECONDS)
        before = deployment.process.resident_bytes()
        deployment.workers.hold_streams(after_tokens=16)
        try:
            for _ in range(5):
                async with asyncio.timeout(_OPENING_SECONDS * max(trial.scale, 1)):
                    await load.open_streams(NUM_HELD_STREAMS // 5, num_events=17)
        except TimeoutError:
            opened = f"{load.num_open_streams:,} of {NUM_HELD_STREAMS:,}"
            raise TooSlow(f"it opened {opened} streams in the time allowed") from None
        grown = deployment.process.resident_bytes() - before
        deployment.workers.release_streams()
        await load.finish_streams()
    return Sample(grown / NUM_HELD_STREAMS / 1024)


async def _startup(trial: Trial) -> Sample:
    return Sample(trial.deployment.startup_seconds)


async def _translated_chunk(api: _MakeWorkload, trial: Trial) -> Sample:
    relayed = await _chunk_cpu(partial(agent_workloads.chat, agent_workloads.SHORT), trial)
    translated = await _chunk_cpu(partial(api, agent_workloads.SHORT), trial)
    return Sample(translated.value / relayed.value, translated.caveat or relayed.caveat)


async def _translated_request(api: _MakeWorkload, talk: Conversation, trial: Trial) -> Sample:
    chat = await _request_cpu(agent_workloads.chat(talk), 16, trial)
    return Sample((await _request_cpu(api(talk), 16, trial)).value / chat.value)


def _translation_measures(name: str, api: _MakeWorkload) -> list[Measure]:
    """Each is a ratio to the same chat, which the same process serves just before."""
    request = partial(_translated_request, api)
    rows = {
        "chunk": ("a chunk", partial(_translated_chunk, api)),
        "400kb": ("400 KB in one message", partial(request, agent_workloads.ONE_MESSAGE)),
        "agent": ("400 KB in 100 tool turns", partial(request, agent_workloads.AGENT_HISTORY)),
    }
    return [
        Measure(
            f"{name}-{key}",
            f"CPU, /v1/{name}, {title}",
            "x chat",
            take,
            max_value=2.0,
            ours_only=True,
        )
        for key, (title, take) in rows.items()
    ]


def _request_measures(size: str, size_bytes: int, at_once: int, max_ratio: float) -> list[Measure]:
    """The peers parse the prompt, so plain words cost them least, and a chat's escapes more."""
    kinds = {"": ("of plain words", workloads.completion), "-chat": ("chat", workloads.chat)}
    return [
        Measure(
            f"cpu-{size.lower().replace(' ', '')}{suffix}",
            f"CPU, {size} {title}, {at_once} at once",
            "µs",
            partial(_request_cpu, make(size_bytes), at_once),
            max_ratio=max_ratio,
            for_trtllm=True,
        )
        for suffix, (title, make) in kinds.items()
    ]


def _chunk_measures() -> list[Measure]:
    """The target is for the plain chunk."""
    return [
        Measure(
            f"cpu-chunk-{kind}" if kind else "cpu-chunk",
            f"CPU a chunk {CHUNKS[kind]}" if kind else "CPU a chunk, 256 streams, 20 ms apart",
            "µs",
            partial(_chunk_cpu, partial(workloads.chat, 1024, chunks=kind)),
            max_ratio=None if kind else 0.95,
        )
        for kind in (None, *CHUNKS)
    ]


MEASURES = {
    measure.name: measure
    for measure in (
        *_request_measures("1 KB", 1024, 64, max_ratio=0.8),
        *_request_measures("128 KB", 128 * 1024, 16, max_ratio=0.55),
        Measure(
            "cpu-ids",
            "CPU, prompt of 32k token ids, 16 at once",
            "µs",
            partial(_request_cpu, workloads.token_ids(32 * 1024), 16),
            max_ratio=0.12,
        ),
        *_chunk_measures(),
        Measure("latency", "Median latency, one at a time", "µs", _median_latency, max_ratio=1.0),
        Measure("peak", "Peak, 1 KB chat, 64 at once", "requests/s", _peak),
        Measure("p99", "p99 latency at 80% of the slower peak", "ms", _p99_latency, max_ratio=1.5),
        Measure(
            "memory",
            f"Memory an open stream, {NUM_HELD_STREAMS:,} streams",
            "KB",
            _stream_memory,
            max_ratio=0.5,
            fresh_process=True,  # A used heap would hide growth in its free space.
        ),
        Measure(
            "cpu-routed",
            "CPU, 128 KB chat routed by cache, 8 + 8 workers, beside smg",
            "µs",
            _routed_cpu,
            max_ratio=1.0,
            fresh_process=True,
            by_cache=True,
            baseline="smg",
        ),
        Measure(
            "cpu-tenants",
            f"CPU, 1 KB request, {_NUM_TENANTS:,} tenants",
            "x none",
            _tenants_cpu,
            max_value=1.15,
            fresh_process=True,
            ours_only=True,
        ),
        Measure(
            "cpu-quotas",
            "The same, each with three quotas and a cache salt",
            "x none",
            partial(_tenants_cpu, quotas=True),
            max_value=1.15,
            fresh_process=True,
            ours_only=True,
        ),
        Measure(
            "startup",
            "Start-up to listening",
            "s",
            _startup,
            max_value=1.5,
            fresh_process=True,
            ours_only=True,
        ),
        *_translation_measures("responses", agent_workloads.responses),
        *_translation_measures("messages", agent_workloads.messages),
    )
}
