"""Which workers a config asks for, and whether this machine can run them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from disagg_server.common.config.models import Config, Section
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import listen
from disagg_server.worker.engines.flags import ENGINES, default_engine, overlay
from disagg_server.worker.engines.trtllm.arguments import needed_for_handoffs

DEFAULT_CONFIG = Path(__file__).with_name("default.yaml")
_RANK_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


@dataclass(frozen=True)
class WorkerPlan:
    """What the launcher needs to start one worker process."""

    name: str
    roles: tuple[str, ...]
    url: str | None  # None: it listens on a free port of the loopback interface
    engine: str
    model: str | None
    served_model_name: str | None
    args: dict[str, Any]

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url or "")
        return parts.hostname or "127.0.0.1", parts.port or 0

    @property
    def ranks(self) -> int:
        """The number of its model-parallel ranks. With the trtllm engine, each takes a GPU."""
        return math.prod(self.args.get(factor) or 1 for factor in _RANK_FACTORS)


def plan_workers(config: Config, engine: str | None = None, **args: str | None) -> list[WorkerPlan]:
    """One plan for each process. `engine` and the worker arguments `args` override the config's."""
    flags = {key: value for key, value in {"engine": engine, **args}.items() if value}
    context = [] if config.gen_only else list(_plan_section("context", config, flags))
    generation = list(_plan_section("generation", config, flags))
    if not generation or not (context or config.gen_only or config.context_is_optional):
        role = "context" if generation else "generation"
        raise StartupError(
            f"{role}_servers.num_instances: is 0, so no request could be served. Make it 1 or more."
        )

    if config.disagg_cluster is not None:
        least = config.disagg_cluster.minimal_instances
        _check_enough("generation_servers", len(generation), least.generation_servers)
        if not (config.gen_only or config.context_is_optional):
            _check_enough("context_servers", len(context), least.context_servers)

    plans = list(context)
    positions = {plan.url: index for index, plan in enumerate(context) if plan.url}
    for plan in generation:
        if plan.url in positions:
            index = positions[plan.url]
            plans[index] = _mixed(f"mixed-{index}", plans[index], plan)
        else:
            plans.append(plan)
    return plans


def _check_enough(section: str, started: int, needed: int) -> None:
    if started < needed:
        raise StartupError(
            f"disagg_cluster.minimal_instances.{section}: is {needed}, but `up` would start "
            f"{started}, so the proxy would not be ready. Raise {section}.num_instances."
        )


def _plan_section(role: str, config: Config, flags: dict[str, str]) -> Iterator[WorkerPlan]:
    section: Section = getattr(config, role)
    args = {**section.worker_args, **flags}
    # `up` lists its workers itself. They must not also join some other proxy's cluster.
    args.pop("disagg_cluster", None)
    if config.allow_request_chat_template:
        args.setdefault("allow_request_chat_template", True)  # or the workers would refuse them
    configured, model, served_name = (
        None if (value := args.pop(key, None)) is None else str(value)
        for key in ("engine", "model", "served_model_name")
    )
    engine = (configured or default_engine()).lower()
    if engine not in ENGINES:
        raise StartupError(f"{role}_servers.engine: must be one of {', '.join(ENGINES)}.")
    urls: Sequence[str | None] = section.urls or [None] * section.num_instances
    for index, url in enumerate(urls):
        yield WorkerPlan(f"{role}-{index}", (role,), url, engine, model, served_name, args)


def _mixed(name: str, context: WorkerPlan, generation: WorkerPlan) -> WorkerPlan:
    first, second = (
        replace(plan, name=name, roles=("context", "generation")) for plan in (context, generation)
    )
    if first != second:
        raise StartupError(
            f"{context.url} is in both sections, so it is one worker, but the sections' worker "
            "arguments differ. Make them equal, or give each role its own port."
        )
    return first


def serve_args(plan: WorkerPlan, folder: Path, log_level: str) -> list[str]:
    """The worker's command line. It reports its address to the file of its name in `folder`."""
    host, port = plan.address
    args = ["serve", "--engine", plan.engine, "--host", host, "--port", str(port)]
    args += ["--report_addr", str(folder / plan.name), "--log_level", log_level]
    if len(plan.roles) == 1:
        args += ["--server_role", *plan.roles]
    if plan.served_model_name:
        args += ["--served_model_name", plan.served_model_name]
    settings = plan.args
    if plan.engine == "trtllm":
        settings = overlay(needed_for_handoffs(prefills="context" in plan.roles), settings)
    if settings:
        file = folder / f"{plan.name}.yaml"
        file.write_text(yaml.safe_dump(settings), encoding="utf-8")
        args += ["--config", str(file)]
    return [*args, "--", plan.model] if plan.model else args


def check_addresses(config: Config, plans: Sequence[WorkerPlan]) -> None:
    """Fail now, and not after a model's download, if some process will not be able to listen."""
    for plan in plans:
        if plan.url and plan.url.startswith("https:"):
            raise StartupError(f"{plan.url}: the workers that `up` starts have no TLS. Use http.")
        if plan.url and urlsplit(plan.url).path:
            raise StartupError(f"{plan.url}: the workers that `up` starts have no path prefix.")
        # Port 0 is free on every address that this machine has.
        if plan.url and not is_free(plan.address[0], 0):
            raise StartupError(
                f"{plan.url} is not on this machine, so `up` cannot start it. Remove urls, or "
                "start the workers yourself and run `disagg-server disaggregated`."
            )
    addresses = {plan.name: plan.address for plan in plans if plan.url}
    addresses["the proxy"] = config.hostname, config.port
    # All are held together, which also finds two processes that want the same port.
    with contextlib.ExitStack() as held:
        for name, address in addresses.items():
            try:
                for sock in listen(*address):
                    held.enter_context(sock)
            except StartupError as error:
                raise StartupError(f"{name} {error}") from error


def is_free(host: str, port: int) -> bool:
    try:
        for sock in listen(host, port):
            sock.close()
    except StartupError:
        return False
    return True
