"""Every client with its default settings, on a scripted model that calls tools by itself."""

import asyncio

from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.scorecard import Scorecard
from interop.agents import run
from interop.servers import Launcher
from tests.support.harness import Fleet
from tests.support.scripted.agent import ROUNDS, AgentFleet

# The events after which the streamed loop's workers are cut: in a tool call, in the reasoning and
# in the text. Each turn's second stream is left whole.
_CUTS = [9, None, 2, None, 4, None]


async def check_scripted(card: Scorecard, launcher: Launcher) -> None:
    fleet = Fleet("vllm", 1, 1, {})
    model = AgentFleet(fleet)
    try:
        for worker in fleet.workers:
            await worker.start()
        await asyncio.to_thread(_check, card, launcher, fleet, model)
    finally:
        for worker in fleet.workers:
            await worker.close()


def _check(card: Scorecard, launcher: Launcher, fleet: Fleet, model: AgentFleet) -> None:
    pools = [{"urls": [worker.url]} for worker in fleet.workers]
    settings = {"api_keys": [run.KEY], "retry_budget": 10}
    resuming = launcher.proxy("proxy", *pools, proxy=settings).url
    failing = launcher.proxy("no-retries", *pools, proxy=settings, max_retries=0).url
    # llm-comply knows none of the events in which OpenAI streams reasoning, and fails on them.
    model.engine.always_reasons = False
    for format in run.COMPLY_FORMATS:
        _judge_report(card, format, run.comply(format, resuming))
    model.engine.always_reasons = True
    for client in (*run.PYTHON, *run.NODE):
        try:
            _loop_through_cuts(client, resuming, model)
            _raise_on_a_lost_worker(client, failing, model)
        except Failed as failure:
            card.add(failure)
        else:
            card.add(f"ok {client}: {ROUNDS} calls, the same answer after 3 cuts, and a failure")


def _loop_through_cuts(client: str, url: str, model: AgentFleet) -> None:
    model.cuts = list(_CUTS)
    whole, streamed = run.tool_loops(client, url, "m")
    if len(whole["calls"]) != ROUNDS or not whole["text"] or streamed != whole:
        raise Failed(f"{client}: whole {whole}, streamed {streamed}")
    if model.cuts:
        raise Failed(f"{client}: only some of its streams were cut")


def _raise_on_a_lost_worker(client: str, url: str, model: AgentFleet) -> None:
    model.cuts = _CUTS[:1]
    try:
        loops = run.tool_loops(client, url, "m")
    except Failed as failure:
        if "generation worker" not in str(failure):
            raise
    else:
        raise Failed(f"{client} took a stream that failed for an answer: {loops}")


def _judge_report(card: Scorecard, format: str, report: Json) -> None:
    results = report["results"]
    failed = [result for result in results if result["status"] != "passed"]
    if failed or not results:
        card.add(Failed(f"llm-comply {format}: {failed}"))
    else:
        warned = [result["id"] for result in results if result.get("warnings")]
        card.add(f"ok llm-comply {format}: {len(results)} tests; warnings in {warned or 'none'}")
