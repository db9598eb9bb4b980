"""Prometheus metrics, and the data of the status page."""

import asyncio

import pytest

from tests.support.harness import MESSAGES, PROMPT, STREAM, every_engine
from tests.support.membership import ADMIN, admin
from tests.support.scrape import scrape
from tests.support.scripted.model import prompt_ids
from tests.support.scripted.server import hangs, replies
from tests.support.scripted.trtllm import engine_error
from tests.support.streams import dies
from tests.support.traffic import conditional, stored
from tests.support.waiting import until


@pytest.mark.slow
async def test_a_run_with_known_faults(start, clock):
    settings = {"max_body_bytes": 1000, "unhealthy_threshold": 99}
    fleet = await start(proxy=settings)
    fleet.may_strand, fleet.p.cached = True, 3

    async def breaks_off(call):
        await call.start_stream()

    # Answers. PROMPT has 8 tokens and MESSAGES 19, and each answer has 4.
    (await fleet.post(PROMPT)).ok()
    (await fleet.post(MESSAGES | STREAM)).ok()
    (await fleet.post(MESSAGES | {"stream": True})).ok()
    (await fleet.post(PROMPT | {"n": 2})).ok()
    (await fleet.post(PROMPT | {"best_of": 2})).ok()
    # Answers despite a fault.
    fleet.p.script.append(breaks_off)
    (await fleet.post(PROMPT)).ok()
    fleet.d.script.append(replies(engine_error("KV cache transfer failed"), 400))
    (await fleet.post(PROMPT)).ok()
    dies(fleet.d, 2)
    (await fleet.post(PROMPT | STREAM)).ok()
    # No answer.
    (await fleet.post({"prompt": "Hi", "n": 0})).refused(400)
    (await fleet.post({"prompt": "x" * 1000})).refused(413)
    fleet.p.script.append(replies(engine_error("too long"), 400))
    (await fleet.post(PROMPT)).refused(400)
    fleet.p.script.append(replies({"choices": []}))
    (await fleet.post(PROMPT)).refused(502)
    fleet.p.script.append(hangs)
    async with fleet.proxy.leaving(PROMPT | STREAM):
        await until(lambda: fleet.p.open)
    await fleet.settled()
    fleet.p.script.append(clock.hangs_for(200))
    (await fleet.post(PROMPT)).refused(504)
    await fleet.proxy.http.get("/v1/models")
    await fleet.settled()

    got = await scrape(fleet)
    assert got.by("disagg_requests_total", "route", "mode", "outcome", "status") == {
        "completions/whole/ok/200": 5,
        "completions/stream/ok/200": 1,
        "chat/stream/ok/200": 2,
        "completions/unknown/invalid/400": 1,
        "completions/unknown/invalid/413": 1,
        "completions/whole/refused_by_worker/400": 1,
        "completions/whole/failed/502": 1,
        "completions/whole/failed/504": 1,
        "completions/stream/client_left/499": 1,
        "relayed/unknown/ok/200": 1,
    }
    assert got.by("disagg_worker_legs_total", "role", "outcome") == {
        "context/ok": 10,
        "context/lost": 1,
        "context/refused": 1,
        "context/error": 1,
        "context/cancelled": 2,
        "generation/ok": 9,
        "generation/lost": 1,
        "generation/kv_transfer": 1,
    }
    retries = {"context/lost": 1, "generation/kv_transfer": 1, "generation/lost": 1}
    assert got.by("disagg_retries_total", "role", "reason") == retries
    assert got.by("disagg_resumed_streams_total", "reason") == {"lost": 1}
    assert got.by("disagg_unsplit_requests_total", "reason") == {"best_of": 1}
    assert got.by("disagg_refusals_total", "reason") == {"body_too_large": 1}
    assert got("disagg_output_tokens_total") == 9 * 4
    prompts = {"context": 7 * 8 + 2 * 19 + (8 + 2), "generation": 8}
    assert got.by("disagg_worker_prompt_tokens_total", "role") == prompts
    assert got.by("disagg_worker_cached_tokens_total", "worker") == {fleet.p.url: 10 * 3}
    counts = {"queue": 12, "prefill": 10, "handoff": 4, "first_token": 3, "request": 8}
    counts["inter_token"] = 3 + 3 + 1
    assert {name: got(f"disagg_{name}_seconds_count") for name in counts} == counts
    assert got("disagg_requests_in_flight") == got("disagg_worker_in_flight") == 0
    assert (got("disagg_worker_up"), got("disagg_ready"), got("disagg_processes")) == (2, 1, 1)

    upstream = {
        "total_requests": 14,
        "stream_requests": 4,
        "nonstream_requests": 8,
        "total_responses": 8,
        "validation_exceptions": 2,
        "http_exceptions": 3,
        "internal_errors": 0,
        "ctx_total_requests": 15,
        "ctx_completed_requests": 10,
        "ctx_error_requests": 3,
        "ctx_retry_requests": 1,
        "gen_total_requests": 11,
        "gen_completed_requests": 9,
        "gen_error_requests": 2,
        "gen_retry_requests": 2,
    }
    assert {name: got(name + "_total") for name in upstream} == upstream
    timed = {"queue": 12, "ctx_first_token": 10, "ctx_complete": 10, "ctx_per_token": 0}
    timed |= {"gen_first_token": 4, "gen_complete": 9, "gen_per_token": 7}
    assert {name: got(f"{name}_latency_seconds_count") for name in timed} == timed


