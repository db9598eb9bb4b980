"""The proxy as a program in front of scripted workers: `num_workers`, and its signals."""

import asyncio
import os
import resource
import signal
import sys
import zlib
from contextlib import suppress

import httpx
import pytest

from tests.support.harness import PROMPT
from tests.support.membership import CLUSTER, EMPTY, admin, register, states
from tests.support.program import MANY, is_running
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import Server
from tests.support.streams import held_stream
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")


async def served_by(fleet, body):
    before = [len(worker.calls) for worker in fleet.context]
    (await fleet.post(body)).ok()
    return [len(w.calls) > n for w, n in zip(fleet.context, before, strict=True)].index(True)


async def test_they_agree_on_cache_placement_and_read_events_once(run):
    fleet = await run(4, router="kv_cache_aware")
    prompts = [PROMPT | {"prompt": f"{i} " * 2000} for i in range(4)]
    owners = [await served_by(fleet, body) for body in prompts]
    await fleet.proxy.agree()
    assert [await served_by(fleet, body) for body in prompts * 5] == owners * 5

    # A read takes an event away, and yet both processes must learn of it.
    tokens = list(range(1024))
    blocks = [
        {"block_hash": at, "tokens": [{"token_id": id} for id in tokens[at : at + 32]]}
        for at in range(0, 1024, 32)
    ]
    indexed = (await fleet.proxy.info())["indexed_blocks"]["context"]
    fleet.context[2].events = [
        {"event_id": 0, "data": {"type": "stored", "parent_hash": None, "blocks": blocks}}
    ]
    await fleet.proxy.agree(lambda info: info["indexed_blocks"]["context"] == indexed + 32)
    assert await served_by(fleet, PROMPT | {"prompt": [*tokens, 1]}) == 2
    ids = [b["disaggregated_params"]["disagg_request_id"] for w in fleet.context for b in w.bodies]
    assert len(set(ids)) == len(ids) == 25


async def test_under_auto_a_next_turn_finds_its_decode_worker_through_any_of_them(run):
    fleet = await run(1, 3, proxy={"local_prefill": "auto"})
    first = PROMPT | {"prompt": [5] * 4096}
    (await fleet.post(first)).ok()
    for more in range(1, 6):
        await fleet.proxy.agree(lambda info: not any(info["in_flight"]["generation"].values()))
        (await fleet.post(first | {"prompt": [5] * 4096 + [6] * more})).ok()
    assert len(fleet.p.calls) == 1
    assert sorted(len(each.calls) for each in fleet.generation) == [0, 0, 6]


async def test_they_agree_on_load_and_on_conversations(run):
    fleet = await run(3, 2, router="conversation")
    post, go = await held_stream(fleet, fleet.d)
    await fleet.proxy.agree(lambda info: info["in_flight"]["generation"][fleet.d.url] == 1)
    for i in range(MANY):
        (await fleet.post(PROMPT | {"prompt": str(i)})).ok()
        await fleet.proxy.synced()
    assert len(fleet.d.calls) == 1
    go.set()
    (await post).ok()

    turn = PROMPT | {"conversation_params": {"conversation_id": "one"}}
    owner = await served_by(fleet, turn)
    await fleet.proxy.agree()
    assert {await served_by(fleet, turn) for _ in range(MANY)} == {owner}


async def test_they_agree_on_health_and_only_one_probes_a_worker(run):
    fleet = await run(generation=2, proxy={"health_interval": 0.05, "readmission_time": 0})
    probers = set()

    async def unwell(call):
        probers.add(call.transport)
        await call.reply(b"", 503)

    fleet.d.pages["/health"] = unwell
    await fleet.proxy.agree(lambda info: list(info["ejected"]) == [fleet.d.url])
    assert len(probers) == fleet.proxy.log().count("is ejected") == 1
    fleet.d.pages["/health"] = (200, b"")
    await fleet.proxy.agree(lambda info: not info["ejected"])


