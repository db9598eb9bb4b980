"""The whole loop on simulated time, and `simulate`."""

import json

import pytest
from click.testing import CliRunner

from benchmarks.rebalance.cases import (
    CLIENTS,
    DECODE_HEAVY,
    EVEN,
    PREFILL_HEAVY,
    config_of,
    goodput,
    phases,
    simulated,
)
from disagg_server.cli.main import main
from disagg_server.planner.simulator.admission import AdmissionReplay, Clients
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.rebalancing import SimRebalancer

TARGETS = {"ttft_target": 2, "itl_target": 0.075}


def test_it_beats_the_best_fixed_splits_when_the_load_swings():
    trace = phases([PREFILL_HEAVY, DECODE_HEAVY], 100)
    fixed = max(goodput(simulated(config_of(count), trace)[0]) for count in (1, 4, 5))
    results, moves = simulated(config_of(3, rebalance=True, rebalance_dwell=20), trace)
    assert goodput(results) > 1.25 * fixed
    assert {(at < 100, move.role) for at, move in moves} == {
        (True, "context"),
        (False, "generation"),
    }


@pytest.mark.parametrize("settings", [TARGETS, {"local_prefill": "auto"}], ids=["429s", "auto"])
def test_an_overload_beside_idle_workers_moves_them_within_seconds(settings):
    trace = phases([PREFILL_HEAVY, DECODE_HEAVY], 80)
    results, moves = simulated(config_of(5, rebalance=True, **settings), trace)
    assert moves[0].move.role == "generation"
    assert 80 < moves[0].at < 92
    assert goodput(results) > 0.8


def test_under_auto_a_worker_can_join_while_prompts_wait():
    config = config_of(3, rebalance=True, local_prefill="auto")
    _, moves = simulated(config, phases([PREFILL_HEAVY], 60, seed=3))
    assert [move.role for _, move in moves] == ["context", "context"]


@pytest.mark.parametrize("load", [PREFILL_HEAVY, EVEN, DECODE_HEAVY], ids=lambda load: load.name)
def test_a_steady_load_moves_nothing(load):
    _, moves = simulated(config_of(load.context_workers, rebalance=True), phases([load], 200))
    assert moves == []


@pytest.mark.parametrize(
    ("clients", "settings"),
    [(CLIENTS, TARGETS), (CLIENTS, {}), (Clients(10, 0, stream=False), {}), (Clients(), {})],
    ids=["429s", "timeouts", "unstreamed", "queues"],
)
@pytest.mark.parametrize(
    ("load", "short", "idle"),
    [(PREFILL_HEAVY, "context", "generation"), (DECODE_HEAVY, "generation", "context")],
    ids=["prefill", "decode"],
)
def test_a_saturated_role_does_not_hide_its_demand(load, short, idle, clients, settings):
    """It has three workers, and the load would keep 5.5 busy. The other role would keep 0.8."""
    scenario, trace = Scenario.of(config_of(3, **settings)), phases([load], 60, rate=7.5)
    replay = AdmissionReplay(scenario, trace, clients)
    balance = SimRebalancer(scenario, trace, replay).balance
    replay.run(until=60)
    assert 6 <= balance.wanted()[short] <= 12
    assert balance.wanted()[idle] <= balance.wanted()[short] / 3


def test_simulate_replays_it(tmp_path):
    config, trace = tmp_path / "config.yaml", tmp_path / "trace.csv"
    sections = {"context_servers": {}, "generation_servers": {"num_instances": 3}}
    config.write_text(json.dumps(sections | {"proxy": {"rebalance": True, "rebalance_dwell": 10}}))
    rows = "".join(f"{n / 4},8000,20\n" for n in range(160))
    trace.write_text("seconds,input_tokens,output_tokens\n" + rows)
    command = ["simulate", "-c", str(config), "--trace", str(trace), "--policies", "config"]
    command += ["--no_capacity", "--no_plot", "--jobs", "1"]

    found = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)["rebalancing"]
    assert {move["role"] for move in found["moves"]} == {"context"}
    fixed, moved = (found[name]["first_token_seconds"]["p90"] for name in ("fixed", "rebalanced"))
    assert moved < fixed / 3
    assert "to context: the load is" in CliRunner().invoke(main, command).stdout
