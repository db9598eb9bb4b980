"""Two models on two engines, with revisions and adapters, while workers fail."""

import asyncio
import random

from tests.proxy.models.fleets import QUICK, Group
from tests.support.harness import MESSAGES, PROMPT
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import replies, resets
from tests.support.streams import TEN, dies
from tests.support.waiting import until

NAMES = {"a": "a", "a-sql": "a", "alias": "a", "b": "b", "b-sql": "b"}


def make_groups():
    groups = [
        Group(model, engine, 3, 3, revision)
        for model, engine in (("a", "vllm"), ("b", "sglang"))
        for revision in ("v1", "v2")
    ]
    for group in groups:
        for worker in (*group.context[:2], *group.generation[:2]):
            group.lists(worker, f"{group.model}-sql")
    return groups


def ask(rng, number):
    text = f"<{number}>"
    body = rng.choice([PROMPT | {"prompt": text}, MESSAGES | {"messages": [user(text)]}])
    return body | rng.choice([{}, TEN]) | {"model": rng.choice(list(NAMES))}


def user(text):
    return {"role": "user", "content": text}


async def test_no_answer_comes_from_a_wrong_model_revision_or_adapter(cluster):
    rng, groups = random.Random(1), make_groups()
    settings = QUICK | {"model_aliases": {"alias": "a"}, "retry_budget": 10}
    fleet = await cluster(*groups, router="kv_cache_aware", proxy=settings)
    asked = {}
    for _ in range(8):
        group = rng.choice(groups)
        await (stopped := rng.choice(group.workers)).stop()
        other = rng.choice([each for each in groups if each is not group])
        dies(rng.choice(other.generation), 3)
        rng.choice(other.context).script.append(rng.choice([resets, replies({}, 500)]))
        batch = {str(number): ask(rng, number) for number in range(len(asked), len(asked) + 20)}
        results = await asyncio.gather(
            *(fleet.proxy.post(body, headers={"x-request-id": id}) for id, body in batch.items())
        )
        for result, body in zip(results, batch.values(), strict=True):
            assert result.ok().text == expected_text(body)
        asked |= batch
        for worker in other.workers:
            worker.script.clear()
        await stopped.start()
        await until(lambda: not fleet.proxy.ejected())

    served_by = {}
    for group in groups:
        for worker in group.workers:
            for call in worker.calls:
                if id := call.headers.get("x-request-id", "").partition("-")[0]:
                    name = asked[id]["model"]
                    assert served_by.setdefault(id, group) is group
                    assert NAMES[name] == group.model
                    assert not name.endswith("-sql") or worker not in lacking_adapter(group)
    assert set(served_by.values()) == set(groups)
    info = await fleet.proxy.info()
    assert info["resumed_streams"] > 0
    assert sum(info["retries"].values()) > info["resumed_streams"]


def lacking_adapter(group):
    return group.context[2], group.generation[2]