async def test_they_agree_on_membership(run):
    fleet = await run(
        1, 2, ready=False, **EMPTY, disagg_cluster=CLUSTER, proxy={"admin_key": "root"}
    )
    for worker in fleet.workers:
        await register(fleet, worker, ttl=600)
    await fleet.proxy.agree(lambda info: info["is_ready"] and not info["joining"])
    assert (await admin(fleet, "drain", url="localhost:1")).status_code == 404
    await admin(fleet, "drain", fleet.d)
    assert await states(fleet, fleet.d) == [("generation", "drained")]
    for _ in range(MANY):
        (await fleet.post(PROMPT)).ok()
    assert fleet.d.calls == []
    assert fleet.proxy.log().count("Ready, with") == 1
    await admin(fleet, "drain", fleet.p)
    await fleet.proxy.agree(lambda info: not info["is_ready"])
    assert fleet.proxy.log().count("Not ready") == 1


async def test_a_process_that_dies_is_replaced_and_counts_still_add_up(run):
    fleet = await run(generation=2, proxy={"health_interval": 0.05, "max_body_bytes": 1000})
    for _ in range(MANY):
        (await fleet.post({"prompt": "x" * 1000})).refused(413)
    await fleet.d.stop()
    await fleet.proxy.agree(
        lambda info: info["ejected"] and info["refusals"]["body_too_large"] == MANY
    )

    old = fleet.proxy.children()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    await until(lambda: not any(map(is_running, old)))
    for _ in range(MANY):  # these wait in the sockets, which the supervisor keeps open
        assert (await fleet.post(PROMPT)).ok().text == expected_text(PROMPT)
    info = await fleet.proxy.info()
    assert (info["refusals"]["body_too_large"], info["retries"]) == (MANY, {})
    assert len(fleet.proxy.children()) == 2


async def test_sigterm_to_all_of_them_is_one_drain(run):
    fleet = await run(proxy={"shutdown_grace": 0.1})
    post, go = await held_stream(fleet, fleet.d)
    for pid in (fleet.proxy.process.pid, *fleet.proxy.children()):
        os.kill(pid, signal.SIGTERM)
    await until(lambda: len(fleet.proxy.children()) == 1)
    with suppress(httpx.TransportError):  # and then nothing listens, for the supervisor neither
        for _ in range(1000):
            await fleet.proxy.http.get("/live")
    with pytest.raises(httpx.ConnectError):
        await fleet.post(PROMPT)
    go.set()
    assert (await post).ok().text == expected_text(PROMPT)
    assert await fleet.proxy.process.wait() == 0


async def test_missing_workers_end_all_the_processes(run):
    absent = Server()  # bound, but it never listens
    lists = {"context_servers": {"urls": [absent.url]}}
    fleet = await run(ready=False, proxy={"server_start_timeout": 0.5}, **lists)
    assert await fleet.proxy.process.wait() == 1
    assert "workers still missing" in fleet.proxy.log()
    assert fleet.proxy.children() == []
    await absent.close()


@pytest.mark.parametrize("processes", [1, 2])
async def test_sighup_reloads_the_lists_unless_the_file_is_bad(run, processes):
    fleet = await run(generation=2, processes=processes)
    proxy, lists = fleet.proxy, (await fleet.proxy.info())["server_lists"]
    empty = {"generation_servers": {}}
    not_yet = {"proxy": {"admin_key": "root"}}  # it would allow an empty list, after a restart
    for count, bad in enumerate([{"port": "eighty"}, empty, empty | not_yet], 1):
        proxy.configure(fleet.config(fleet.settings | bad))
        proxy.process.send_signal(signal.SIGHUP)
        await until(lambda count=count: proxy.log().count("nothing has changed") == count)
        assert (await proxy.info())["server_lists"] == lists

    del fleet.generation[0]
    proxy.configure(fleet.config(fleet.settings | {"max_retries": 9}))
    proxy.process.send_signal(signal.SIGHUP)
    await proxy.agree(lambda info: info["server_lists"]["generation"] == lists["generation"][1:])
    assert "These need a restart to take effect: max_retries\n" in proxy.log()
    for _ in range(4):
        (await fleet.post(PROMPT)).ok()
    assert fleet.d.calls == []


