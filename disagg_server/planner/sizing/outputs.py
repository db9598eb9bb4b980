"""A plan as a proxy config and as a manifest."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.manifest import Manifest, Parallelism
from disagg_server.planner.profile.launch import kept_args
from disagg_server.planner.profile.model import EMBEDDED_ENGINES, PHASES, Profile, WorkerFacts
from disagg_server.planner.sizing import summary
from disagg_server.planner.sizing.fit import sim_settings
from disagg_server.planner.sizing.replayer import CONTEXT_ROUTER, GENERATION_ROUTER, RECOMMENDED
from disagg_server.planner.sizing.search import Plan

SIGNATURE = "Written by `disagg-server plan`."

_SECTIONS = {
    "prefill": ("context_servers", CONTEXT_ROUTER),
    "decode": ("generation_servers", GENERATION_ROUTER),
}


def proxy_config(plan: Plan) -> str:
    sections: dict[str, Any] = {}
    for phase, role in plan.roles.items():
        name, router = _SECTIONS[phase]
        routing = {} if plan.uses_auto else {"router": {"type": router}}
        sections[name] = {"num_instances": role.count} | routing | _worker_args(role.curves.profile)
    if plan.uses_auto:
        sections["proxy"] = RECOMMENDED
    workers = [role.curves.worker for role in plan.roles.values()]
    return _config_text(sections, [*summary.question(plan), summary.headline(plan)], workers)


def aggregated_config(plan: Plan) -> str:
    option = plan.aggregated
    assert option is not None
    sections = {
        "context_servers": {"num_instances": 0},
        "generation_servers": {"num_instances": option.count} | _worker_args(option.curves.profile),
        "proxy": RECOMMENDED,
    }
    comments = [*summary.question(plan), summary.aggregated(plan)]
    return _config_text(sections, comments, [option.curves.worker])


def _config_text(
    sections: Mapping[str, Any], about: list[str], workers: Sequence[WorkerFacts]
) -> str:
    comments = [SIGNATURE, *about]
    if not all(each.launch or each.engine in EMBEDDED_ENGINES for each in workers):
        comments.append("Start the workers, then list them under each section's `urls`.")
    elif any(each.engine not in EMBEDDED_ENGINES for each in workers):
        comments.append("Only sizes are here. Copy the other arguments from the profiled config.")
    body = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
    return "".join(f"# {line}\n" for line in comments) + body


def _worker_args(profile: Profile) -> dict[str, Any]:
    worker = profile.worker
    if worker.launch is not None:
        model = {"model": worker.launch.model} if worker.launch.model else {}
        args = model | kept_args(worker.launch.args)
        if worker.model != worker.launch.model:
            args["served_model_name"] = worker.model
    elif worker.engine in EMBEDDED_ENGINES:
        args = {
            "served_model_name" if worker.engine == "sim" else "model": worker.model,
            "max_batch_size": worker.max_batch_size,
            "max_seq_len": worker.context_limit,
            "kv_cache_config": worker.kv_tokens and {"max_tokens": worker.kv_tokens},
            "sim": sim_settings(profile) if worker.engine == "sim" else None,
        }
    elif worker.parallelism == "mixed":
        return {}
    else:
        experts = worker.parallelism != "tp"
        return {"tensor_parallel_size": worker.gpus} | {
            key: value
            for key, value in (
                ("moe_expert_parallel_size", experts and worker.gpus),
                ("enable_attention_dp", worker.parallelism == "dep"),
            )
            if value
        }
    if worker.engine == "sim" and "model" in args:
        # A simulated model is only a name. Given as `model`, the router would load its tokenizer.
        args["served_model_name"] = worker.model
        del args["model"]
    return {k: v for k, v in ({"engine": worker.engine} | args).items() if v is not None}


def check_roles(manifest: Manifest, name: str) -> None:
    roles = {worker.role for worker in manifest.info().workers}
    if missing := [phase for phase in PHASES if phase not in roles]:
        raise StartupError(f"{name}: has no {missing[0]} worker. Give a disaggregated deployment.")


def sized_manifest(plan: Plan, manifest: Manifest, gpus_per_node: int | None) -> Manifest:
    for phase, role in plan.roles.items():
        worker = role.curves.worker
        if worker.parallelism != "mixed":
            layout = Parallelism(worker.parallelism, worker.gpus)
            manifest = manifest.with_parallelism(layout, role=phase, gpus_per_node=gpus_per_node)
        manifest = manifest.with_replicas(role.count, role=phase)
    return manifest


def mismatches(plan: Plan, manifest: Manifest) -> list[str]:
    """Where the sized manifest would not start the workers that were measured."""
    info, found = manifest.info(), []
    for phase, role in plan.roles.items():
        name, worker = role.curves.name, role.curves.worker
        for deployed, measured in ((info.model, worker.model), (info.backend, worker.engine)):
            if deployed and measured and deployed != measured:
                found.append(f"The manifest runs {deployed}, but {name} measured {measured}.")
        if worker.parallelism == "mixed":
            found.append(
                f"The manifest's {phase} workers keep their parallelism, since that of {name} is "
                "mixed. Check that it is the same."
            )
    return list(dict.fromkeys(found))
