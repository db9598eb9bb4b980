"""TensorRT-LLM's timing reports: /perf_metrics, the timing headers, and the files."""

import json
import re
import time

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.fields import encode
from disagg_server.proxy.membership.perf_metrics import PerfMetrics
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import OK, LegRecord, RequestRecord
from tests.support.harness import PROMPT, STREAM, every_stack
from tests.support.program import MANY
from tests.support.scrape import scrape
from tests.support.waiting import until

ASK = {"X-TRTLLM-return-metrics": "1"}
TIMING = {
    "Server-Timing": "server_queue;dur=1.5, server_ttft;dur=8.0",
    "X-TRTLLM-Start-End-Time": "server-start;ts=100.0, server-end;ts=100.5",
    "X-TRTLLM-Step-Metrics": "server-step-0-forward;dur=2.1",
}


def keeps_records(worker, role):
    """Its /perf_metrics gives each record once, as a real one does."""
    given = 0

    async def page(call):
        nonlocal given
        params = [
            body["disaggregated_params"] for body in worker.bodies[given:] if "prompt" in body
        ]
        given = len(worker.bodies)
        await call.reply([{"ctx_request_id": p["disagg_request_id"], "by": role} for p in params])

    worker.pages["/perf_metrics"] = page


def reports_timing(fleet, timing=TIMING):
    async def prefill(call):
        asked = call.headers.get("x-trtllm-return-metrics") == "1"
        await call.reply(fleet.p.prefill(call.body), headers=timing if asked else None)

    async def decode(call):
        answer, asked = await fleet.d.collect(call), "x-trtllm-return-metrics" in call.headers
        if not call.body.get("stream"):
            return await call.reply(answer.whole(), headers=timing if asked else None)
        await call.start_stream()
        for chunk in [*answer.chunks(), "[DONE]"]:
            await call.event(chunk)
        if asked:
            await call.send(f"event: trtllm.perf_metrics\ndata: {json.dumps(timing)}\n\n".encode())
        return await call.end_stream()

    fleet.p.serve, fleet.d.serve = prefill, decode


async def timing_of(fleet, body):
    response = await fleet.proxy.http.post("/v1/completions", json=body, headers=ASK)
    if not body.get("stream"):
        return {name: response.headers[name] for name in TIMING if name in response.headers}
    _, after = response.text.split("data: [DONE]\n\n")
    return after and json.loads(after.removeprefix("event: trtllm.perf_metrics\ndata: "))


async def perf_metrics(fleet):
    return (await fleet.proxy.http.get("/perf_metrics")).json()


async def test_perf_metrics_is_empty_unless_switched_on(start):
    fleet = await start()
    (await fleet.post(PROMPT)).ok()
    assert await perf_metrics(fleet) == []


async def test_the_latest_requests_are_joined_and_given_once(start):
    fleet = await start(perf_metrics_max_requests=2)
    keeps_records(fleet.p, "ctx")
    keeps_records(fleet.d, "gen")
    before = time.monotonic()
    for body in (PROMPT, PROMPT, PROMPT | STREAM):
        (await fleet.post(body)).ok()
    found = await perf_metrics(fleet)
    for record, id in zip(found, fleet.kv.claimed[1:], strict=True):
        arrival = record.pop("disagg_server_arrival_time")
        assert before < arrival < record.pop("disagg_server_first_token_time") < time.monotonic()
        assert record == {
            "ctx_server": fleet.p.url,
            "gen_server": fleet.d.url,
            "ctx_perf_metrics": {"ctx_request_id": id, "by": "ctx"},
            "gen_perf_metrics": {"ctx_request_id": id, "by": "gen"},
        }
    assert await perf_metrics(fleet) == []


async def test_a_record_that_is_late_is_waited_for_and_a_missing_route_is_not(start):
    fleet = await start(perf_metrics_max_requests=9)
    keeps_records(fleet.p, "ctx")
    fleet.d.pages["/perf_metrics"] = (200, [])
    (await fleet.post(PROMPT)).ok()
    assert await perf_metrics(fleet) == []
    del fleet.d.pages["/perf_metrics"]
    [record] = await perf_metrics(fleet)
    assert (record["ctx_perf_metrics"]["by"], record["gen_perf_metrics"]) == ("ctx", None)


async def test_a_workers_clock_is_shifted_onto_ours(start):
    async def clock(call):
        now = time.monotonic() + 1000
        await call.reply({"receive_ts": now, "transmit_ts": now})

    async def takes_offset(call):
        await call.reply({})

    fleet = await start(run=False, perf_metrics_max_requests=9)
    fleet.p.pages["/steady_clock_offset"] = clock
    fleet.p.script.append(takes_offset)
    for worker in fleet.workers:
        await worker.start()
    await fleet.launch().ready()
    await until(lambda: fleet.p.calls)
    assert fleet.p.bodies == [{"offset": pytest.approx(-1000, abs=5)}]


