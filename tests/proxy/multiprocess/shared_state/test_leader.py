"""One replica rebalances for all, from the load of all."""

import pytest

from disagg_server.proxy.rebalancing.samples import Report, Sample, scaled
from tests.proxy.multiprocess.shared_state.replicas import at, is_leader
from tests.proxy.multiprocess.shared_state.test_edits import SERVING, agree, listed
from tests.proxy.rebalancing.test_served import logged, slow
from tests.support.harness import PROMPT
from tests.support.membership import ADMIN
from tests.support.scrape import scrape
from tests.support.streams import held_stream
from tests.support.waiting import until

ON = {"rebalance": True, "rebalance_dwell": 1}
CONTEXT = [("context", "serving")]


async def wanted(proxy):
    return (await scrape(at(proxy)))("disagg_wanted_workers", role="context")


@pytest.mark.parametrize("keys", [ADMIN, {}], ids=["signed", "no-admin-key"])
async def test_the_leader_moves_a_worker_for_load_that_only_another_has(replicas, caplog, keys):
    leader, other = all = await replicas(generation=2, proxy=ON | keys)
    assert await is_leader(leader)
    slow(all.fleet.p)
    async with all.load([other], clients=6):
        await logged(caplog, "now serves as context")
    assert caplog.text.count("Moving the generation worker") == 1
    await agree(all, all.fleet.d, CONTEXT)
    assert (await other.info())["retries"] == {}


async def test_every_replica_wants_workers_for_the_load_of_all(replicas):
    all = await replicas(3, proxy={"rebalance_dwell": 1})
    slow(all.fleet.p)

    async def wants_more(proxy):
        return await wanted(proxy) > 1

    async with all.load([all[1]], clients=6):
        for proxy in all:
            await until(lambda proxy=proxy: wants_more(proxy))


async def test_a_move_waits_for_all_replicas_and_the_next_leader_calls_it_off(replicas, caplog):
    leader, other = all = await replicas(generation=2, proxy=ON | ADMIN)
    worker = all.fleet.d
    post, go = await held_stream(at(other), worker)
    slow(all.fleet.p)
    async with all.load([other], clients=6) as more:
        await logged(caplog, f"Moving the generation worker {worker.url}")
        await more()
        assert listed(leader, worker) == listed(other, worker) == [("generation", "draining")]
    await all.stop(leader)
    await logged(caplog, f"The move of {worker.url} was abandoned")
    assert listed(other, worker) == SERVING
    go.set()
    (await post).ok()
    (await other.post(PROMPT)).ok()


def test_in_an_outage_the_other_replicas_are_taken_to_have_as_much_load():
    own = Sample(1, arrivals=5, busy_seconds=1.5, decoding=4, context_ranks=4, batch_size=8)
    whole = own._replace(arrivals=15, busy_seconds=4, decoding=12)
    assert scaled(Report(own, {}), 3).sample == whole
