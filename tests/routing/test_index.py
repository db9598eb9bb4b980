"""The prefix index, fed by what was routed and by KV events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_server.core.address import Address
from disagg_server.core.kv_events import Cleared, Removed, Stored
from disagg_server.routing.index import PrefixIndex
from disagg_server.routing.policies import RoundRobin
from disagg_server.routing.pool import Pool, PoolOptions
from disagg_server.routing.prompt import Prompt, block_hashes, root_key
from disagg_server.routing.query import Query
from disagg_server.routing.worker import Worker

BLOCK = 4


def prompt(tokens, root=None, block=BLOCK):
    return Prompt.of_blocks(block_hashes(tokens, block), block, len(tokens), root)


def stored(tokens, size=BLOCK, parent=None, first_label=0, **options):
    blocks = [tokens[i : i + size] for i in range(0, len(tokens), size)]
    return Stored(parent, range(first_label, first_label + len(blocks)), blocks, **options)


class One:
    """A pool of one worker."""

    def __init__(self, role="context", max_blocks=10**6, block=BLOCK, **options):
        self.worker = Worker(Address.parse("http://w:1"), role)
        self.index = PrefixIndex([self.worker], block, max_blocks)
        self.pool = Pool(role, [self.worker], RoundRobin(), PoolOptions(self.index, **options))
        self.block = block

    def lease(self, tokens, root=None):
        return self.pool.lease(Query(0, prompt(tokens, root, self.block)))

    def apply(self, *events):
        for event in events:
            self.index.apply(self.worker, event)

    def held(self, tokens, root=None):
        return self.block * self.index.match(prompt(tokens, root, self.block)).get(self.worker, 0)


TOKENS = list(range(100, 132))
sequences = st.lists(st.integers(0, 1), max_size=24)


@given(st.lists(st.tuples(st.integers(0, 69), sequences | st.none()), max_size=30), sequences)
def test_a_match_is_each_workers_longest_common_prefix(history, asked):
    workers = [Worker(Address.parse(f"http://w:{i + 1}"), "context") for i in range(70)]
    index, truth = PrefixIndex(workers, 2, 10**6), {}
    for at, tokens in history:
        worker = workers[at % 5 * 17]
        if tokens is None:
            index.clear(worker)
            truth.pop(worker, None)
        else:
            made = prompt(tokens, block=2)
            index.view(worker).claim(made, index.match(made).get(worker, 0))
            truth.setdefault(worker, []).append(tokens)

    def common(tokens):
        same = 0
        while same < min(len(tokens), len(asked)) and tokens[same] == asked[same]:
            same += 1
        return same // 2

    longest = {worker: max(map(common, sent)) for worker, sent in truth.items()}
    assert index.match(prompt(asked, block=2)) == {w: n for w, n in longest.items() if n}


def test_a_prefill_counts_from_its_dispatch_unless_it_fails():
    one = One()
    one.lease(TOKENS[:8]).finish()
    lease = one.lease(TOKENS)
    assert (lease.hit, one.held(TOKENS)) == (8, 32)
    lease.release()
    assert one.held(TOKENS) == 8


def test_a_generation_worker_holds_a_prompt_only_once_it_has_answered():
    one = One("generation")
    lease = one.lease(TOKENS)
    assert one.held(TOKENS) == 0
    lease.finish()
    assert one.held(TOKENS) == 32
    assert one.lease(TOKENS).hit == 31  # the last token is always computed


def test_routed_blocks_can_be_left_out():
    one = One(track_routed=False)
    one.lease(TOKENS).finish()
    assert one.held(TOKENS) == 0


@pytest.mark.parametrize("size", [2, 3, 4, 6, 16])
def test_events_match_whatever_the_workers_block_size(size):
    one, tokens = One(), list(range(48))
    one.apply(stored(tokens[:size], size), stored(tokens[size:], size, parent=0, first_label=1))
    assert one.held(tokens) == 48
    one.apply(Removed([48 // size - 1]))
    assert one.held(tokens) == (48 - size) // BLOCK * BLOCK
    one.apply(Removed([0, 999]))
    assert one.held(tokens) < BLOCK or size < BLOCK


def test_an_event_removes_what_was_routed_too():
    one = One()
    one.lease(TOKENS).finish()
    one.apply(stored(TOKENS), stored(TOKENS), Removed([4]))
    assert one.held(TOKENS) == 16
    one.apply(Cleared())
    assert (one.held(TOKENS), len(one.index)) == (0, 0)


def test_a_lease_from_before_a_clear_changes_nothing_after_it():
    one = One()
    lease = one.lease(TOKENS)
    one.apply(Cleared())
    one.lease(TOKENS).finish()
    one.apply(Cleared(), stored(TOKENS))
    lease.release()
    assert one.held(TOKENS) == 32


def test_salt_and_adapter_keep_events_apart():
    one = One()
    one.apply(stored(TOKENS, salt="a"), stored(TOKENS[:8], first_label=50, adapter="sql"))
    assert one.held(TOKENS) == one.held(TOKENS, root_key(salt="b")) == 0
    assert (one.held(TOKENS, root_key(salt="a")), one.held(TOKENS, root_key("sql"))) == (32, 8)


def test_events_that_name_no_salt_take_that_of_the_prompt_just_sent():
    one, salted = One(track_routed=False), root_key(salt="a")
    one.lease(TOKENS, salted).finish()
    one.apply(stored(TOKENS))
    assert (one.held(TOKENS, salted), one.held(TOKENS)) == (32, 0)


def test_blocks_after_a_prefix_from_before_we_listened():
    one = One()
    one.apply(stored(TOKENS[8:], parent="unheard of"))
    assert len(one.index) == 0
    one.lease(TOKENS).finish()
    one.apply(stored(TOKENS[8:], parent="unheard of"), Removed([2]))
    assert one.held(TOKENS) == 16


@pytest.mark.parametrize("source", ["routed", "events"])
def test_the_index_is_bounded_and_keeps_the_newest(source):
    one = One(max_blocks=200)
    for i in range(500):
        tokens = [i] * 32
        if source == "routed":
            one.lease(tokens).finish()
            one.lease(TOKENS).finish()
        else:
            one.apply(stored(tokens, first_label=8 * i))
        assert len(one.index) <= 200
    assert (one.held([0] * 32), one.held([499] * 32)) == (0, 32)
    assert source == "events" or one.held(TOKENS) == 32
    assert len(one.index._holders) == len(one.index)


@pytest.mark.parametrize("reports", [True, False])
def test_a_miss_teaches_the_size_of_a_cache_if_the_worker_reports_hits(reports):
    one, size = One(block=500), 10_000

    def send(name, cached=0):
        one.lease([name] * size).finish(size, cached)

    send(-1)
    send(-1, cached=size - 1 if reports else 0)
    for name in range(40):
        send(name)
    send(19)  # 200k tokens ago, and gone: so all that is older is gone too
    for name in range(40, 45):
        send(name)
    assert one.held([10] * size) == (0 if reports else size)
    assert one.held([35] * size) == size