async def test_several_processes_report_as_one(run):
    fleet = await run(perf_metrics_max_requests=99)
    keeps_records(fleet.p, "ctx")
    keeps_records(fleet.d, "gen")
    for _ in range(MANY):
        (await fleet.post(PROMPT)).ok()
    ids = [record["gen_perf_metrics"]["ctx_request_id"] for record in await perf_metrics(fleet)]
    assert sorted(ids) == sorted(fleet.kv.claimed)
    got = await scrape(fleet)
    assert (got("total_responses_total"), got("disagg_request_seconds_count")) == (MANY, MANY)
    assert len((await fleet.proxy.http.get("/status")).json()["recent"]) == MANY


@every_stack
@pytest.mark.parametrize("extra", [{}, STREAM], ids=["whole", "stream"])
async def test_a_client_that_asks_gets_our_times_and_the_workers(start, extra):
    fleet = await start(return_perf_metrics=True)
    reports_timing(fleet)
    found = await timing_of(fleet, PROMPT | extra)
    ours = ["queue", "prefill", *["handoff"] * bool(extra), "decode", "ttft", "e2e"]
    assert re.findall(r"disagg_(\w+);dur=[\d.]+", found["Server-Timing"]) == ours
    theirs = "ctx_queue;dur=1.5, ctx_ttft;dur=8.0, gen_queue;dur=1.5, gen_ttft;dur=8.0"
    assert found["Server-Timing"].endswith(theirs)
    assert "ctx-end;ts=100.5, gen-start;ts=100.0" in found["X-TRTLLM-Start-End-Time"]
    assert (
        found["X-TRTLLM-Step-Metrics"] == "ctx-step-0-forward;dur=2.1, gen-step-0-forward;dur=2.1"
    )

    unasked = (await fleet.post(PROMPT | extra)).ok().response
    assert "timing" not in (unasked.text + str(unasked.headers)).lower()


@pytest.mark.parametrize("extra", [{}, STREAM], ids=["whole", "stream"])
async def test_but_only_if_the_config_allows_it(start, extra):
    fleet = await start()
    reports_timing(fleet)
    assert not await timing_of(fleet, PROMPT | extra)


async def test_details_that_are_too_large_or_odd_are_left_out(start):
    fleet = await start(return_perf_metrics=True)
    large = {"X-TRTLLM-Step-Metrics": "server-step;dur=1, " * 3000 + "a", "Server-Timing": "<b>"}
    reports_timing(fleet, TIMING | large)
    found = await timing_of(fleet, PROMPT)
    assert found.keys() == {"Server-Timing", "X-TRTLLM-Start-End-Time"}
    assert "<" not in found["Server-Timing"]


async def test_a_line_is_written_for_each_request(start, tmp_path):
    fleet = await start(perf_metrics_output_dir=str(tmp_path / "new"))
    fleet.check_after = False
    reports_timing(fleet)
    (await fleet.post(PROMPT | STREAM, headers={"x-request-id": "job-7"})).ok()
    assert not await timing_of(fleet, PROMPT)
    await fleet.proxy.close()
    [file] = (tmp_path / "new").glob("perf_metrics-disagg-*.jsonl")
    first, _ = map(json.loads, file.read_text().splitlines())
    assert (first["schema_version"], first["request_id"], first["status"]) == (
        1,
        "job-7",
        "complete",
    )
    names = ("server_arrival", "ctx_dispatch", "server_first_token", "server_end")
    times = [first[f"disagg_{name}_time"] for name in names]
    assert times == sorted(set(times))
    assert first["gen_perf_metrics"]["perf_metrics"]["timing_metrics"] == {
        "arrival_time": 100,
        "first_scheduled_time": 100.0015,
        "first_token_time": 100.008,
        "last_token_time": 100.5,
    }


async def test_a_folder_that_cannot_be_made_is_an_error_at_start(start, tmp_path):
    (tmp_path / "file").touch()
    fleet = await start(run=False, perf_metrics_output_dir=str(tmp_path / "file"))
    with pytest.raises(StartupError, match="perf_metrics_output_dir: cannot write in"):
        fleet.launch()


