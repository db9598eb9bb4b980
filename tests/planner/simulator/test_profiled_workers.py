"""Workers whose speeds come from a profile: batched prefill, and the memory of running requests."""

import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.common.config.load import parse_config
from disagg_server.common.core.kv_events import Removed
from disagg_server.planner.simulator.cache import BlockCache
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.simulator.replay import Simulator
from tests.planner.build import BLOCK, cold, request, trace
from tests.planner.profiles import curves, profile, saved, saved_trace

PROFILE_V1 = Path(__file__).parents[1] / "profile" / "profile_v1.json"


def batching(max_num_tokens=None, **worker):
    """A token takes 1 ms in a burst, and a prompt alone takes 0.1 s more than that."""
    worker["launch"] = {"args": {"max_num_tokens": max_num_tokens}}
    base = profile(lengths=(100, 200, 500, 1000, 2500), **worker)
    prefill = [
        each.model_copy(update={"first_token_seconds": each.first_token_seconds + 0.1})
        for each in base.prefill
    ]
    return Curves("p", base.model_copy(update={"prefill": prefill}))


def timeline(model, *requests, aggregated=False, **config):
    config |= {"context_servers": {"num_instances": 0}} if aggregated else {}
    scenario = Scenario.of(parse_config(config).config, profiles=[model])
    return Simulator(scenario, trace(*requests)).timeline(1)


@pytest.mark.parametrize("tokens", [100, 500, 1000, 2500])
def test_a_prompt_alone_takes_what_the_profile_measured(tokens):
    times = timeline(batching(max_num_tokens=1000), cold(0, tokens))
    assert times.first_token == pytest.approx([0.1 + tokens / 1000])


def test_a_burst_has_the_throughput_that_the_profile_measured():
    times = timeline(batching(max_num_tokens=1000), *[cold(0, 100)] * 1000)
    assert max(times.first_token) == pytest.approx(100, rel=0.002)


def test_prompts_that_wait_share_the_next_step_and_end_together():
    times = timeline(batching(max_num_tokens=1000), cold(0, 1000), cold(0, 200), cold(0, 200))
    # The second step has 400 tokens, and so 60% of the overhead. The rest of it is a delay.
    assert times.first_token == pytest.approx([1.1, 1.48, 1.48], abs=0.005)


def test_a_step_is_filled_with_part_of_a_long_prompt():
    requests = cold(0, 1000), cold(0, 100), cold(0, 1900)
    times = timeline(batching(max_num_tokens=1000), *requests)
    assert times.first_token == pytest.approx([1.1, 2.01, 3.1], abs=0.01)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (batching(), 8192),
        (batching(max_num_tokens=512), 512),
        (batching(engine="sim"), None),
        (batching(engine="cpu", max_num_tokens=512), None),
        (batching(gpus=2, parallelism="dep"), None),
        (curves(), None),  # its bursts were no faster than single prompts
    ],
)
def test_which_workers_batch_prompts(model, expected):
    assert model.max_num_tokens == expected


def test_a_prompt_reuses_the_prefix_of_one_in_the_same_step():
    requests = cold(0, 100), request(0, [1, 2, 3]), request(0, [1, 2, 4])
    assert timeline(batching(), *requests).reused == 200 / 700


@pytest.mark.parametrize(("second", "peak"), [([1, 2, 4], 2), ([5, 6, 7], 1)])
def test_running_requests_hold_a_shared_prefix_once(second, peak):
    requests = request(0, [1, 2, 3], output=100), request(0.5, second, output=100)
    assert timeline(curves(kv_tokens=550), *requests).peak_batch_size == peak


@pytest.mark.parametrize(("output", "reused"), [(2, 300), (600, 100)])
def test_a_running_request_evicts_cached_prompts(output, reused):
    requests = request(0, [1, 2, 3]), cold(1, 100, output), request(100, [1, 2, 3, 4])
    assert timeline(curves(kv_tokens=500), *requests, aggregated=True).reused == reused / 800


