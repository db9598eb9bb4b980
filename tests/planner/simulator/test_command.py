import json
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.planner.simulator.cluster import POLICIES
from tests.planner.build import sessions

CONFIG = "sim: {prefill_tokens_per_second: 1024, decode_tokens_per_second: 50}\n"
ROWS = [(0, 1024, [1, 2]), (4000, 1536, [1, 2, 3]), (8000, 1536, [4, 5, 6])]
ONE = ("--policies", "round_robin")


def mooncake(rows):
    return "\n".join(
        json.dumps({"timestamp": at, "input_length": size, "output_length": 3, "hash_ids": ids})
        for at, size, ids in rows
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(*flags, config=CONFIG, trace=None):
    Path("config.yaml").write_text(config)
    Path("trace").write_text(trace or mooncake(ROWS))
    command = ["simulate", "-c", "config.yaml", "--trace", "trace", "--jobs", "1", *flags]
    return CliRunner().invoke(main, command, catch_exceptions=False)


def data(*flags, **files):
    result = simulate("--json", "--no_plot", *flags, **files)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def rows(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_tenants_are_replayed_through_the_scheduler():
    arrivals = [f"0.{n},batch,1024,3" for n in range(10)] + [f"{n}.5,Chat,1024,3" for n in (2, 5)]
    trace = "\n".join(["seconds,tenant,input_tokens,output_tokens", *arrivals])
    config = CONFIG + "proxy: {tenants: {Chat: {priority: 1}}}"
    found = data(*ONE, "--no_capacity", config=config, trace=trace)["scheduler"]
    assert (found["all"]["answered"], list(found["tenants"])) == (12, ["batch", "Chat"])
    assert found["tenants"]["Chat"]["first_token_seconds"]["p50"] < 2
    assert found["tenants"]["batch"]["first_token_seconds"]["p99"] > 10

    lines = rows(simulate(*ONE, "--no_plot", "--client_timeout", "0.5", trace=trace))
    assert "Chat 2 0 0 6 - - -" in lines
    assert "scheduler" not in data(*ONE)
    assert "no tenant column" in simulate(*ONE, "--no_plot", config=config).stderr


def test_the_tables():
    lines = rows(simulate(*ONE, "--no_plot"))
    assert lines[:3] == [
        "Trace: 3 requests in 8 s. One unlimited cache would reuse 25.0% of their tokens.",
        "Context: 1 x 1,024 tokens/s, with caches of 1,000,000 tokens and no KV events.",
        "Generation: 1 x 50 tokens/s for a sequence alone, routed by round_robin.",
    ]
    # The last ends after 3 s of work, so it is on time if it comes at 1 s: at 8 times the speed.
    assert [line for line in lines if line.startswith("round_robin")] == [
        "round_robin * 1.00x 25.0% 1.00 1.50 1.50 1.50 20.0 20.0 20.0",
        "round_robin * 8.00x 25.0% 1.00 2.00 2.00 2.00 20.0 20.0 20.0",
    ]
    assert sorted(os.listdir()) == ["config.yaml", "trace"]


def test_the_output_says_which_units_were_used():
    said = simulate(*ONE, "--no_plot", "--no_capacity").stderr
    assert "timestamps are in ms, and each of the hash_ids covers 512 tokens" in said


def test_json_has_every_policy():
    found = data()
    assert found["trace"] == {"requests": 3, "seconds": 8, "reusable": 0.25}
    assert list(found["policies"]) == list(POLICIES)
    ours = found["policies"]["round_robin"]
    assert ours["capacity"] == ours["at_capacity"]["speed"] == 8
    assert ours["at_speed"]["first_token_seconds"] == {"p50": 1, "p90": 1.5, "p99": 1.5, "max": 1.5}
    assert ours["at_speed"]["inter_token_seconds"]["p99"] == pytest.approx(0.02)
    assert {"speed": 8, "first_token_p90": 2} in ours["curve"]


@pytest.mark.parametrize(("target", "text", "value"), [("0.1", "0", 0), ("9", "any", "unlimited")])
def test_a_capacity_that_is_no_speed_is_explained(target, text, value):
    lines = rows(simulate(*ONE, "--no_plot", "--target", target))
    assert f"round_robin * {text}" + " -" * 8 in lines
    assert lines[-1].startswith(f"{text}: ")
    assert data(*ONE, "--target", target)["policies"]["round_robin"]["capacity"] == value


def test_a_message_delay_is_for_replicas():
    flags = (*ONE, "--no_capacity", "--message_delay_ms", "5")
    assert data(*flags, config=CONFIG + "proxy: {replicas: 2}")["message_delay_seconds"] == 0.005
    assert "needs proxy.replicas" in simulate(*flags, "--no_plot").stderr


def test_flags_override_the_config():
    flags = "--prefill_tokens_per_second", "512", "--cache_tokens", "0", "--speed", "2"
    found = data(*ONE, *flags, "--no_capacity")["policies"]["round_robin"]
    assert (found["capacity"], found["at_speed"]["reused"]) == (None, 0)
    assert found["at_speed"]["first_token_seconds"]["max"] == 2 + 3 + 3 - 4


def test_skipped_prefills_get_a_column():
    config = CONFIG + (
        "generation_servers: {router: kv_cache_aware}\n"
        "conditional_disagg_config: {max_local_prefill_length: 512}\n"
    )
    header, row = rows(simulate(*ONE, "--no_plot", "--no_capacity", config=config))[7:9]
    assert (
        dict(zip(header.split(), row.replace(" *", "").split(), strict=True))["skipped"] == "33.3%"
    )


def test_a_trace_with_no_blocks_says_so():
    trace = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-31 10:00:00,512,1\n"
    lines = rows(simulate(*ONE, "--no_plot", "--no_capacity", trace=trace))
    assert lines[0] == "Trace: 1 request in 0 s. It has no hash_ids, so nothing can be reused."
    assert "round_robin * 1.00x 0.0% 0.50 0.50 0.50 0.50 - - -" in lines


@pytest.mark.parametrize(
    ("part", "count", "seconds"), [(":2", 2, 4), ("50%:", 2, 4), ("2:99", 1, 0), (":50%", 1, 0)]
)
def test_slices(part, count, seconds):
    found = data(*ONE, "--no_capacity", "--slice", part)["trace"]
    assert (found["requests"], found["seconds"]) == (count, seconds)


def test_policies_as_people_type_them():
    found = data("--no_capacity", "--policies", "TRTLLM-new, all,")["policies"]
    assert (next(iter(found)), sorted(found)) == ("trtllm_new", sorted(POLICIES))


def test_a_shared_timestamp_is_spread_unless_it_is_a_burst():
    trace = mooncake([(0, 512, [1]), (3000, 512, [2]), (3000, 512, [3])])
    assert data(*ONE, "--bursts", trace=trace)["trace"]["seconds"] == 3
    assert 3 < data(*ONE, trace=trace)["trace"]["seconds"] < 6
    assert "--bursts" in simulate(*ONE, "--no_plot", trace=trace).stderr
    assert "--bursts" not in simulate(*ONE, "--no_plot").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "name", "start"),
    [([], "simulate.png", b"\x89PNG"), (["--no_capacity", "--plot", "a.SVG"], "a.SVG", b"<?xml")],
)
def test_the_plot_is_written(flags, name, start):
    assert f"The plot is in {name}" in simulate(*ONE, *flags).stderr
    assert Path(name).read_bytes().startswith(start)