def test_a_handoff_that_is_sent_again_keeps_its_context_worker():
    def leg(role, worker, attempt, outcome=OK, id=None):
        return LegRecord(
            role, worker, attempt, 1, 1, 0, 8, None, 0, False, outcome=outcome, handoff_id=id
        )

    legs = [leg("context", "p1", 1), leg("context", "p2", 2)]  # two samples
    legs += [leg("generation", "d1", 1, "unreachable", 71), leg("generation", "d2", 2, id=72)]
    legs += [leg("generation", "d2", 3, id=71)]
    found = timings.entries(RequestRecord(b"id", "chat", 1, legs, [], True))
    assert {entry.ctx_request_id: entry.ctx_server for entry in found} == {71: "p1", 72: "p2"}


@pytest.mark.parametrize(
    "odd",
    ['"\\ud800"', "[" * 5000 + "]" * 5000, '"%s"' % ("x" * 20_000)],
    ids=["surrogate", "deep", "large"],
)
async def test_one_workers_odd_records_do_not_cost_the_others(start, monkeypatch, odd):
    async def page(call):
        await call.reply(f'[{{"ctx_request_id": {fleet.kv.claimed[0]}, "a": {odd}}}]'.encode())

    monkeypatch.setattr("disagg_server.proxy.membership.perf_metrics._PATIENCE_SECONDS", 0)
    monkeypatch.setattr("disagg_server.proxy.membership.perf_metrics._MAX_BYTES", 15_000)
    fleet = await start(perf_metrics_max_requests=9)
    keeps_records(fleet.p, "ctx")
    fleet.d.pages["/perf_metrics"] = page
    (await fleet.post(PROMPT)).ok()
    [record] = await perf_metrics(fleet)
    assert (record["ctx_perf_metrics"]["by"], record["gen_perf_metrics"]) == ("ctx", None)


async def test_a_mixed_workers_context_record_is_not_taken_for_both(start):
    fleet = await start()
    url, found = fleet.p.url, []
    joiner = PerfMetrics(fleet.proxy.app.clients.http, 9)
    for entries, by in (([timings.Entry(url, url, 7, 1, 2)], "ctx"), ([], "gen")):
        fleet.p.pages["/perf_metrics"] = (200, [{"ctx_request_id": 7, "by": by}])
        found += json.loads(encode(await joiner.join(entries)))
    [record] = found
    assert (record["ctx_perf_metrics"]["by"], record["gen_perf_metrics"]["by"]) == ("ctx", "gen")


@pytest.mark.parametrize("stamp", [10**400, float("nan"), "1", None], ids=lambda n: str(n)[:5])
async def test_a_clock_that_makes_no_sense_is_left_alone(start, stamp):
    fleet = await start()
    fleet.p.pages["/steady_clock_offset"] = (200, {"receive_ts": stamp, "transmit_ts": stamp})
    await PerfMetrics(fleet.proxy.app.clients.http, 9).sync_clock(fleet.p.url)
    assert fleet.p.bodies == []


@pytest.mark.parametrize("items", [2500, 50_000])
async def test_no_worker_can_push_the_timings_past_their_limit(start, items):
    fleet = await start(return_perf_metrics=True)

    async def decode(call):
        answer = await fleet.d.collect(call)
        await call.start_stream()
        for chunk in [*answer.chunks(), "[DONE]"]:
            await call.event(chunk)
        timing = json.dumps(dict.fromkeys(TIMING, "server_queue;dur=1.5, " * items))
        await call.send(f"event: trtllm.perf_metrics\ndata: {timing}\n\n".encode())
        await call.end_stream()

    fleet.d.script.append(decode)
    found = await timing_of(fleet, PROMPT | STREAM)
    assert "disagg_e2e" in found["Server-Timing"]
    assert sum(map(len, found.values())) <= 80 << 10


def test_a_timing_is_found_without_searching_an_endless_name():
    """A name of any length would take time in its square."""
    leg = LegRecord("generation", "d", 1, 1, 1, 0, 8, None, 0, False)
    text = "server-" * 11_000 + "start;ts=5"
    leg.timing = timings.from_headers({"X-TRTLLM-Start-End-Time": text + ", server-end;ts=6"})
    line = timings.line(RequestRecord(b"id", "chat", 1, [leg], [], True))
    assert line["gen_perf_metrics"]["perf_metrics"]["timing_metrics"] == {"last_token_time": 6}
    assert max(len(name) for name, _ in timings._items(text)) <= 32


def test_an_answer_that_names_the_timing_event_does_not_hide_it():
    tail = b'data: {"text": "event: trtllm.perf_metrics"}\n\ndata: [DONE]\n\n'
    tail += f"event: trtllm.perf_metrics\ndata: {json.dumps(TIMING)}\n\n".encode()
    assert timings.from_stream_end(tail) == TIMING
