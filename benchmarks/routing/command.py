"""The `routing` command line."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from benchmarks.corpus import corpus_option, find_trace
from benchmarks.failures import Failed
from benchmarks.routing import capacity
from benchmarks.routing.accuracy import accuracy
from benchmarks.routing.agents import agents, tuned
from benchmarks.routing.cost import cost
from benchmarks.routing.fleet import fleet
from benchmarks.routing.live import live
from benchmarks.routing.memory import memory
from benchmarks.routing.peers import peers
from benchmarks.routing.replicas import agent_replicas, replicas
from benchmarks.routing.rules import conversations
from benchmarks.routing.shared_state import shared_state
from benchmarks.scorecard import Line, Scorecard, scored
from benchmarks.verdict import Skipped
from disagg_server.common.core.errors import StartupError
from disagg_server.planner.trace.model import Trace
from disagg_server.planner.trace.read import read_trace

_PARTS = (
    "accuracy",
    "mooncake",
    "azure",
    "agents",
    "peers",
    "replicas",
    "agent_replicas",
    "live",
    "fleet",
    "store",
    "cost",
    "memory",
)
_MOONCAKE, _AZURE = "mooncake_conversation.jsonl", "azure_code.csv"
_ON_AGENTS = {"agents": agents, "tune": tuned, "peers": peers, "agent_replicas": agent_replicas}
_ON_MOONCAKE: dict[str, Callable[[Trace], Iterator[Line]]] = {
    "mooncake": capacity.mooncake,
    "replicas": replicas,
    "live": live,
    "fleet": fleet,
    "store": shared_state,
}
_AGENTS = "agent_conversations.tar.xz"


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*_PARTS, "tune"]))
@corpus_option
@click.option("--first-half", is_flag=True, help="Of each trace: the half to tune on.")
@click.option("--bursts", is_flag=True, help="Requests that share a timestamp come at once.")
@scored
def routing(
    card: Scorecard, parts: tuple[str, ...], corpus: Path | None, first_half: bool, bursts: bool
) -> None:
    """Measure the routing against its targets: every part, or those named.

    \b
    accuracy  Simulated p90 TTFT and ITL, beside those measured on a GPU
    mooncake  Simulated capacity on the second half of that trace, beside the baselines
    azure     The same on a trace with no reuse
    agents    Simulated TTFT and capacity on agent conversations, with `local_prefill: auto`
    tune      Search the first half for each rule's split and settings. Run only if named
    peers     The same conversations through real proxies: ours, vllm-router and smg (Linux)
    replicas  Simulated capacity of 1, 2 and 4 replicas, on the Mooncake half
    agent_replicas  The same on agent conversations
    live      Tokens reused through the real proxy and sim workers, beside the simulation
    fleet     Tokens reused through two real processes, and two replicas, beside one (Linux)
    store     Latency of two real replicas behind HAProxy, with redis-server, beside one (Linux)
    cost      CPU time to choose among 1,000 workers
    memory    The size of an index of a million blocks (Linux)

    Exits with 1 if a part fails.
    """
    for part in parts or _PARTS:
        click.echo(f"\n== {part} ==")
        try:
            for line in _run(part, corpus, first_half, bursts):
                card.add(line)
        except (Failed, StartupError) as error:
            card.add(Failed(f"{part}: {error}"))


def _run(part: str, corpus: Path | None, first_half: bool, bursts: bool) -> Iterator[Line]:
    if measure := {"accuracy": accuracy, "cost": cost, "memory": memory}.get(part):
        yield from measure()
        return
    name = _AGENTS if part in _ON_AGENTS else _AZURE if part == "azure" else _MOONCAKE
    if isinstance(path := find_trace(corpus, name), Skipped):
        yield path
        return
    if part in _ON_AGENTS:
        yield from _ON_AGENTS[part](conversations(read_trace(path)), first_half=first_half)
        return
    trace = read_trace(path) if bursts else read_trace(path).spread()
    if part == "azure":
        yield from capacity.azure(trace)
        return
    middle = len(trace.requests) // 2
    half = trace.part(0, middle) if first_half else trace.part(middle, len(trace.requests))
    yield f"The {'first' if first_half else 'second'} half of {name}."
    yield from _ON_MOONCAKE[part](half)