def test_without_matplotlib_only_a_plot_that_was_asked_for_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    plain, asked = simulate(*ONE), simulate(*ONE, "--plot", "a.png")
    assert (plain.exit_code, asked.exit_code, asked.stdout) == (0, 1, "")
    assert "round_robin *" in plain.stdout
    assert all(".[plot]" in result.stderr for result in (plain, asked))
    assert sorted(os.listdir()) == ["config.yaml", "trace"]


def test_a_read_only_folder_is_found_before_the_work(monkeypatch):
    # Permissions would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    result = simulate()
    assert (result.exit_code, result.stdout) == (2, "")
    assert "simulate.png cannot be written" in result.stderr


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        ("--policies random", {}, "'random' is not one of round_robin"),
        ("--policies ,", {}, "'' is not one of"),
        ("--slice 100", {}, "--slice: must be FROM:TO"),
        ("--slice 3:", {}, "--slice: 3: holds none of the trace's requests, which are 0:3"),
        ("--slice 2:1", {}, "--slice: 2:1 holds none"),
        ("--speed 0", {}, "0 must be a number from 0.001 to 1,000,000"),
        ("--speed inf", {}, "inf must be a number from"),
        ("--target 2s", {}, "'2s' must be a number, with no unit"),
        ("--decode_doubles_at nan", {}, "nan must be a number from 0.001 up"),
        ("--plot a.txt", {}, "must end in one of .png"),
        ("--plot absent/a.png", {}, "there is no folder absent"),
        ("--trace absent", {}, "absent: cannot read the file"),
        ("--trace_block_size 16", {}, "trace: line 1: has 2 hash_ids for 1024 tokens"),
        ("", {"trace": mooncake(ROWS) + "\n{"}, "trace: line 4: is not valid JSON"),
        ("", {"config": "generation_servers: {num_instances: 0}"}, "nothing to simulate"),
        ("", {"config": CONFIG.replace("1024", "1.0e-320")}, "prefill_tokens_per_second: must be"),
        ("", {"config": CONFIG.replace("prefill", "prefil")}, "Did you mean prefill_tokens"),
    ],
)
def test_bad_input_names_its_cause(flags, files, message):
    result = simulate(*flags.split(), **files)
    assert result.exit_code != 0
    assert message in result.stderr
    assert result.stdout == ""


