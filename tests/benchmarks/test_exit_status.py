"""Each benchmark's exit status, without and with `--strict`. No timings are taken."""

import os
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from benchmarks import scale, stress
from benchmarks.__main__ import bench
from benchmarks.bodies import command as bodies
from benchmarks.chaos import command as chaos
from benchmarks.chaos.run import Report
from benchmarks.contenders import CONTENDERS
from benchmarks.failures import Failed, PeakTooLow, Refused, TooSlow
from benchmarks.overhead import command as overhead
from benchmarks.overhead.measures import Sample
from benchmarks.overhead.results import Series
from benchmarks.routing import command as routing
from benchmarks.verdict import Verdict

PASSES, UNMET, FAILS = (0, 0), (0, 1), (1, 1)


@pytest.fixture(autouse=True)
def any_machine(monkeypatch):
    monkeypatch.delenv("DISAGG_CORPUS", raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    for module in (overhead, scale, stress, bodies):
        monkeypatch.setattr(module, "two_cores", lambda: (0, 1))
    for module in (overhead, scale, stress, bodies, chaos):
        monkeypatch.setattr(module, "allow_open_files", lambda needed: needed)


def statuses(*arguments):
    return tuple(
        CliRunner().invoke(bench, [*arguments, *flags], catch_exceptions=False).exit_code
        for flags in ([], ["--strict"])
    )


def returning(measure):
    """An async function that gives `measure(*arguments)`, or raises it."""

    async def measured(*arguments):
        if isinstance(result := measure(*arguments), Failed):
            raise result
        return result

    return measured


@pytest.mark.parametrize("name", bench.commands)
def test_every_benchmark_has_strict(name):
    assert "--strict" in CliRunner().invoke(bench, [name, "--help"]).output


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"fast-vllm": Sample(7), "vllm-router": Sample(10)}, PASSES),
        ({"fast-vllm": Sample(11), "vllm-router": Sample(10)}, UNMET),
        ({"fast-vllm": Sample(7, "it fell behind"), "vllm-router": Sample(10)}, UNMET),
        ({"fast-vllm": Sample(7), "vllm-router": Sample(10, "not kept busy")}, UNMET),
        ({"fast-vllm": Sample(7)}, UNMET),
        ({"fast-vllm": Sample(7), "vllm-router": Refused("400")}, UNMET),
        ({"vllm-router": Sample(10)}, UNMET),
        ({"fast-vllm": Refused("429"), "vllm-router": Sample(10)}, FAILS),
        ({"fast-vllm": TooSlow("timed out"), "vllm-router": Sample(10)}, FAILS),
        ({"fast-vllm": Failed("crashed"), "vllm-router": Sample(10)}, FAILS),
        *(
            ({"fast-vllm": Sample(7), "vllm-router": Sample(10), name: result}, expected)
            for name, result, expected in [
                ("httpx-vllm", Sample(50), PASSES),
                ("httpx-vllm", PeakTooLow("below the offered load"), PASSES),
                ("fast-trtllm", Refused("400"), FAILS),
                ("smg", Refused("400"), PASSES),
                ("smg", Failed("wrong text"), FAILS),
            ]
        ),
    ],
)
def test_overhead(monkeypatch, row, expected):
    results = {
        name: Series(failure=result) if isinstance(result, Failed) else Series([result])
        for name, result in row.items()
    }
    for name in row:
        monkeypatch.setattr(type(CONTENDERS[name]), "install", lambda self: None)
    monkeypatch.setattr(overhead, "_run", returning(lambda plan: {"cpu-1kb": results}))
    assert statuses("overhead", "--measures=cpu-1kb", "--contenders", ",".join(row)) == expected


@pytest.mark.parametrize(("met", "expected"), [(True, PASSES), (False, UNMET)])
def test_routing(monkeypatch, met, expected):
    monkeypatch.setattr(routing, "cost", lambda: [Verdict("A choice", "2 ms", "2 ms", met)])
    assert statuses("routing", "cost") == expected


def test_routing_without_a_readable_trace(tmp_path):
    assert statuses("routing", "mooncake") == UNMET
    assert statuses("routing", "azure", f"--corpus={tmp_path}") == UNMET
    (tmp_path / "azure_code.csv").write_text("")
    assert statuses("routing", "azure", f"--corpus={tmp_path}") == FAILS


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ({}, PASSES),
        ({"failed": ["502"]}, PASSES),
        ({"failed": ["502", "502"]}, FAILS),
        ({"wrong": ["text"]}, FAILS),
        ({"escaped": ["poison"]}, FAILS),
        ({"left_over": ["KV"]}, FAILS),
        ({"miscounted": ["odd has 1 requests"]}, FAILS),
        ({"info": {"retries": {}, "resumed_streams": 0}}, UNMET),
    ],
)
def test_chaos(monkeypatch, tmp_path, found, expected):
    survived = {"latencies": [1, 2], "info": {"retries": {"lost": 1}, "resumed_streams": 1}}
    monkeypatch.setattr(chaos.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(chaos, "run", returning(lambda *_: Report(**survived | found)))
    assert statuses("chaos") == expected


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (lambda _, size: (size, size), PASSES),
        (lambda _, size: (size**2, size), UNMET),
        (lambda *_: Refused("413"), FAILS),
    ],
)
def test_stress(monkeypatch, cost, expected):
    monkeypatch.setattr(stress, "deploy", lambda *_: nullcontext())
    monkeypatch.setattr(stress, "_cost", returning(cost))
    assert statuses("stress", "linear") == expected


@pytest.mark.parametrize(("two", "expected"), [(111, PASSES), (140, UNMET), (Failed("no"), FAILS)])
def test_scale(monkeypatch, two, expected):
    costs = iter([100, two] * 1000)
    monkeypatch.setattr(scale, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(scale, "deploy", lambda *_: nullcontext())
    monkeypatch.setattr(scale, "_request_cpu", returning(lambda _: next(costs)))
    assert statuses("scale", "processes") == expected


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (bodies.Cost(1, 1, 1, 1), PASSES),
        (bodies.Cost(1, 1, 1, 6), UNMET),
        (Failed("it died"), FAILS),
    ],
)
def test_bodies(monkeypatch, cost, expected):
    monkeypatch.setattr(bodies, "_measure", returning(lambda *_: cost))
    assert statuses("bodies") == expected
