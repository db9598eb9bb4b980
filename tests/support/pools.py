"""A router and its workers' health on a simulated clock, with no sockets."""

from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.health.worker_health import WorkerHealth
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.router import Router


class Pools:
    def __init__(self, context=3, generation=3, **proxy):
        urls = {
            "context": [f"http://p{number}:1" for number in range(context)],
            "generation": [f"http://d{number}:1" for number in range(generation)],
        }
        sections = {f"{role}_servers": {"urls": listed} for role, listed in urls.items()}
        config = parse_config(sections | {"proxy": proxy}, {}).config
        self.settings, self.clock = config.proxy, SimClock()
        pools = [make_pool(config, role, listed, self.clock) for role, listed in urls.items()]
        self.router = Router(config, *pools, self.clock)
        self.context, self.generation = (pool.workers for pool in pools)
        self.health = {}
        for pool in pools:
            for worker in pool.workers:
                health = self.health[worker] = WorkerHealth(worker.address, self.settings, id)
                health.roles[worker] = pool

    def advance(self, seconds):
        self.clock.run(self.clock.time() + seconds)
        return self.clock.time()
