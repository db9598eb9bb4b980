import pytest

from disagg_server.planner.simulator.admission import AdmissionReplay, Clients
from disagg_server.planner.simulator.capacity import Targets, find_capacity
from disagg_server.planner.simulator.closed_loop import ClosedLoop
from disagg_server.planner.simulator.replay import Simulator
from disagg_server.planner.trace.model import TraceError
from tests.planner.build import conversations, scenario

# Alone, its turns take 0.2 + 1 s and 0.1 + 0.5 s, with 2 s between them.
CHAT = (0, (0, [1, 2], 11), (2, [1, 2, 3], 6))


def replay(trace, *loop, **named):
    return Simulator(scenario(), trace).closed_loop(ClosedLoop(*loop, **named))


def arrivals(timeline):
    return [each.arrival for each in timeline.requests]


def test_a_turn_waits_for_the_last_answer_and_then_for_its_think_time():
    timeline = replay(conversations(CHAT))
    assert arrivals(timeline) == pytest.approx([0, 3.2])
    assert timeline.first_token == pytest.approx([0.2, 0.1])
    assert timeline.inter_token == pytest.approx({0: 0.1, 1: 0.1})
    assert timeline.reused == 200 / 500


def test_speed_moves_the_starts_of_conversations_and_not_their_think_times():
    trace = conversations(CHAT, (100, (0, [4], 1), (5, [4, 5], 1)))
    assert arrivals(replay(trace, speed=2)) == pytest.approx([0, 3.2, 50, 55.1])


def test_a_conversation_that_ends_is_replaced_and_its_repeat_shares_only_common_blocks():
    timeline = replay(conversations(CHAT, common=[1]), 1, warm_up=0, duration=7.2)
    assert arrivals(timeline) == pytest.approx([0, 3.2, 3.8, 6.9])
    assert timeline.first_token == pytest.approx([0.2, 0.1, 0.1, 0.1])
    assert [each.conversation for each in timeline.requests] == [0, 0, 1, 1]
    assert timeline.turns_per_second == 3 / 7.2


def test_starts_are_staggered_and_turns_that_end_in_the_warm_up_are_left_out():
    trace = conversations((0, (0, [1], 1), (10, [1, 2], 1)))
    # Three start at 0, 2 and 4, and so send their second turns 10.1 s later.
    timeline = replay(trace, 3, warm_up=9, duration=5.15)
    assert arrivals(timeline) == pytest.approx([10.1, 10.2, 12.1, 12.2, 14.1])


def test_the_load_stays_on_until_the_last_measured_turn_has_ended():
    trace = conversations((0, (0, [1], 101)), (1, (0, [2], 2)), (2, (0, [3], 101)))
    timeline = replay(trace, 2, warm_up=0, duration=0.3)
    # The third conversation comes too late to be measured, but it shares the first one's batch.
    assert len(timeline.requests) == 2
    assert timeline.inter_token[0] == pytest.approx(0.2, rel=0.05)


def test_a_period_with_no_turn_is_an_error():
    with pytest.raises(TraceError, match="no turn was sent in the 1 s"):
        replay(conversations((0, (0, [1], 1), (100, [1], 1))), 1, warm_up=5, duration=1)


# A block takes 0.1 s, so with no think time each of N conversations waits N times that.
BUSY = conversations((0, (0, [1], 1), (0, [2], 1)))


@pytest.mark.parametrize("guess", [1, 7, 40])
def test_capacity_is_the_most_conversations_that_meet_the_target(guess):
    simulator = Simulator(scenario(), BUSY, loop=ClosedLoop(guess, warm_up=5, duration=10))
    assert find_capacity(simulator, 1.25) == 12
    assert find_capacity(simulator, Targets(1.25, first_token_p99=0.55)) == 5
    assert find_capacity(simulator, 0.05) == 0


def test_an_itl_target_holds_capacity_to_what_decode_carries():
    trace = conversations((0, (0, [1], 101)))
    simulator = Simulator(scenario(), trace, loop=ClosedLoop(2, warm_up=50, duration=100))
    assert find_capacity(simulator, Targets(2, inter_token=0.45)) == 4


def test_the_scheduler_replay_waits_for_answers_and_for_clients_that_give_up():
    def scheduled(clients):
        return AdmissionReplay(scenario(), conversations(CHAT), clients).closed_loop(ClosedLoop())

    assert [each.arrived_at for each in scheduled(Clients())] == pytest.approx([0, 3.2])
    first, second = scheduled(Clients(timeout=0.15, retries=0))
    assert (first.timeouts, second.timeouts) == (1, 0)
    assert second.arrived_at == pytest.approx(2.15)
