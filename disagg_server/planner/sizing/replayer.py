"""One replay of the load, and how near its times are to the targets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.cluster import Scenario, prefill_section
from disagg_server.planner.simulator.replay import Simulator, Timeline, percentile
from disagg_server.planner.simulator.speeds import Speeds, WorkerModel
from disagg_server.planner.sizing.load import Load, Targets

# The roles are sized under these routers, with which every prompt goes to a context worker.
CONTEXT_ROUTER, GENERATION_ROUTER = "kv_cache_aware", "load_balancing"
RECOMMENDED = {"local_prefill": "auto"}  # in the `proxy` block
INSTANT = WorkerModel(math.inf, decode_tokens_per_second=math.inf, cache_tokens=0)


@dataclass(frozen=True)
class Latency:
    """TTFT and ITL in seconds, at the targets' percentile. 0 for a phase that was not replayed."""

    first_token: float
    inter_token: float
    reused: float = 0.0
    peak_batch_size: int = 0


@dataclass(frozen=True)
class Replayer:
    """Replays one load on any set of workers, and compares the latencies with the targets."""

    load: Load
    targets: Targets
    replaying: Callable[[str], object] = lambda subject: None

    def replay(
        self,
        subject: str,
        context: tuple[Speeds, int],
        generation: tuple[Speeds, int],
        speed: float = 1.0,
        proxy: Mapping[str, str] | None = None,
    ) -> Timeline:
        """A role is its workers' speeds and their number. With no context worker: aggregated.

        `proxy` is that block of the config, and takes the place of the routers.
        """
        self.replaying(subject)
        prefill: dict[str, object] = {"num_instances": context[1]}
        decode: dict[str, object] = {"num_instances": generation[1]}
        if proxy is None:
            prefill["router"] = "round_robin" if context[0] is INSTANT else CONTEXT_ROUTER
            decode["router"] = GENERATION_ROUTER
        sections = {"context_servers": prefill, "generation_servers": decode, "proxy": proxy}
        config = parse_config(sections).config
        scenario = Scenario(config, context[0], generation[0], prefill_section(config).router.name)
        load = self.load
        if load.loop is not None:
            simulator = Simulator(scenario, load.trace, loop=load.loop)
            return simulator.timeline(speed * (load.conversations or 1))
        simulator = Simulator(scenario, load.trace, load.prompts)
        return simulator.timeline(speed, inter_token=generation[0] is not INSTANT)

    def with_other_role(self, latency: Latency) -> "Replayer":
        """For replays of one role. In a closed loop, the other's time delays the next turn."""
        if self.load.loop is None:
            return self
        loop = self.load.loop._replace(
            first_token=latency.first_token, inter_token=latency.inter_token
        )
        return replace(self, load=replace(self.load, loop=loop))

    def latency(self, timeline: Timeline, handoff: float) -> Latency:
        counted = range(len(timeline.first_token)) if self.load.loop else self.load.counted
        inter = timeline.inter_token
        return Latency(
            self.at_percentile([timeline.first_token[n] for n in counted]) + handoff,
            self.at_percentile([inter[n] for n in counted if n in inter]),
            timeline.reused,
            timeline.peak_batch_size,
        )

    def at_percentile(self, values: Sequence[float]) -> float:
        return percentile(sorted(values), self.targets.percentile) if values else 0.0

    def target_ratio(self, latency: Latency) -> float:
        """The worse of TTFT and ITL, as a multiple of its target. Above 1, a target is missed."""
        targets = self.targets
        return max(
            latency.first_token / targets.first_token, latency.inter_token / targets.inter_token
        )
