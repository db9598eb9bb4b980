"""Revisions of one model: canaries, rollouts, and engine versions."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from disagg_server.proxy.membership.messages import PoolId
from disagg_server.proxy.models.revisions import choose_revision
from tests.proxy.models.fleets import QUICK, Group
from tests.support.harness import MESSAGES, PROMPT
from tests.support.membership import admin
from tests.support.streams import TEN, dies
from tests.support.waiting import until


def chat(number, turns=1):
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(turns):
        messages += [{"role": "assistant", "content": "Yes?"}] * bool(turn)
        messages.append({"role": "user", "content": f"Question {number}.{turn}"})
    return MESSAGES | {"messages": messages}


def two(**new):
    return Group("m", revision="v1"), Group("m", revision="v2", **new)


def test_weights_give_their_shares_and_a_change_moves_few():
    pools = [SimpleNamespace(id=PoolId("m", name, "vllm")) for name in ("v1", "v2")]
    rng = random.Random(1)
    keys = [rng.getrandbits(64) for _ in range(10_000)]

    def canary(weight):
        weights = {"v1": 10 - weight, "v2": weight}
        return {key for key in keys if choose_revision(pools, weights, key) is pools[1]}

    assert len(canary(1)) == pytest.approx(1000, abs=90)
    assert len(canary(5)) == pytest.approx(5000, abs=150)
    assert canary(1) < canary(5)


async def test_a_canary_gets_its_share_of_conversations_and_keeps_them(cluster):
    fleet = await cluster(*two(), proxy={"revision_weights": {"v1": 9, "v2": 1}})
    first = await fleet.served_by(chat(number) for number in range(200))
    assert Counter(first)["v2"] == pytest.approx(20, abs=10)
    assert await fleet.served_by(chat(number, turns=3) for number in range(60)) == first[:60]


async def test_a_conversations_id_decides_before_its_text(cluster):
    fleet, sides = await cluster(*two()), set()
    for session in "abcdefgh":
        bodies = [chat(1), chat(2), PROMPT]
        [side] = set(await fleet.served_by(bodies, headers={"x-session-id": session}))
        sides.add(side)
    assert sides == {"v1", "v2"}


async def test_a_reload_changes_the_weights(cluster):
    fleet = await cluster(*two(), proxy={"revision_weights": {"v1": 1, "v2": 0}})
    chats = [chat(number) for number in range(10)]
    assert await fleet.shares(chats) == {"v1": 10}
    fleet.reload(revision_weights={"v2": 1})
    assert await fleet.shares(chats) == {"v2": 10}
    [warning] = (await fleet.proxy.info())["warnings"]
    assert "no weight for the revision v1" in warning


async def test_without_weights_traffic_follows_capacity(cluster):
    fleet = await cluster(*two(context=3, generation=3))
    shares = await fleet.shares(chat(number) for number in range(160))
    assert shares["v2"] == pytest.approx(120, abs=15)


@pytest.mark.parametrize(("weights", "status"), [({"v1": 1}, 200), ({"v1": 1, "v2": 0}, 503)])
async def test_a_revision_that_lacks_a_role_gets_nothing(cluster, weights, status):
    old, new = two()
    fleet = await cluster(old, new, proxy=QUICK | {"revision_weights": weights})
    await old.d.stop()
    await until(fleet.proxy.ejected)
    assert (await fleet.post()).status == status
    assert old.p.calls == []


async def test_a_stream_is_never_resumed_on_another_revision(cluster):
    old, new = two()
    fleet = await cluster(old, new, proxy={"revision_weights": {"v1": 1}})

    async def crashes(call):
        asyncio.ensure_future(old.d.stop())  # noqa: RUF006
        await call.left.wait()

    dies(old.d, 3, crashes)
    result = await fleet.post(**TEN)
    assert result.cut()
    assert (result.error["code"], new.bodies) == ("resume_failed", [])


async def test_a_request_whose_revision_leaves_between_its_legs_starts_again(cluster):
    old, new = two()
    fleet = await cluster(old, new, proxy={"revision_weights": {"v1": 1}, "admin_key": "root"})

    async def prefills_as_decode_leaves(call):
        await admin(fleet, "drain", old.d)
        await old.p.serve(call)

    old.p.script.append(prefills_as_decode_leaves)
    await fleet.answers()
    assert len(new.d.calls) == 1
    await until(lambda: not old.kv.held)


async def test_a_reload_keeps_the_old_revision_until_the_new_has_both_roles(cluster):
    old, new = two(engine="sglang")
    fleet = await cluster(old, later=[new], down=[new.d])
    await fleet.ready("m")
    fleet.reload(new)
    await until(lambda: "v2" in fleet.model("m")["revisions"])
    assert await fleet.served_by([PROMPT]) == ["v1"]
    await new.d.start()
    await until(lambda: list(fleet.model("m")["revisions"]) == ["v2"])
    assert await fleet.served_by([PROMPT]) == ["v2"]


async def test_the_admin_api_gives_a_revision(cluster):
    old, new = two()
    fleet = await cluster(old, later=[new], proxy={"admin_key": "root"})
    for worker, role in ((new.p, "prefill"), (new.d, "decode")):
        await admin(fleet, "add", worker, role=role, revision="v2")
    await until(lambda: fleet.model("m")["revisions"].get("v2", {}).get("is_serving"))
    listed = (await admin(fleet)).json()["workers"]
    assert [(each["model"], each["revision"]) for each in listed] == [("m", "v1")] * 2 + [
        ("m", "v2")
    ] * 2
    refused = await admin(fleet, "add", new.p, role="prefill", revision="a b")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "revision")


@pytest.mark.parametrize("router", ["round_robin", "kv_cache_aware"])
async def test_workers_of_one_version_are_paired_without_labels(cluster, router):
    groups = Group("m"), Group("m", generation=2), Group("m")
    for group, version in zip(groups, ("0.32.0", "0.36.0", "0.37.0"), strict=True):
        for worker in group.workers:
            worker.pages["/version"] = (200, {"version": version})
    groups[2].d.pages["/version"] = (200, {"version": "0.38.0"})
    fleet = await cluster(*groups, router=router)
    for number in range(12):
        await fleet.answers(prompt=f"Question {number}")
    assert [bool(group.bodies) for group in groups] == [True, True, False]
