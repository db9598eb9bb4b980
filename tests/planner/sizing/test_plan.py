import json
import re
from pathlib import Path

import pytest
import yaml

from disagg_server.common.config.load import load_config
from disagg_server.planner.manifest import Manifest
from disagg_server.planner.sizing import load
from tests.planner.build import sessions
from tests.planner.planning import TARGETS, counts, data, invoke, plan, steady
from tests.planner.profiles import MANIFEST, saved


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(load, "_MOST_REQUESTS", 200)


def test_the_fewest_workers_that_meet_the_targets():
    lines = [" ".join(line.split()) for line in plan(saved()).stdout.splitlines()]
    assert "Plan: 3 x tp1 for prefill and 2 x tp1 for decode, on 5 GPUs." in lines
    prefill, decode = (line for line in lines if re.match(r"\w+ \d x", line))
    assert re.fullmatch(r"prefill 3 x tp1 3 first token 2,000 ms 2,100 ms .* 3,000 ms", prefill)
    assert re.fullmatch(r"decode 2 x tp1 2 inter-token 29.\d ms 35.0 ms .* 59.\d ms", decode)


def test_queueing_takes_more_workers_than_the_mean_does():
    flags = (saved(), "--percentile", "90", "--itl_ms", "500")
    patient, hurried = (steady(2.5, *flags, "--ttft_ms", ms) for ms in ("60000", "1200"))
    assert counts(patient)[0] == 3
    assert counts(hurried)[0] > 3
    assert hurried["expected"]["first_token_seconds"] <= 1.2
    assert hurried["prefill"]["one_fewer_seconds"] > 1.2


def test_a_steady_load_never_gets_workers_that_only_fall_behind_slowly():
    found = steady(3.01, saved(), "--ttft_ms", "1000000", "--itl_ms", "1000")
    assert counts(found) == (4, 4)
    assert found["prefill"]["headroom"] == pytest.approx(4 / 3.01 - 1, abs=0.04)
    assert found["prefill"]["one_fewer_seconds"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("step", "tighter"), [(1e-4, "prefill"), (0.009, "decode")])
def test_the_tighter_role_and_more_headroom(step, tighter):
    file = saved(first=lambda n: n / 1500, step=lambda size, _: step * size)
    flags = (file, "--ttft_ms", "1000000", "--itl_ms", "1000", "--percentile", "50")
    found = steady(1, *flags)
    assert (counts(found), found["tighter"]) == ((1, 1), tighter)
    assert steady(1, *flags, "--headroom", "60")[tighter]["workers"] == 2


def test_cache_hits_count():
    shared = [(2 + n / 4, 2048, 2, [1, 2, 3, 10 + n]) for n in range(40)]
    cold = [
        (at, tokens, output, [100 * ids[3] + n for n in range(4)])
        for at, tokens, output, ids in shared
    ]
    flags = (saved(), "--ttft_ms", "2500", "--percentile", "50")
    assert counts(data(*flags, rows=shared))[0] <= 4 < 7 <= counts(data(*flags, rows=cold))[0]


def test_a_long_trace_is_planned_for_its_busiest_stretch():
    calm = [(100 * n, 1000, 1001) for n in range(1, 30)]
    found = data(saved(), "--max_requests", "6", rows=[*calm, *[(1550, 1000, 1001)] * 6])
    assert counts(found) == (3, 2)
    assert "busiest 6 requests in a row, of the trace's 35" in found["notes"][-1]


def test_the_kv_capacity_bounds_a_batch():
    flat = {"step": lambda size, _: 0.03}
    assert counts(data(saved(**flat)))[1] == 1
    assert counts(data(saved(**flat, kv_tokens=3100)))[1] == 3


def test_each_role_gets_the_profile_with_the_fewest_gpus_and_so_do_the_files():
    wide = saved("wide.json", gpus=2, parallelism="dep", step=lambda *_: 0.01, first=None)
    fast = saved("fast.json", gpus=2, first=lambda n: n / 4000, step=None)
    Path("in.yaml").write_text(MANIFEST)
    found = data(
        saved(), wide, fast, "--itl_ms", "25", "--manifest", "in.yaml", "--gpus_per_node", "8"
    )
    assert (found["prefill"]["profile"], found["decode"]["profile"]) == (fast, wide)
    assert (counts(found), found["gpus"]) == ((1, 1), 4)
    workers = Manifest.load("plan/manifest.yaml").info().workers
    assert [(each.role, str(each.parallelism)) for each in workers] == [
        ("prefill", "tp2"),
        ("decode", "dep2"),
    ]
    assert yaml.safe_load(Path("plan/config.yaml").read_text())["generation_servers"] == {
        "num_instances": 1,
        "router": {"type": "load_balancing"},
        "tensor_parallel_size": 2,
        "moe_expert_parallel_size": 2,
        "enable_attention_dp": True,
    }
    checked = invoke("check", "-c", "plan/config.yaml")
    assert (checked.exit_code, checked.stderr) == (0, "")