async def test_skipped_prefills_predicted_hits_and_event_gaps(start):
    fleet = await start(**conditional() | {"router": "kv_cache_aware"})
    first, longer = [5] * 64 + [6], [5] * 64 + [7] * 200
    (await fleet.post(PROMPT | {"prompt": first})).ok()
    (await fleet.post(PROMPT | {"prompt": first})).ok()
    fleet.p.cached = 32
    (await fleet.post(PROMPT | {"prompt": longer})).ok()
    fleet.p.events += [stored(1, [1] * 32, 32), stored(5, [2] * 32, 32)]
    await until(lambda: any(fleet.proxy.app.view.kv_readers[fleet.p.url].gaps.values()))

    got = await scrape(fleet)
    assert got.by("disagg_skipped_prefills_total", "reason") == {"cached": 1}
    assert got.by("disagg_worker_predicted_tokens_total", "role") == {
        "context": 64,
        "generation": 64,
    }
    assert got.by("disagg_worker_cached_tokens_total", "role") == {"context": 32}
    gaps = got.by("disagg_kv_event_gaps_total", "worker", "reason")
    assert gaps == {f"{fleet.p.url}/out_of_sequence": 1}


@every_engine
async def test_each_time_lands_in_its_own_histogram(start, engine):
    """Only lower bounds and sums, since the machine may be slow."""

    async def slow_prefill(call):
        await asyncio.sleep(0.2)
        await fleet.p.serve(call)

    async def slow_decode(call):
        answer = await fleet.d.collect(call)
        await asyncio.sleep(0.1)
        await answer.send(call, gap=0.05)

    fleet = await start(engine)
    fleet.p.script.append(slow_prefill)
    fleet.d.script.append(slow_decode)
    (await fleet.post(PROMPT | STREAM)).ok()
    got = await scrape(fleet)
    queue, prefill, handoff, first, gaps, total = (
        got(f"disagg_{name}_seconds_sum")
        for name in ("queue", "prefill", "handoff", "first_token", "inter_token", "request")
    )
    assert prefill > 0.19
    assert handoff > 0.09
    assert first > 0.29
    assert gaps > 0.1
    assert queue + handoff <= first + 1e-6
    assert first + gaps <= total + 1e-6
    assert got("disagg_first_token_seconds_bucket", le="0.25") == 0
    assert got("disagg_first_token_seconds_bucket", le="+Inf") == 1


@pytest.mark.parametrize("path", ["/metrics/", "/prometheus/metrics", "/prometheus/metrics/"])
async def test_every_spelling_of_the_route(start, path):
    fleet = await start()
    assert (await scrape(fleet, path)).series == (await scrape(fleet)).series


async def test_no_client_can_add_a_series(start):
    fleet = await start()

    async def visit(text):
        body = PROMPT | {"model": text, "cache_salt": text}
        await fleet.post(body, headers={"x-request-id": text})
        await fleet.post(body | {text: 1})
        await fleet.proxy.http.get(f"/{text}")
        fleet.p.script.append(replies({"error": {"message": text, "code": text}}, 400))
        await fleet.post(body)
        return (await scrape(fleet)).series

    assert await visit("one") == await visit("other")


async def test_a_worker_that_has_left_has_no_series_and_the_sums_stay(start):
    fleet = await start(context=2, proxy=ADMIN)
    (await fleet.post(PROMPT)).ok()
    await admin(fleet, "remove", fleet.p)
    got = await scrape(fleet)
    assert fleet.p.url not in str(got.series)
    assert got("ctx_completed_requests_total") == 1


async def test_a_request_as_a_waterfall(start):
    fleet = await start(generation=2, router="kv_cache_aware")
    body = PROMPT | STREAM | {"prompt": "A secret. " * 30}
    (await fleet.post(body)).ok()
    dies(fleet.d, 2)
    result = (await fleet.post(body, headers={"x-request-id": "mine"})).ok()
    status = await fleet.proxy.http.get("/status")
    assert "secret" not in status.text
    assert result.text.split()[0] not in status.text
    assert [each["id"] == "mine" for each in status.json()["recent"]] == [True, False]
    assert status.json()["workers"][0]["prompt_tokens"] == 3 * len(prompt_ids(body)) + 2

    [mine] = (await fleet.proxy.http.get("/status?request=mine")).json()["recent"]
    assert [(leg["worker"], leg["outcome"], leg["attempt"]) for leg in mine["legs"]] == [
        *[(fleet.p.url, "ok", 1), (fleet.d.url, "lost", 1)],
        *[(fleet.p.url, "ok", 2), (fleet.generation[1].url, "ok", 2)],
    ]
    phases = [phase for leg in mine["legs"] for phase in leg["phases"]]
    names = [phase["name"] for phase in phases if phase["name"] != "worker_queue"]  # if we stall
    assert names == ["queue", "prefill", "handoff", "decode"] * 2
    edges = [edge for phase in phases for edge in (phase["start"], phase["end"])]
    assert [0, *edges, mine["seconds"]] == sorted([0, *edges, mine["seconds"]])
    assert mine["legs"][0]["why"].startswith("Earliest finish: 8")
    assert mine["legs"][3]["why"].endswith("0 other requests, after 1 failed")
    assert [note["kind"] for note in mine["notes"]] == ["retry", "resume"]


