"""A user's filters and scorers in `check`, `simulate` and the example."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from disagg_server.api import RequestView, WorkerView
from disagg_server.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
HERE = "tests.api.policies"
URLS = ["http://a:1", "http://b:1"]


def invoke(folder, command, router, *flags):
    config = {"context_servers": {"urls": URLS, "router": router}}
    (folder / "config.yaml").write_text(json.dumps(config))
    return CliRunner().invoke(main, [command, "-c", str(folder / "config.yaml"), *flags])


def simulate(folder, router, *flags, **columns):
    """Ten prompts at once, each of which takes a worker one second."""
    row = {"timestamp": 0, "input_length": 20_000, "output_length": 2, **columns}
    (folder / "trace.jsonl").write_text(f"{json.dumps(row)}\n" * 10)
    flags += ("--trace", str(folder / "trace.jsonl"), "--json")
    flags += () if "--plot" in flags else ("--no_plot",)
    return invoke(folder, "simulate", router, *flags, "--jobs", "1")


def slowest(result):
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)["policies"].items()
    return {name: round(each["at_speed"]["first_token_seconds"]["max"]) for name, each in found}


@pytest.mark.parametrize(
    ("router", "problem"),
    [
        ({"filters": ["nowhere:Filter"]}, "No module named 'nowhere'. Install it, or add its"),
        ({"filters": [f"{HERE}:Missing"]}, "has no attribute 'Missing'"),
        ({"filters": [f"{HERE}:FAULTS"]}, "is not a class"),
        ({"filters": [f"{HERE}.Named"]}, "filters[0].type: must be `module:Class`"),
        ({"filters": [f"{HERE}:Sticky"]}, "It has costs(), so list it under scorers"),
        ({"type": f"{HERE}:Named"}, "It has keep(), so list it under filters"),
        ({"type": f"{HERE}:Prefer"}, "missing 1 required positional argument: 'url'"),
        ({"filters": [f"{HERE}:Async"]}, "has an async keep()"),
        ({"filters": [f"{HERE}:OneArgument"]}, "keep(self, request, workers)"),
        ({"filters": {"type": f"{HERE}:Recorder", "args": {"headers": ["a b"]}}}, "header names"),
        ({"scorers": [{"type": f"{HERE}:Sticky", "wieght": 2}]}, "Did you mean weight?"),
        ({"scorers": [{"type": f"{HERE}:Sticky", "weight": "inf"}]}, "weight: must be a finite"),
        ({"type": "load_balancin"}, "Did you mean load_balancing?"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, router, problem):
    result = invoke(tmp_path, "check", router)
    assert result.exit_code == 1
    assert "context_servers.router" in result.stderr
    assert problem in result.stderr


def test_check_lists_plugins_but_not_their_arguments(tmp_path):
    scorer = {"type": f"{HERE}:Prefer", "args": {"url": "s3cret"}}
    result = invoke(tmp_path, "check", {**scorer, "filters": f"{HERE}:Named", "scorers": [scorer]})
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"filters: {HERE}:Named\n  scorers: {HERE}:Prefer" in result.stdout
    assert "s3cret" not in result.stdout


def test_an_installed_package_offers_a_plugin_by_entry_point(tmp_path, monkeypatch):
    metadata = tmp_path / "ours-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: ours\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[disagg_server.routing]\nprefer = {HERE}:Prefer\n")
    monkeypatch.syspath_prepend(tmp_path)
    router = {"type": "prefer", "args": {"url": URLS[1]}}
    assert slowest(simulate(tmp_path, router, "--policies", "prefer")) == {"prefer": 10}
    assert "Did you mean prefer?" in invoke(tmp_path, "check", {"scorers": ["prefor"]}).stderr


def test_a_broken_plugin_stops_a_proxy_of_several_processes_at_the_start(tmp_path):
    section = {"urls": ["http://a.invalid:1"], "router": "nowhere:Scorer"}
    config = {"num_workers": 2, "hostname": "127.0.0.1", "port": 0}
    config |= {"context_servers": section, "generation_servers": section}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = CliRunner().invoke(main, ["disaggregated", "-c", str(tmp_path / "config.yaml")])
    assert result.exit_code == 1
    assert "nowhere:Scorer cannot be imported" in result.stderr


def test_simulate_compares_the_configs_scorers_with_the_built_in_policies(tmp_path):
    scorer = {"type": f"{HERE}:Prefer", "args": {"url": URLS[0]}, "weight": 100}
    found = slowest(simulate(tmp_path, {"type": "load_balancing", "scorers": [scorer]}))
    assert found.pop(f"load_balancing+{HERE}:Prefer") == 10
    assert set(found.values()) == {5}


def test_simulate_plots_a_scorer_beside_a_built_in_policy(tmp_path):
    plot = tmp_path / "plot.svg"
    router = {"type": f"{HERE}:Prefer", "args": {"url": URLS[0]}}
    result = simulate(tmp_path, router, "--policies", "round_robin,config", "--plot", str(plot))
    assert slowest(result) == {"round_robin": 5, f"{HERE}:Prefer": 10}
    assert f"{HERE}:Prefer" in plot.read_text()


def test_simulate_filters_every_policy_by_the_traces_headers(tmp_path):
    router = {"filters": [f"{HERE}:Named"]}
    assert set(slowest(simulate(tmp_path, router, **{"x-workers": URLS[0]})).values()) == {10}
    refused = simulate(tmp_path, router, **{"x-workers": "none"})
    assert refused.exit_code == 1
    assert "request 0 of the trace would get a 503" in refused.stderr


def test_simulate_skips_a_faulty_scorer_and_logs_it_once(tmp_path, caplog):
    result = simulate(tmp_path, f"{HERE}:Faulty", "--policies", "config", **{"x-fault": "raises"})
    assert slowest(result) == {f"{HERE}:Faulty": 5}
    assert [each.exc_info[0] for each in caplog.records] == [ZeroDivisionError]


def test_the_example_runs_and_its_scorer_reuses_more():
    command = [sys.executable, str(EXAMPLES / "routing_policy.py")]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    reused = dict(re.findall(r"(?m)^(\S+)[ *]+1\.00x +([\d.]+)%", output))
    assert float(reused["routing_policy:LeastPrefill"]) > float(reused["round_robin"]) + 10


def test_a_plugin_can_be_tested_with_views_alone(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from routing_policy import TenantWorkers

    workers = [WorkerView(url=url) for url in URLS]
    keep = TenantWorkers({"red": URLS[:1]}).keep
    assert keep(RequestView(headers={"x-tenant": "red"}), workers) == workers[:1]
    assert keep(RequestView(), workers) == []