@pytest.mark.parametrize(("budget", "expected"), [(4, (1, 1)), (7, (2, 1)), (9, (2, 2))])
def test_the_budget_is_never_exceeded(budget, expected):
    found = data(saved(gpus=2), "--gpus", str(budget))
    assert (counts(found), found["meets_targets"]) == (expected, False)
    assert (
        "The targets need 10 GPUs: 3 x tp2 for prefill and 2 x tp2 for decode." in found["findings"]
    )


def test_a_budget_below_two_workers_writes_nothing():
    result = plan(saved(gpus=2), "--gpus", "3")
    assert result.exit_code == 3
    assert "No plan" in result.stdout
    assert "The targets need 10 GPUs" in result.stdout
    assert not Path("plan").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "phase", "floor"), [("--ttft_ms", "prefill", 1), ("--itl_ms", "decode", 0.01)]
)
@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        (("--rate", "2", "--isl", "1000", "--osl", "101", "--percentile", "90"), None),
        ((), [(0, 1000, 101)] * 70),
        (("--headroom", "50"), [(n / 4, 1000, 101) for n in range(20)]),
    ],
    ids=["rate", "burst", "headroom"],
)
def test_the_stated_floor_is_the_lowest_target_that_gets_a_plan(flag, phase, floor, flags, rows):
    def with_target(milliseconds):
        return data(saved(), *flags, flag, str(milliseconds), rows=rows)

    found = with_target(5)
    assert found["floor_seconds"][phase] == pytest.approx(floor)
    said = re.search(r"No number of workers.* one of ([\d,.]+) ms", found["findings"][0])
    stated = float(said[1].replace(",", ""))
    assert with_target(stated)["meets_targets"]
    assert not with_target(stated * 0.985)["meets_targets"]


def test_the_floor_is_that_of_the_fastest_profile():
    fast = saved("fast.json", gpus=2, first=lambda tokens: tokens / 1250)
    found = data(saved(), fast, "--ttft_ms", "5")
    assert found["floor_seconds"] == {"prefill": pytest.approx(0.8), "decode": None}
    assert "Enough tp2 workers" in found["findings"][0]


def test_the_hand_off_counts_against_the_first_token():
    assert counts(data(saved(), "--handoff_ms", "200"))[0] == 6


def test_aggregated_serving_pays_for_its_prefills():
    # Each answer of 10 steps stands still for the 1 s of the next prompt.
    rows = [(1.05 * n, 1000, 11) for n in range(5)]
    strict, lax = (data(saved(), "--itl_ms", ms, rows=rows) for ms in ("35", "500"))
    assert (counts(strict), strict["aggregated"]["workers"]) == ((1, 1), 2)
    assert "would cost the same" in strict["findings"][-1]
    assert lax["aggregated"]["workers"] == 1
    assert lax["aggregated"]["expected"]["inter_token_seconds"] > 0.1
    assert "would be cheaper" in lax["findings"][-1]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_config_is_the_recommended_one_where_that_meets_the_targets(engine):
    profile = json.loads(Path(saved()).read_text())
    profile["worker"]["engine"] = engine
    Path("p.json").write_text(json.dumps(profile))
    found = data("p.json")
    config = yaml.safe_load(Path("plan/config.yaml").read_text())
    assert config["proxy"] == {"local_prefill": "auto"}
    assert "router" not in config["context_servers"] | config["generation_servers"]
    assert any("The config has local_prefill: auto" in each for each in found["findings"])


def test_a_plan_that_recommends_aggregated_serving_writes_that_config():
    rows = [(1.05 * n, 1000, 11) for n in range(5)]
    assert (
        "use out/aggregated.yaml" in plan(saved(), "--itl_ms", "500", "-o", "out", rows=rows).stderr
    )
    aggregated, split = (
        load_config(Path("out", f"{name}.yaml")).config for name in ("aggregated", "config")
    )
    assert (aggregated.aggregated, aggregated.generation.num_instances) == (True, 1)
    assert (split.aggregated, split.context.num_instances) == (False, 1)


def test_what_the_profile_does_not_cover_is_said():
    assert "Extrapolated" not in plan(saved()).stdout
    notes = " ".join(
        data(saved(lengths=(100, 200), sizes=(1, 2), kv_tokens=None, complete=False))["notes"]
    )
    for words in ("prompts up to 200", "contexts up to 200", "reach 3 seq", "no KV", "cut short"):
        assert words in notes


