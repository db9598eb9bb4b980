"""Scenarios and traces in round numbers, so that a replay can be worked out on paper."""

import json

from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.trace.model import Trace, TraceRequest, in_order

# A block takes 0.1 s to compute, and a decode step 0.1 s for each sequence in the batch.
BLOCK = 100
SPEEDS = {"prefill_tokens_per_second": 1000, "decode_tokens_per_second": 10, "decode_doubles_at": 1}


def scenario(context=(), generation=(), top=(), **flags):
    sections = {"context_servers": dict(context), "generation_servers": dict(generation)}
    return Scenario.of(parse_config(sections | dict(top)).config, **SPEEDS | flags)


def request(at, blocks, output=1):
    return TraceRequest(at, BLOCK * len(blocks), output, tuple(blocks))


def cold(at, tokens, output=1):
    return TraceRequest(at, tokens, output)


def trace(*requests):
    return Trace(requests, BLOCK)


def chats(count=6, turns=5):
    """Conversations that grow by two blocks a turn, and never come in the same order."""
    requests = [
        request(turn * count / 4 + (chat + turn) % count / 4, range(100 * chat, end), output=3)
        for chat in range(count)
        for turn, end in enumerate(range(100 * chat + 4, 100 * chat + 4 + 2 * turns, 2))
    ]
    return trace(*sorted(requests))


def conversations(*each, common=()):
    """Each is its start and then its turns, as (think time, blocks, output)."""
    requests = []
    for number, (at, *turns) in enumerate(each):
        for place, (think_time, blocks, output) in enumerate(turns):
            at += think_time
            follows = len(requests) - 1 if place else None
            turn = request(at, blocks, output)
            requests.append(
                turn._replace(conversation=number, follows=follows, think_time=think_time)
            )
    return Trace(in_order(requests), BLOCK, common_blocks=frozenset(common))


def sessions(count, think_time):
    """The text of a trace in which a session of two turns starts every second."""
    turn = {"input_length": 100, "output_length": 2}
    return "\n".join(
        json.dumps(turn | {"session_id": f"s{n}"} | when)
        for n in range(count)
        for when in ({"timestamp": 1000 * n}, {"delay": 1000 * think_time})
    )