def test_a_prompt_waits_for_the_memory_of_a_running_request():
    times = timeline(curves(kv_tokens=500), cold(0, 300, 101), cold(0.5, 300), aggregated=True)
    assert times.first_token == pytest.approx([0.3, 1.1])  # the first decodes until 1.3 s
    assert times.inter_token == pytest.approx({0: 0.01})


@pytest.mark.parametrize("aggregated", [False, True])
def test_every_request_ends_however_short_memory_is(aggregated):
    draw = random.Random(0)
    requests = [
        request(number / 20, [1, *range(100 * chat, 100 * chat + draw.randint(1, 12))], output=50)
        for number in range(200)
        for chat in [draw.randint(1, 5)]
    ]
    model = batching(kv_tokens=1000, max_num_tokens=300, max_batch_size=3)
    times = timeline(model, *requests, aggregated=aggregated)
    assert len(times.inter_token) == 200
    assert times.peak_batch_size <= 3


def test_the_cache_keeps_to_its_memory_and_its_events_say_what_it_holds():
    announced, running, draw = set(), [], random.Random(0)

    def follow(event):
        if isinstance(event, Removed):
            announced.difference_update(event.labels)
        else:
            announced.update(event.labels)

    cache = BlockCache(2000, BLOCK, follow, kv_tokens=2000)
    for _ in range(1000):
        chat = 100 * draw.randint(1, 9)
        new = request(0, [1, *range(chat, chat + draw.randint(1, 6))])
        while not cache.fits(new, new.prompt_tokens + 50):
            old = running.pop(draw.randrange(len(running)))
            cache.release(old, old.prompt_tokens + 50)
        held = sum(block in announced for block in new.blocks)
        assert cache.hit(new) == min(BLOCK * held, new.prompt_tokens - 1)
        cache.acquire(new, new.prompt_tokens + 50)
        running.append(new)
        assert BLOCK * len(announced) + 50 * len(running) <= 2000
        assert all(announced.issuperset(each.blocks) for each in running)


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def simulate(*flags, **config):
        Path("c.yaml").write_text(json.dumps({"num_instances": 1, **config}))
        flags += ("-c", "c.yaml", "--trace", saved_trace([(0, 20_000, 11)]), "--no_plot")
        return CliRunner().invoke(main, ["simulate", *flags, "--policies", "round_robin"])

    return simulate


def test_each_role_takes_the_profile_that_measured_its_phase(simulate):
    flags = (
        "--profile",
        saved("d.json", first=None),
        "--profile",
        saved("p.json", step=None, lanes=2),
    )
    section = {"max_num_tokens": 2048, "kv_cache_config": {"max_tokens": 50_000}}
    data = json.loads(simulate(*flags, "--json", context_servers=section).stdout)
    assert data["context"] == {
        "workers": 1,
        "profile": "p.json",
        "cache_tokens": 50_000,
        "max_batch_size": None,
        "max_num_tokens": 2048,
    }
    assert (data["generation"]["profile"], data["generation"]["cache_tokens"]) == ("d.json", 10**6)
    outcome = data["policies"]["round_robin"]["at_speed"]
    assert outcome["first_token_seconds"]["max"] == pytest.approx(20)
    assert outcome["inter_token_seconds"]["p50"] == pytest.approx(0.01)


def test_a_released_profile_is_read_and_its_limits_are_named(simulate):
    result = simulate("--profile", str(PROFILE_V1), "--cache_tokens", "5000")
    assert result.exit_code == 0, result.output
    assert "Extrapolated: 1 of the prompts" in result.stdout
    assert "Counted as served: 1 of the prompts exceed" in result.stdout


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--profile", "missing.json"], "missing.json: cannot read the file"),
        (["--profile", "p.json"], "no profile has decode measurements"),
        (["--profile", "p.json"] * 3, "Give --profile once, or twice"),
        (["--profile", "p.json", "--decode_doubles_at", "8"], "cannot be used with --profile"),
    ],
)
def test_a_misused_profile_is_refused(simulate, flags, problem):
    saved("p.json", step=None)
    result = simulate(*flags)
    assert result.exit_code != 0
    assert problem in result.stderr
