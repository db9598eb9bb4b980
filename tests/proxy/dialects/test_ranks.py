"""A client cannot pick a data-parallel rank."""

import pytest

from tests.support.harness import PROMPT, every_engine

RANKS = {"routed_dp_rank": 1, "data_parallel_rank": 1, "disagg_prefill_dp_rank": 1}
HEADERS = {"X-Data-Parallel-Rank": "1"}


@every_engine
@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
async def test_no_worker_gets_a_clients_rank(start, engine, path):
    fleet = await start(engine)
    await fleet.proxy.http.post(path, json=PROMPT | RANKS, headers=HEADERS)
    calls = fleet.p.calls + fleet.d.calls
    assert len(calls) == (1 if path == "/tokenize" else 2)
    for call in calls:
        assert call.body["model"] == "m"
        assert RANKS.keys().isdisjoint(call.body)
        assert "x-data-parallel-rank" not in call.headers
