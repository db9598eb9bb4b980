"""Data-parallel ranks: the proxy picks them, and a client cannot."""

import pytest

from tests.support.harness import PROMPT, every_engine
from tests.support.waiting import until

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


def give_ranks(fleet, worker, count):
    if fleet.engine == "sglang":
        worker.pages["/server_info"][1].update(dp_size=count, attn_dp_size=1)
    else:  # a server that has the third and later ranks of its deployment
        line = 'vllm:num_requests_running{engine="%d",model_name="m"} 0.0\n'
        worker.pages["/metrics"] = (200, "".join(line % (2 + n) for n in range(count)).encode())


def ranks_of(worker):
    return [
        call.body.get("routed_dp_rank", call.headers.get("x-data-parallel-rank"))
        for call in worker.calls
    ]


@pytest.fixture
def ranked(start):
    async def ranked(engine, context=3, generation=2, **settings):
        fleet = await start(engine, run=False, **settings)
        for worker, count in ((fleet.p, context), (fleet.d, generation)):
            give_ranks(fleet, await worker.start(), count)
        await fleet.launch().ready()
        fleet.check_after = True
        return fleet

    return ranked


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_repeated_prompt_returns_to_its_rank(ranked, engine):
    fleet = await ranked(engine, router="kv_cache_aware")
    bodies = [PROMPT | {"prompt": f"Document {number}. " * 100} for number in range(3)]
    for body in bodies + bodies[::-1]:
        (await fleet.post(body)).ok()
    ranks = list(map(int, ranks_of(fleet.p)))
    assert (sorted(ranks[:3]), ranks[3:]) == ([0, 1, 2], ranks[2::-1])


async def test_both_sglang_legs_agree_on_the_prefill_rank(ranked):
    fleet = await ranked("sglang")
    for _ in range(6):
        (await fleet.post(PROMPT)).ok()
    assert (ranks_of(fleet.p), ranks_of(fleet.d)) == ([0, 1, 2] * 2, [0, 1] * 3)
    for prefill, decode in zip(fleet.p.bodies, fleet.d.bodies, strict=True):
        rank = prefill["routed_dp_rank"]
        assert prefill["disagg_prefill_dp_rank"] == decode["disagg_prefill_dp_rank"] == rank
        assert prefill["bootstrap_room"] % 3 == rank


async def test_health_belongs_to_the_process(ranked):
    fleet = await ranked("vllm", proxy={"health_interval": 0.05})
    info = await fleet.proxy.info()
    assert info["in_flight"] == {"context": {fleet.p.url: 0}, "generation": {fleet.d.url: 0}}
    await fleet.p.stop()
    await until(fleet.proxy.ejected)
    assert fleet.proxy.pool.router.context.usable == []

    give_ranks(fleet, fleet.p, 1)
    await fleet.p.start()
    await until(fleet.proxy.is_ready)
    (await fleet.post(PROMPT)).ok()
    assert ranks_of(fleet.p) == [None]