def test_headroom_that_was_asked_for_is_what_is_shown():
    flags = (saved(first=lambda n: n / 1500), "--ttft_ms", "1000000", "--itl_ms", "1000")
    found = steady(0.75, *flags, "--headroom", "33")
    assert counts(found) == (1, 1)
    assert found["decode"]["headroom"] >= 0.33 - 1e-9


def test_a_miss_at_the_headroom_is_not_shown_with_the_times_of_the_plain_load():
    rows = [(3 * n, 1000, 11) for n in range(5)]
    found = data(saved(), "--headroom", "190", "--gpus", "1", rows=rows)
    assert found["prefill"] is found["decode"] is None
    assert "at 2.9 times the load" in found["findings"][-1]
    assert "Headroom: 190%." in plan("p.json", "--headroom", "190", rows=rows).stdout


def test_workers_that_fall_behind_have_no_expected_time():
    flags = (saved(step=lambda *_: 0.01), "--ttft_ms", "1000000", "--gpus", "4")
    found = steady(3.01, *flags)
    assert (counts(found), found["meets_targets"]) == ((3, 1), False)
    assert found["expected"] == {
        "first_token_seconds": None,
        "inter_token_seconds": pytest.approx(0.01),
    }


def test_aggregated_workers_that_fall_behind_are_not_shown_within_the_targets():
    # A tenth of a slow worker for prefill and 0.95 of it for decode. Each fast one does a phase.
    slow = saved("slow.json", gpus=2, first=lambda n: n / 10_000, step=lambda n, _: 0.0095 * n)
    prefill = saved("prefill.json", first=lambda n: n / 10_000, step=None)
    decode = saved("decode.json", first=None, step=lambda *_: 0.001, parallelism="dep")
    found = steady(1, slow, prefill, decode, "--ttft_ms", "1000000", "--itl_ms", "1000000")
    assert found["findings"][-1].endswith("1 x tp2 on 2 GPUs would be overloaded.")


def test_a_faster_worker_is_not_advised_where_the_hand_off_is_too_slow():
    assert "The hand-off alone" in data(saved(), "--handoff_ms", "3000")["findings"][0]


def test_high_rates_have_no_exponent():
    file = saved(first=lambda n: n / 1e9, step=lambda *_: 1e-6)
    said = plan(file, "--rate", "12000", "--isl", "100", "--osl", "2", rows=None).stdout
    assert "Load: 12,000 requests/s" in said
    assert "or 192,000 requests/s" in said


def test_progress_names_what_is_simulated():
    assert plan(saved()).stderr.splitlines()[1:5] == [
        "Simulating prefill on p.json",
        "Simulating decode on p.json",
        "Simulating both roles",
        "Simulating aggregated serving on p.json",
    ]


def test_a_flag_for_traces_is_not_ignored_with_a_rate():
    flags = ("--rate", "1", "--isl", "1", "--osl", "1", "--slice", ":5")
    assert "--slice needs --trace" in plan(saved(), *flags, rows=None).stderr


@pytest.mark.parametrize(
    ("profiles", "flags", "problem"),
    [
        ([{"step": None}], (), "no profile has decode"),
        ([{}, {"model": "other"}], (), "1.json has 'other'"),
        ([{"context_limit": 1500}], (), "100% of the requests are too long for decode"),
        ([{}], ("--rate", "1"), "Give the load either"),
        ([{}], ("--percentile", "nan"), "from 50 to 100"),
    ],
)
def test_bad_input(profiles, flags, problem):
    result = plan(*(saved(f"{n}.json", **how) for n, how in enumerate(profiles)), *flags)
    assert result.exit_code in (1, 2)
    assert problem in result.stderr


def test_a_plan_for_conversations_in_a_closed_loop():
    # Each is one turn of 1 s of prefill and no pause, so a worker serves two within the target.
    flags = (saved(), "--concurrency", "6", "--warm_up", "6", "--duration", "10")
    found = data(*flags, rows=[(0, 1000, 1)])
    assert counts(found) == (3, 1)
    assert "6 conversations at once" in plan(*flags, rows=[(0, 1000, 1)]).stdout


def test_each_role_of_a_closed_loop_allows_for_the_time_that_the_other_takes():
    # An answer takes 10 s or more, so six conversations keep one prefill worker partly idle.
    flags = (saved(), "--concurrency", "6", "--warm_up", "60", "--duration", "60")
    assert counts(data(*flags, rows=[(0, 1000, 1001)])) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "note"),
    [(("--speed", "2"), "This plan may be too small"), ((), "The headroom is overstated")],
)
def test_a_closed_loop_says_when_speed_cannot_add_the_load(flags, note):
    Path("sessions.jsonl").write_text(sessions(6, think_time=100))
    command = ("plan", saved(), "--trace", "sessions.jsonl", "--closed_loop", *TARGETS, *flags)
    assert re.search(f"Note: {note}.* Use --concurrency", invoke(*command).stdout)