@pytest.mark.parametrize("path", ["/metrics", "/perf_metrics", "/status"])
async def test_they_need_a_key_when_keys_are_set(start, path):
    fleet = await start(proxy={"api_keys": "k"})
    assert (await fleet.proxy.http.get(path)).status_code == 401
    fleet.proxy.http.headers["authorization"] = "Bearer k"
    assert (await fleet.proxy.http.get(path)).status_code == 200


@pytest.mark.parametrize("count", [10**400, 2**40, -1, "4", 1.5], ids=lambda n: str(n)[:14])
@pytest.mark.parametrize("samples", [1, 2])
async def test_an_absurd_count_of_tokens_is_not_believed(start, count, samples):
    async def boasts(call):
        answer = await fleet.d.collect(call)
        await call.reply(answer.whole() | {"usage": {"completion_tokens": count}})

    fleet = await start()
    fleet.d.script.extend([boasts] * samples)
    await fleet.post(PROMPT | {"n": 1 if isinstance(count, str) else samples})
    fleet.d.script.clear()
    (await fleet.post(PROMPT)).ok()
    assert (await scrape(fleet))("disagg_output_tokens_total") == 4


async def test_no_more_is_cached_than_the_prompt_has(start):
    fleet = await start()
    fleet.p.cached = 10**9
    (await fleet.post(PROMPT)).ok()
    assert (await scrape(fleet))("disagg_worker_cached_tokens_total") == 8


@pytest.mark.parametrize("extra", [STREAM, {"stream": True}], ids=["usage", "no usage"])
async def test_a_stream_with_no_context_leg_has_no_handoff(start, extra):
    fleet = await start(**conditional())
    for more in ({}, {}, {"best_of": 2}):
        (await fleet.post(PROMPT | extra | more | {"prompt": [5] * 65})).ok()
    got = await scrape(fleet)
    assert got("disagg_skipped_prefills_total") == got("disagg_unsplit_requests_total") == 1
    assert got("disagg_handoff_seconds_count") == 1


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [(500, "internal_error", "failed"), (499, None, "refused_by_worker")],
)
async def test_a_workers_error_does_not_pass_for_ours_or_the_clients(start, status, code, outcome):
    fleet = await start()
    fleet.p.script.append(replies({"error": {"message": "No.", "code": code}}, status))
    (await fleet.post(PROMPT)).refused(status)
    assert (await scrape(fleet)).by("disagg_requests_total", "outcome") == {outcome: 1}


async def test_the_first_fault_of_a_kind_has_a_zero_to_rise_from(start):
    """Prometheus sees no increase in a series' first sample."""
    fleet = await start(proxy={"unhealthy_threshold": 99})
    fleet.may_strand = True
    before = (await scrape(fleet)).series
    dies(fleet.d, 2)
    (await fleet.post(PROMPT | STREAM)).ok()
    fleet.d.script.append(replies(engine_error("KV cache transfer failed"), 400))
    (await fleet.post(PROMPT)).ok()
    for status in (400, 429, 500, 503):
        fleet.p.script.append(replies(engine_error("No."), status))
        (await fleet.post(PROMPT)).refused(status)
    (await fleet.post({"prompt": "Hi", "n": 0})).refused(400)
    assert (await scrape(fleet)).series - before == set()


@every_engine
async def test_a_stream_of_one_token_counts_it(start, engine):
    fleet = await start(engine)
    (await fleet.post(PROMPT | {"stream": True, "max_tokens": 1})).ok()
    assert (await scrape(fleet))("disagg_output_tokens_total") == 1


async def test_our_own_failure_after_a_retry_is_still_ours(start, monkeypatch, caplog):
    fleet = await start()
    fleet.may_strand = True
    fleet.d.script.append(replies(engine_error("KV cache transfer failed"), 400))
    with (
        monkeypatch.context() as patch,
        caplog.at_level("CRITICAL", "disagg_server.proxy.http.handler"),
    ):
        patch.setattr("disagg_server.proxy.pipeline.sequential.deliver", None)
        (await fleet.post(PROMPT)).refused(500)
    assert (await scrape(fleet)).by("disagg_requests_total", "outcome") == {"internal_error": 1}
