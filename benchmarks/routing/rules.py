"""The rules that are compared on agent conversations, and the closed loop that they all face."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.outcome import Json
from benchmarks.routing.worker import gpu_worker
from disagg_server.common.config.load import parse_config
from disagg_server.common.config.models import Config
from disagg_server.planner.simulator.capacity import Targets
from disagg_server.planner.simulator.closed_loop import ClosedLoop
from disagg_server.planner.simulator.cluster import BASELINES, Scenario
from disagg_server.planner.simulator.replay import Outcome, Simulator, percentile
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace

AUTO, AUTO_SGLANG, CONDITIONAL = "auto", "auto, on SGLang", "conditional"
WORKERS = 14
COLUMNS = "Reused | TTFT p50, p90, p99 (s) | ITL p90 (ms) |"
TARGETS = Targets(first_token=5, inter_token=0.025, first_token_p99=20)

_MAX_THINK_TIME, _BLOCK_TOKENS = 60, 1024
_WARM_UP, _DURATION = 900, 700

# The values that tuning tries for each rule's settings.
CHOICES: Mapping[str, Mapping[str, Sequence[float]]] = {
    "smetric": {"target_scale": (0.5, 1, 2, 3, 6), "hit_share": (0.25, 0.5, 0.8)},
    "llm_d": {"affinity_threshold": (0.3, 0.5, 0.8), "max_penalty_seconds": (6, 18, 36, 72, 144)},
    "thunder_agent": {
        "overcommit": (1, 1.15, 1.3, 1.6, 2),
        "max_wait_seconds": (0, 5, 10, 1800),
        "idle_seconds": (20, 40, 61),
    },
}


def conversations(recorded: Trace) -> Trace:
    """With short pauses and long blocks, which replay sooner."""
    return recorded.with_max_think_time(_MAX_THINK_TIME).coarsened(_BLOCK_TOKENS)


def half_of(trace: Trace, *, first: bool) -> Trace:
    count = len(trace.conversations())
    return trace.whole_conversations(*((0, count // 2) if first else (count // 2, count)))


def cells(outcome: Outcome) -> str:
    """Of a table, under `COLUMNS`."""
    p90, p99 = (percentile(outcome.first_token, at) for at in (90, 99))
    p50, gap = percentile(outcome.first_token, 50), 1000 * percentile(outcome.inter_token, 90)
    return f"{outcome.reused:.1%} | {p50:.2f}, {p90:.2f}, {p99:.1f} | {gap:.1f} |"


class Rule(NamedTuple):
    """With no context workers, every worker does both phases."""

    name: str
    context_workers: int
    settings: Mapping[str, float] = {}

    @property
    def split(self) -> str:
        return f"{self.context_workers} + {WORKERS - self.context_workers}"

    def config(self) -> Config:
        decode: Json = {"type": "load_balancing", "use_tokens": True}
        if self.name in (AUTO, AUTO_SGLANG, CONDITIONAL):
            decode = {"type": "kv_cache_aware"}
        sections: Json = {
            "context_servers": {"num_instances": self.context_workers, "router": "kv_cache_aware"},
            "generation_servers": {
                "num_instances": WORKERS - self.context_workers,
                "router": decode,
            },
        }
        if self.name in (AUTO, AUTO_SGLANG):
            sections["proxy"] = {"local_prefill": "auto"} | (
                {"dialect": "sglang"} if self.name == AUTO_SGLANG else {}
            )
        elif self.name == CONDITIONAL:
            sections["conditional_disagg_config"] = dict(self.settings)
        return parse_config(sections).config

    def scenario(self, **speeds: Any) -> Scenario[Speeds]:
        scenario = Scenario.of(self.config(), **speeds)
        if self.name not in BASELINES:
            return scenario
        return replace(scenario.with_policy(self.name), baseline_args=self.settings)

    def simulator(self, trace: Trace, cache_tokens: int, conversations: int) -> Simulator:
        scenario = self.scenario(profiles=[gpu_worker()], cache_tokens=cache_tokens)
        return Simulator(scenario, trace, loop=ClosedLoop(conversations, 1, _WARM_UP, _DURATION))