@pytest.mark.parametrize("processes", [1, 2])
async def test_no_request_fails_while_sighup_replaces_every_worker(run, processes):
    fleet = await run(2, 2, processes=processes)
    proxy, old, new = fleet.proxy, fleet.workers[::2], fleet.workers[1::2]

    async def reload(workers, is_done):
        fleet.context, fleet.generation = workers[:1], workers[1:]
        proxy.configure(fleet.config(fleet.settings))
        proxy.process.send_signal(signal.SIGHUP)
        await proxy.agree(is_done)

    def only(workers):
        lists = [[f"127.0.0.1:{worker.port}"] for worker in workers]
        return lambda info: list(info["server_lists"].values()) == lists

    async def traffic():
        while not done.is_set():
            (await fleet.post(PROMPT)).ok()

    await reload(old, only(old))
    done, client = asyncio.Event(), asyncio.create_task(traffic())
    for worker in new:
        worker.thawed.clear()
    await reload(new, lambda info: len(info["joining"]) == 2)
    for worker in new:
        worker.calls.clear()
        worker.thawed.set()
    await proxy.agree(only(new))
    await until(lambda: client.done() or all(worker.calls for worker in new))
    done.set()
    await client
    assert "Not ready" not in proxy.log()


async def test_a_new_process_is_not_told_of_an_ejection_that_a_move_has_ended(run):
    fleet = await run(generation=2, proxy={"health_interval": 0.05, "admin_key": "root"})
    fleet.d.pages["/health"] = (503, b"")
    await fleet.proxy.agree(lambda info: info["ejected"])
    await admin(fleet, "drain", fleet.d)
    await admin(fleet, "move", fleet.d, role="context")
    await fleet.proxy.agree(lambda info: not info["ejected"])
    fleet.d.pages["/health"] = (200, b"")
    await fleet.proxy.agree(lambda info: not info["joining"])

    prober = zlib.crc32(f"127.0.0.1:{fleet.d.port}".encode()) % 2
    other = fleet.proxy.children()[1 - prober]
    os.kill(other, signal.SIGKILL)
    await until(lambda: not is_running(other))
    assert [(await fleet.proxy.info())["ejected"] for _ in range(MANY)] == [{}] * MANY


async def test_a_process_that_cannot_be_started_is_tried_again(run):
    fleet = await run()
    proxy, files = fleet.proxy, resource.RLIMIT_NOFILE
    limits = resource.prlimit(proxy.process.pid, files)
    resource.prlimit(proxy.process.pid, files, (3, limits[1]))
    os.kill(proxy.children()[0], signal.SIGKILL)
    await until(lambda: "Too many open files" in proxy.log())
    assert "could not be started" in proxy.log()
    resource.prlimit(proxy.process.pid, files, limits)
    await proxy.agree(lambda info: info["processes"] == 2)
    (await fleet.post(PROMPT)).ok()


@pytest.mark.parametrize("processes", [1, 2])
async def test_no_key_expires_during_shutdown_when_heartbeats_cannot_arrive(run, processes):
    settings = {
        "disagg_cluster": CLUSTER,
        "proxy": {"shutdown_grace": 600, "health_interval": 0.25},
    }
    fleet = await run(processes=processes, ready=False, **EMPTY, **settings)
    keys = [(await register(fleet, worker, ttl=600))[0] for worker in fleet.workers]
    await fleet.proxy.agree(lambda info: info["is_ready"])
    fleet.proxy.process.terminate()
    await fleet.proxy.agree(lambda info: info["draining"])
    for key in keys:
        await fleet.proxy.http.get("/expire", params={"key": key, "ttl": 0.001})
    probes = fleet.d.fetched["/health"]  # the store is swept as often as a worker is probed
    await until(lambda: fleet.d.fetched["/health"] > probes + 4)
    (await fleet.post(PROMPT)).ok()
    fleet.proxy.process.kill()  # its processes do not sit out the grace
    await until(lambda: not fleet.proxy.children())
