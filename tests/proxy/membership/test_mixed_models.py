"""The warning that the workers serve more than one model."""

import logging

import pytest

from tests.support.membership import ADMIN, admin, usable
from tests.support.waiting import until


def serve(worker, cards):
    worker.pages["/v1/models"] = (200, {"data": cards})


def model(*names, root=None):
    return [{"id": name, "root": root or name, "parent": None} for name in names]


def logged(caplog):
    records = [one for one in caplog.records if "different models" in one.message]
    assert all(one.levelno == logging.WARNING for one in records)
    return [one.message for one in records]


ADAPTER = [{"id": "sql", "root": "/adapters/sql", "parent": "a"}]
CASES = {
    "two names": ([model("a"), model("a"), model("b")], 2),
    "one for each role": ([model("a"), model("b"), model("b")], 2),
    "three names": ([model("a"), model("b"), model("c")], 3),
    "one name for two checkpoints": ([model("a", root=f"/m/{x}") for x in ("8b", "8b", "70b")], 2),
    "one adapter on two models": ([model("a") + ADAPTER, model("a"), model("b") + ADAPTER], 2),
    "an adapter": ([model("a"), ADAPTER + model("a"), model("a") + ADAPTER], 1),
    "aliases": ([model("a"), model("b"), model("a", "b", root="a")], 1),
    "two names for one checkpoint": (
        [model("a", root="/m"), model("b", root="/m"), model("/m")],
        1,
    ),
    "two folders": ([model("a"), model("a", root="org/8b"), model("a", root="/mnt/8b/")], 1),
    "workers that do not say": ([model("a"), [], [{"object": "model"}]], 1),
}


@pytest.mark.parametrize(("cards", "count"), CASES.values(), ids=CASES)
async def test_how_many_models_there_are_at_start(start, caplog, cards, count):
    fleet = await start(generation=2, run=False)
    for worker, own in zip(fleet.workers, cards, strict=True):
        serve(await worker.start(), own)
    warnings = (await (await fleet.launch().ready()).info())["warnings"]
    assert len(usable(fleet)) == 3
    assert logged(caplog) == warnings
    assert len(warnings) == (count > 1)
    for warning in warnings:
        assert f"{count} different models" in warning
        assert all(worker.url in warning for worker in fleet.workers)


async def test_a_later_worker_is_warned_of_once_for_each_change(start, caplog):
    fleet = await start(generation=2, proxy=ADMIN)
    app = fleet.proxy.app
    await admin(fleet, "remove", fleet.d)
    serve(fleet.d, model("other"))
    await admin(fleet, "add", fleet.d, role="generation")
    await until(lambda: app.view.membership.warnings)
    [warning] = (await fleet.proxy.http.get("/status")).json()["warnings"]
    assert f"'other' at {fleet.d.url}." in warning

    await admin(fleet, "add", fleet.p, role="generation")  # a change, but not to the models
    await until(lambda: len(app.router.generation.usable) == 3)
    assert logged(caplog) == [warning]
    await admin(fleet, "drain", fleet.d)
    assert (await fleet.proxy.info())["warnings"] == []
    await admin(fleet, "add", fleet.d, role="generation")
    assert logged(caplog) == [warning, warning]


async def test_a_worker_that_restarts_with_another_model_is_warned_of(start):
    fleet = await start(generation=2, proxy={"health_interval": 0.05})
    await fleet.d.stop()
    await until(fleet.proxy.ejected)
    serve(fleet.d, model("other"))
    await fleet.d.start()
    await until(lambda: not fleet.proxy.ejected())
    [warning] = (await fleet.proxy.info())["warnings"]
    assert f"'other' at {fleet.d.url}." in warning
