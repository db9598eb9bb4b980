"""Whole runs, with the shortest windows. Nothing here depends on how fast they go."""

import os
import sys

import pytest

from benchmarks.contenders import CONTENDERS, Contender, Launch
from benchmarks.overhead.measures import MEASURES
from benchmarks.overhead.rounds import Plan, run_rounds
from benchmarks.process import free_ports

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RELAY = """
import asyncio, sys

async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)

async def relay(reader, writer):
    up_reader, up_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    await asyncio.gather(pipe(reader, up_writer), pipe(up_reader, writer), return_exceptions=True)

async def main():
    await (await asyncio.start_server(relay, "127.0.0.1", int(sys.argv[1]))).serve_forever()

asyncio.run(main())
"""


class Relay(Contender):
    """Gives right answers, straight from the generation worker."""

    def __init__(self, name, source=RELAY, single_hop=False, slow=False):
        self.name, self.source, self.single_hop, self.slow = name, source, single_hop, slow

    def install(self):
        pass

    def launch(self, workers, folder):
        (port,) = free_ports(1)
        upstream = workers.generation_urls[0].rpartition(":")[2]
        return Launch([sys.executable, "-c", self.source, str(port), upstream], lambda: port)


async def run(contenders, measures, rounds):
    core = max(os.sched_getaffinity(0))
    plan = Plan(contenders, [MEASURES[name] for name in measures], rounds, 0.1, core)
    return await run_rounds(plan, progress=print)


async def test_cheats_and_crashes_get_no_figure_and_do_not_stop_the_others():
    contenders = [
        Relay("cheat"),
        Relay("crash", source="raise SystemExit('no such flag')"),
        Relay("floor", single_hop=True),
        Relay("slow floor", single_hop=True, slow=True),
    ]
    row = (await run(contenders, ["latency"], rounds=2))["latency"]
    assert "skipped" in str(row["cheat"].failure)
    assert "no such flag" in str(row["crash"].failure)
    assert [len(row[each.name].values) for each in contenders] == [0, 0, 2, 1]


@pytest.mark.parametrize("name", ["fast-vllm", "fast-trtllm"])
async def test_our_proxy_passes_the_benchmarks_checks(name):
    results = await run([CONTENDERS[name]], ["cpu-ids", "cpu-chunk-tools", "latency"], rounds=1)
    for row in results.values():
        assert row[name].failure is None
        assert row[name].median > 0


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_translated_answers_pass_the_benchmarks_checks(api):
    results = await run([CONTENDERS["fast-vllm"]], [f"{api}-chunk", f"{api}-agent"], rounds=1)
    for row in results.values():
        assert row["fast-vllm"].failure is None
        assert row["fast-vllm"].median > 0