def test_capacity_says_when_it_ignores_decode_and_follows_the_percentile():
    assert "Capacity ignores how slowly" in simulate(*ONE, "--no_plot").stdout
    held = simulate(*ONE, "--no_plot", "--itl_ms", "10")
    assert "ignores" not in held.stdout
    assert "round_robin * 0 - - - - - - - -" in rows(held)
    # Alone, the three prompts take 1, 0.5 and 1.5 s.
    found = [data(*ONE, "--target", "1.2", "--percentile", at) for at in ("60", "90")]
    assert [bool(each["policies"]["round_robin"]["capacity"]) for each in found] == [True, False]


def test_concurrency_counts_conversations_in_tables_json_and_the_plot():
    turn = {"session_id": "a", "input_length": 1024, "output_length": 1, "delay": 1000}
    files = {"trace": "\n".join([json.dumps(turn)] * 2)}
    flags = (*ONE, "--concurrency", "2", "--warm_up", "20", "--duration", "40", "--target", "4.5")
    found = data(*flags, "--max_think_time", "0", "--client_timeout", "99", **files)
    policy = found["policies"]["round_robin"]
    assert (found["capacity_unit"], policy["capacity"]) == ("conversations", 4)
    assert policy["at_speed"]["conversations"] == 2
    assert policy["at_speed"]["turns_per_second"] == pytest.approx(1, rel=0.05)
    assert found["scheduler"]["all"]["answered"] == pytest.approx(42, abs=1)
    assert "with 2 conversations at once, for 40 s after" in simulate(*flags, **files).stdout
    assert "With --closed_loop" in simulate(*ONE, "--no_plot", **files).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--warm_up", "1"), "--warm_up needs --concurrency"),
        (("--concurrency", "2", "--speed", "2"), "--speed cannot be used with --concurrency"),
        (("--coarsen", "600"), "600 is not a multiple of the trace's blocks of 512"),
        (("--concurrency", "2", "--slice", "5:"), "none of the trace's conversations"),
    ],
)
def test_flags_of_the_closed_loop_that_make_no_sense(flags, message):
    result = simulate("--no_plot", *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("policy", [each for each in POLICIES if each != "kv_cache_aware"])
def test_auto_does_not_choose_for_another_policy_on_aggregated_workers(policy):
    # Four prompts grow, in an order that no rotation follows.
    turns = [(chat, turn) for turn in range(4) for chat in (*range(turn, 4), *range(turn))]
    trace = mooncake(
        (700 * n, 512 * (2 + turn), [100 * chat + block for block in range(2 + turn)])
        for n, (chat, turn) in enumerate(turns)
    )
    config = CONFIG + "context_servers: {num_instances: 0}\n"
    config += "generation_servers: {num_instances: 3, router: kv_cache_aware}\n"
    plain, auto = (
        data("--policies", policy, "--no_capacity", config=config + proxy, trace=trace)["policies"]
        for proxy in ("", "proxy: {local_prefill: auto}")
    )
    assert auto == plain


@pytest.mark.parametrize(("think_time", "warns"), [(1, False), (2000, True)])
def test_a_speed_that_adds_few_conversations_is_pointed_out(think_time, warns):
    flags = (*ONE, "--no_plot", "--no_capacity", "--closed_loop", "--speed", "2")
    text = simulate(*flags, trace=sessions(100, think_time)).stdout
    assert ("A speed of 2 is not 2 times the load" in text) == warns
    assert ("then under way at once, against" in text) == warns
