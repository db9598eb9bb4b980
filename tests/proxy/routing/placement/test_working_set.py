from math import inf

import pytest

from disagg_server.common.core.address import Address
from disagg_server.proxy.routing.placement.decode_speed import DecodeSpeed
from disagg_server.proxy.routing.placement.working_set import Conversations, WorkingSets
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.worker import Worker

ONE, OTHER = (Worker(Address.parse(f"http://{name}:1"), "generation") for name in "ab")


def prompt(first, count, *tail):
    blocks = [*range(first, first + count), *tail]
    return Prompt.of_blocks(blocks, 1000, 1000 * len(blocks))


def test_a_next_turn_is_known_even_with_another_ending():
    conversations = Conversations()
    first = conversations.advance(prompt(0, 20), 0)
    assert conversations.advance(prompt(0, 19, 77, 78), 1) is first
    assert conversations.find(prompt(0, 5, *range(100, 120))) is None
    assert conversations.advance(prompt(500, 2), 2) is None


def test_distance_and_live_tokens():
    sets = WorkingSets(conversations := Conversations(), None)
    sets.set_workers([ONE, OTHER])
    turns = [conversations.advance(prompt(100 * n, 10 * n), 0) for n in (1, 2, 3)]
    for turn, ended_at in zip(turns, (0, 50, inf), strict=True):
        sets.use(ONE, turn)
        turn.seen_at = ended_at
    turns[1].home = ONE
    assert [sets.distance(ONE, turn) for turn in turns] == [60_000, 50_000, 30_000]
    assert sets.live(ONE, 100, None) == (2, 50_000, 20_000)
    sets.use(OTHER, turns[1])
    assert sets.live(ONE, 100, None) == (1, 30_000, 0)
    sets.set_workers([])
    assert conversations.find(prompt(100, 10)) is None


def test_it_learns_whether_prompts_have_next_turns():
    chats, agents = Conversations(), Conversations()
    for n in range(300):
        for conversations, first in ((chats, 100 * n), (agents, 0)):
            for _ in ("generation", "context"):
                turn = conversations.advance(prompt(first, 10), n)
            turn.seen_at = n
    assert chats.continued < 0.1
    assert agents.continued > 0.9


def test_the_capacity_parts_hits_from_misses_and_one_restart_does_not_shrink_it():
    sets = WorkingSets(Conversations(), None)
    for distance in range(100, 1000, 100):
        sets.learn(distance, hit=True)
    sets.learn(200, hit=False)
    assert sets.capacity == inf
    for distance in (1500, 1100, 1300):
        sets.learn(distance, hit=False)
    assert sets.capacity == 1100


def test_the_decode_speed_is_fitted():
    speed = DecodeSpeed()
    for batch in [100_000, 500_000, 300_000] * 20:
        speed.observe(batch, 101, 100 * (0.005 + 3e-8 * batch))
    assert speed.gap(600_000) == pytest.approx(0.023, rel=0.05)
