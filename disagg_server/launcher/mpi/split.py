"""Which ranks make up which worker, by TensorRT-LLM's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.plan import WorkerPlan, plan_workers


@dataclass(frozen=True)
class Instance:
    """One worker of the config, and the MPI ranks that run it."""

    plan: WorkerPlan
    # Position in the context urls, then the generation urls; the colour for MPI_Comm_split.
    index: int
    ranks: range  # the first is its leader


def split_world(config: Config, engine: str | None) -> list[Instance]:
    """Give each address the next consecutive ranks. An address in both sections counts once."""
    # A generation-only benchmark still starts the context workers that its config lists.
    config = config.model_copy(update={"gen_only": config.gen_only and not config.context.urls})
    plans = plan_workers(config, engine)
    _check(plans)
    urls: list[str | None] = [*config.context.urls, *config.generation.urls]
    instances, start = [], 0
    for plan in plans:
        instances.append(Instance(plan, urls.index(plan.url), range(start, start + plan.ranks)))
        start += plan.ranks
    return instances


def _check(plans: Sequence[WorkerPlan]) -> None:
    for plan in plans:
        if plan.url is None:
            raise StartupError(
                f"{plan.roles[0]}_servers.urls: is missing. Under MPI each instance needs an "
                "address, such as node-1:8001, where its leader listens and the proxy finds it."
            )
        if plan.url.startswith("https:"):
            raise StartupError(f"{plan.url}: the workers that MPI starts have no TLS. Use http.")
    engines = sorted({plan.engine for plan in plans})
    if len(engines) > 1:
        raise StartupError(
            f"the sections have different engines, {' and '.join(engines)}, which cannot share "
            "KV cache. Set engine once, at the top level."
        )


def instance_of(rank: int, world_size: int, instances: Sequence[Instance]) -> Instance:
    needed = instances[-1].ranks.stop
    if world_size != needed:
        shares = ", ".join(f"{len(each.ranks)} for {each.plan.name}" for each in instances)
        raise StartupError(
            f"the MPI world size is {world_size}, but the config needs {needed} ({shares}). "
            f"Start it with `mpirun -n {needed}` or `srun -n {needed}`."
        )
    return next(each for each in instances if rank in each.ranks)
