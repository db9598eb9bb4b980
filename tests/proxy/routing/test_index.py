"""The prefix index, fed by what was routed and by KV events."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_server.common.core.address import Address
from disagg_server.common.core.kv_events import Cleared, Removed, Stored
from disagg_server.proxy.routing.cache_tracker import CacheTracker
from disagg_server.proxy.routing.index import PrefixIndex
from disagg_server.proxy.routing.policies import RoundRobin
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prompt import BASE_SCOPE, Prompt, Scope, block_hashes
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

BLOCK = 4


def prompt(tokens, scope=BASE_SCOPE, block=BLOCK):
    return Prompt.of_blocks(block_hashes(tokens, block), block, len(tokens), scope)


def stored(tokens, size=BLOCK, parent=None, first_label=0, **options):
    blocks = [tokens[i : i + size] for i in range(0, len(tokens), size)]
    return Stored(parent, range(first_label, first_label + len(blocks)), blocks, **options)


class One:
    """A pool of one worker."""

    def __init__(self, role="context", max_blocks=10**6, block=BLOCK, **options):
        self.worker = Worker(Address.parse("http://w:1"), role)
        self.index = PrefixIndex([self.worker], block, max_blocks)
        options = {"track_routed": True, "prefills": role == "context"} | options
        self.pool = Pool(
            role, [self.worker], RoundRobin(), CacheTracker(self.index, None, **options)
        )
        self.block = block

    def lease(self, tokens, scope=BASE_SCOPE):
        return self.pool.lease(RoutingRequest(0, prompt(tokens, scope, self.block)))

    def apply(self, *events):
        for event in events:
            self.index.apply(self.worker, event)

    def held(self, tokens, scope=BASE_SCOPE):
        return self.block * self.index.match(prompt(tokens, scope, self.block)).get(self.worker, 0)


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


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_siblings_that_all_fail_leave_nothing(order):
    one = One()
    leases = [one.lease(TOKENS) for _ in order]
    for at in order:
        assert one.held(TOKENS) == 32
        leases[at].release()
    assert (one.held(TOKENS), len(one.index)) == (0, 0)


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=3, max_size=10), st.randoms())
def test_the_index_holds_just_the_prompts_that_have_not_failed(unsent, draw):
    one, running, finished = One(block=1), [], []
    while unsent or running:
        if unsent and (not running or draw.random() < 0.7):
            running.append(one.lease(unsent.pop()))
        else:
            lease = running.pop(draw.randrange(len(running)))
            if draw.random() > 0.7:
                lease.finish()
                finished.append(lease)
            lease.release()
        prompts = [lease.request.prompt for lease in running + finished]
        assert len(one.index) == len({key for each in prompts for key in each.keys})
        assert all(one.index.match(p).get(one.worker, 0) == len(p.keys) for p in prompts)


def test_a_failed_prefill_does_not_keep_old_blocks_past_their_turn():
    one = One(max_blocks=16)
    one.lease(TOKENS).finish()
    failing = one.lease(TOKENS)
    one.lease([1] * 32).finish()
    failing.release()
    for name in (2, 3):
        one.lease([name] * 32).finish()
    assert (one.held(TOKENS), len(one.index)) == (0, 16)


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
    assert one.held(TOKENS) == one.held(TOKENS, Scope.of(salt="b")) == 0
    assert (one.held(TOKENS, Scope.of(salt="a")), one.held(TOKENS, Scope.of("sql"))) == (32, 8)


def test_events_that_name_no_salt_take_that_of_the_prompt_just_sent():
    one, salted = One(track_routed=False), Scope.of(salt="a")
    one.lease(TOKENS, salted).finish()
    one.apply(stored(TOKENS))
    assert (one.held(TOKENS, salted), one.held(TOKENS)) == (32, 0)


SALT_A, SALT_B = Scope.of(salt="a"), Scope.of(salt="b")
LORA_1, LORA_2 = (Scope.of(adapter=f"lora {number}", adapter_id=number) for number in "12")
SQL, CHAT = Scope.of("sql"), Scope.of("chat")


@pytest.mark.parametrize(
    ("sent", "named", "credited"),
    [
        ([SALT_A], {"salt": "b"}, [SALT_B]),
        ([BASE_SCOPE], {"salt": "b"}, [SALT_B]),
        ([SALT_A, SALT_B], {"salt": "b"}, [SALT_B]),
        ([SALT_A, SALT_B], {}, []),
        ([SALT_A, BASE_SCOPE], {}, []),
        ([SALT_A, SALT_A], {}, [SALT_A]),
        ([CHAT], {"adapter": "sql"}, [SQL]),
        ([BASE_SCOPE], {"adapter": "sql"}, [SQL]),
        ([LORA_1, LORA_2], {"adapter": "2"}, [LORA_2]),
        ([LORA_1], {"adapter": "2"}, []),
        ([LORA_1, LORA_2], {}, []),
        ([CHAT], {}, [CHAT]),  # a client's own name for the base model
    ],
)
def test_an_event_is_credited_only_where_it_must_belong(sent, named, credited):
    one = One(track_routed=False)
    for scope in sent:
        one.lease(TOKENS, scope).finish()
    one.apply(stored(TOKENS, **named))
    scopes = [BASE_SCOPE, SALT_A, SALT_B, LORA_1, LORA_2, SQL, CHAT]
    assert [scope for scope in scopes if one.held(TOKENS, scope)] == credited


def test_tenants_with_one_system_prompt_are_told_apart_by_the_rest():
    one, other = One(track_routed=False), TOKENS[:8] + [7] * 24
    one.lease(other, SALT_A).finish()
    one.lease(TOKENS, SALT_B).finish()
    one.apply(stored(TOKENS))
    assert (one.held(TOKENS, SALT_A), one.held(TOKENS, SALT_B)) == (0, 32)


@pytest.mark.parametrize(("scope", "named"), [(SALT_A, "salt"), (LORA_1, "adapter")])
def test_a_worker_that_names_them_means_none_when_it_names_none(scope, named):
    one = One(track_routed=False)
    one.apply(stored([1] * 4, first_label=50, **{named: "x"}))
    one.lease(TOKENS, scope).finish()
    one.apply(stored(TOKENS))
    assert (one.held(TOKENS, scope), one.held(TOKENS)) == (0, 32)


@pytest.mark.parametrize("scope", [SALT_A, LORA_1])
def test_a_late_event_that_may_have_left_them_out_is_not_the_base_models(scope):
    one = One(track_routed=False)
    one.lease(TOKENS, scope).finish()
    for others, held in [(20, 0), (1024, 32)]:
        for name in range(others):
            one.lease([name] * 4).finish()
        one.apply(stored(TOKENS))
        assert one.held(TOKENS) == held


def test_a_prompt_in_flight_keeps_its_salt_through_a_clear():
    one = One()
    one.lease(TOKENS, SALT_A)
    one.apply(Cleared(), stored(TOKENS))
    assert (one.held(TOKENS, SALT_A), one.held(TOKENS)) == (32, 0)


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        ([(TOKENS, SALT_A), (TOKENS, SALT_B)], {}),
        ([(TOKENS, BASE_SCOPE), ([7] * 8 + TOKENS[8:], BASE_SCOPE)], {}),
        ([(TOKENS + TOKENS[8:], BASE_SCOPE)], {}),
        ([(TOKENS, CHAT)], {"adapter": "sql"}),
    ],
)
def test_blocks_with_an_unknown_parent_are_dropped_unless_they_fit_one_place(sent, named):
    one = One(track_routed=False)
    for tokens, scope in sent:
        one.lease(tokens, scope).finish()
    one.apply(stored(TOKENS[8:], parent="unheard of", **named))
    assert len(one.index) == 0


def test_a_label_that_is_stored_again_elsewhere_leaves_nothing_behind():
    one = One()
    one.apply(stored(TOKENS, salt="a"), stored(TOKENS, salt="b"), Removed(range(8)))
    assert one.held(TOKENS, SALT_A) == one.held(TOKENS, SALT_B) == 0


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


@pytest.mark.parametrize("flood", ["routed", "events"])
def test_routed_and_announced_blocks_do_not_evict_each_other(flood):
    one = One(max_blocks=200)

    def put(source, name):
        if source == "routed":
            one.lease([name] * 32).finish()
        else:
            one.apply(stored([name] * 32, first_label=8 * name))
        assert len(one.index) <= 200

    for name in range(12):
        put("events" if flood == "routed" else "routed", name)
    for name in range(12, 500):
        put(flood, name)
    assert [one.held([name] * 32) for name in (*range(12), 499)] == [32] * 13


def test_announced_blocks_give_back_the_room_that_they_borrowed():
    one = One(max_blocks=200)
    for name in range(25):
        one.apply(stored([name] * 32, first_label=8 * name))
    assert len(one.index) == 200
    for name in range(100, 112):
        one.lease([name] * 32).finish()
    assert all(one.held([name] * 32) for name in (24, *range(100, 112)))
    assert len(one.index) <= 200


def test_a_workers_large_block_counts_as_the_blocks_that_it_holds():
    one = One(max_blocks=200)
    for name in range(500):
        one.apply(stored([name] * 32, size=32, first_label=name))
    assert 150 < len(one.index._holders) == len(one.index) <= 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "length", "options"),
    [(5000, BLOCK - 1, {}), (5000, BLOCK, {}), (20, 2048 * BLOCK, {"track_routed": False})],
)
def test_memory_stays_within_the_bound_whatever_the_prompts(count, length, options):
    one = One(max_blocks=2048, **options)
    tracemalloc.start()
    try:
        for _ in range(count):
            one.lease([1] * length).finish()
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < 2048 * 100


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
