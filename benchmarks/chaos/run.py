"""One run: learn the right answers, ask again amid the faults, then look for what is left."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from benchmarks.chaos import traffic, usage
from benchmarks.chaos.fleet import Fleet, running
from benchmarks.chaos.havoc import Havoc, Pace
from benchmarks.failures import Failed
from benchmarks.outcome import Json, Outcome

_LEAVERS = 20  # one request in this many is also sent by a client that leaves
_READMISSION_SECONDS = 30
_MONITOR = {"x-api-key": usage.MONITOR_KEY}
_COUNTS = ("admitted_requests", "queued_requests", "queued_prefills", "buffered_bytes")


@dataclass(frozen=True)
class Plan:
    requests: int
    rate: float  # a second, whatever the fleet is going through
    seed: int
    pace: Pace
    settings: Json
    workers: int = 4  # of each role
    lease: float = 60  # the workers' default


@dataclass
class Report:
    failed: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    escaped: list[str] = field(default_factory=list)  # poison requests
    left_over: list[str] = field(default_factory=list)
    miscounted: list[str] = field(default_factory=list)  # tenants' usage
    usage: Counter[str] = field(default_factory=Counter)  # as the clients that stayed saw it
    latencies: list[float] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    info: Json = field(default_factory=dict)  # the proxy's /cluster_info at the end


async def run(plan: Plan, folder: Path) -> Report:
    """Logs and configs go into `folder`."""
    chance, report = random.Random(plan.seed), Report()
    bodies = [traffic.mixed(serial, chance) for serial in range(plan.requests)]
    settings = plan.settings | {"proxy": plan.settings.get("proxy", {}) | usage.SETTINGS}
    tally = usage.Tally()
    async with (
        running(folder, plan.workers, settings, plan.lease) as fleet,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        wanted = await _answers(fleet.oracle.port, bodies)
        (await http.get(fleet.proxy.url + "/health")).raise_for_status()
        havoc, done = Havoc(fleet, plan.pace, random.Random(plan.seed)), asyncio.Event()

        async def check(serial: int) -> None:
            started, tenant = time.monotonic(), usage.STAYING[serial % 2]
            got = await traffic.ask(fleet.proxy.port, bodies[serial], tenant)
            tally.add(tenant, got, wanted[serial])
            report.latencies.append(time.monotonic() - started)
            if got.error is not None or got.status != 200:
                report.failed.append(f"request {serial}: {got.status} {got.error}")
            elif traffic.uncached(got) != wanted[serial]:
                report.wrong.append(f"request {serial}: {got}, and not {wanted[serial]}")

        async def leave(serial: int, after: float) -> None:
            got = await traffic.leave(fleet.proxy.port, bodies[serial], usage.LEAVING, after)
            tally.add(usage.LEAVING, got, wanted[serial])

        async with asyncio.TaskGroup() as faults:
            faults.create_task(havoc.run(done))
            async with asyncio.TaskGroup() as clients:
                start = time.monotonic()
                for serial in range(plan.requests):
                    await asyncio.sleep(start + serial / plan.rate - time.monotonic())
                    clients.create_task(check(serial))
                    if serial % _LEAVERS == 0:
                        clients.create_task(leave(serial, chance.uniform(0, 0.2)))
            done.set()
        report.faults, report.escaped = havoc.faults, havoc.escaped
        deadline = time.monotonic() + plan.lease + _READMISSION_SECONDS
        while await _audit(http, fleet, report) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(1)
        metrics = await http.get(fleet.proxy.url + "/metrics", headers=_MONITOR)
        report.miscounted = list(tally.mismatches(metrics.text))
        report.usage = sum((tally.seen[tenant] for tenant in usage.STAYING), Counter())
    if "Traceback" in (folder / "proxy.1.log").read_text():
        report.left_over.append("a traceback in the proxy's log")
    return report


async def _answers(port: int, bodies: list[Json]) -> dict[int, Outcome]:
    answers: dict[int, Outcome] = {}

    async def learn(serial: int) -> None:
        answer = answers[serial] = traffic.uncached(await traffic.ask(port, bodies[serial]))
        if answer.status != 200 or not answer.choices:
            raise Failed(f"a single worker gave {answer} for {bodies[serial]}")

    await traffic.each(range(len(bodies)), learn, 8)
    return answers


async def _audit(http: httpx.AsyncClient, fleet: Fleet, report: Report) -> bool:
    """Says whether anything is left."""
    info = report.info = (
        await http.get(fleet.proxy.url + "/cluster_info", headers=_MONITOR)
    ).json()
    counts = {name: info[name] for name in (*_COUNTS, "ejected")}
    for loads in info["in_flight"].values():
        counts |= loads
    for server in fleet.context + fleet.generation:
        stats = (await http.get(server.url + "/stats")).json()
        counts |= {
            f"{server.name} {key}": stats[key] for key in ("requests_active", "handoffs_held")
        }
    report.left_over = [f"{name}: {count}" for name, count in counts.items() if count]
    return bool(report.left_over)
