"""Warnings about a config that loads, but may not mean what its author thinks."""

from collections.abc import Iterator
from typing import Any

from disagg_server.config.errors import key_path
from disagg_server.config.models import Config, RouterArgs, Settings
from disagg_server.config.proxy import ProxySettings
from disagg_server.config.registries import DisaggCluster
from disagg_server.config.sections import SECTIONS, SectionKeys
from disagg_server.config.spelling import near_miss

# What TensorRT-LLM acts on and this version does not, with what happens in its place.
NO_EFFECT = {
    "--metrics-log-interval": "the counters are at /metrics",
    "disagg_coordinator_url": (
        "nothing is sent there. The processes of num_workers share one coordinator of their own, "
        "and separate proxies need none: set proxy.replicas"
    ),
    "conversation_affinity_header_for_subagents": "the header does not steer routing",
    "subagent_affinity_scope": "the header does not steer routing",
    "ctx_strip_message_history": "context workers get every message",
    "output_length_prediction": "no length is predicted",
}
ROUTER_ARGS_WITH_NO_EFFECT = {
    "load_weight": "the weight of load against a cache hit needs no tuning",
    "custom_tokenizer": "only a tokenizer.json is loaded",
    "use_harmony": "chats are rendered with the tokenizer's own template",
}

_TOP_LEVEL = (*Settings.model_fields, *SECTIONS)
_WORKER_ARGS = (
    "model",
    "served_model_name",
    "engine",
    "backend",
    "max_seq_len",
    "free_gpu_memory_fraction",
    "cache_transceiver_config",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    # The proxy has these too, but they are at home in a section.
    "allow_request_chat_template",
    "bounded_replay_on_generation",
    "disagg_cluster",
    "perf_metrics_max_requests",
    "perf_metrics_output_dir",
    "return_perf_metrics",
)
_IN_SECTION = (*SectionKeys.model_fields, *_WORKER_ARGS)
_SYNONYMS = {
    "host": "hostname",
    "context": "context_servers",
    "ctx_servers": "context_servers",
    "prefill_servers": "context_servers",
    "generation": "generation_servers",
    "gen_servers": "generation_servers",
    "decode_servers": "generation_servers",
    "type": "router.type",
}


def no_effect(name: str) -> str:
    return f"{name}: is accepted, but has no effect in this version: {NO_EFFECT[name]}."


def advise(data: dict[str, Any], config: Config) -> Iterator[str]:
    """Warnings for `data`, which has already been loaded as `config`."""
    yield from _stray_keys(data, (*_TOP_LEVEL, *_IN_SECTION))
    for name, section in zip(SECTIONS, (config.context, config.generation), strict=True):
        yield from _stray_keys(data.get(name) or {}, _IN_SECTION, name)
        for key, instead in ROUTER_ARGS_WITH_NO_EFFECT.items():
            if section.router.args.get(key):
                yield f"{name}.router.{key}: is accepted, but has no effect: {instead}."
    for key, field in Settings.model_fields.items():
        if key in NO_EFFECT and getattr(config, key) != field.default:
            yield no_effect(key)
    if config.disagg_cluster is not None:
        yield from advise_cluster(config.disagg_cluster)


def advise_cluster(cluster: DisaggCluster) -> Iterator[str]:
    if cluster.heartbeat_interval_sec >= cluster.inactive_timeout_sec:
        yield (
            "disagg_cluster.heartbeat_interval_sec: is not below inactive_timeout_sec, so "
            "TensorRT-LLM's workers send no heartbeat, and drop out. Make it half of that."
        )
    if cluster.record_auth_key:
        yield (
            "disagg_cluster.record_auth_key: is accepted, but has no effect: only the records of "
            "the metadata server (-m) are signed."
        )
    if cluster.user and not cluster.on_etcd:
        yield (
            "disagg_cluster.user: is accepted, but has no effect: the built-in store has no "
            "passwords, and answers the networks in proxy.store_networks."
        )


def _stray_keys(block: dict[str, Any], known: tuple[str, ...], *where: str) -> Iterator[str]:
    for key in block:
        if key not in known and (hint := _hint(key, known)):
            yield f"{key_path(*where, key)}: is taken as a worker argument. {hint}"

    router, router_keys = block.get("router"), ("type", *RouterArgs.model_fields)
    for key in router if isinstance(router, dict) else ():
        if key not in router_keys:
            meant = near_miss(str(key), router_keys)
            hint = f"Did you mean {meant}?" if meant else "No router has such an argument."
            yield f"{key_path(*where, 'router', key)}: is ignored. {hint}"


def _hint(key: str, known: tuple[str, ...]) -> str | None:
    if key in _TOP_LEVEL:
        return "The proxy reads it only at the top level: check its indentation."
    if key in ProxySettings.model_fields:
        return "The proxy reads it only under `proxy:`."
    meant = _SYNONYMS.get(key) or near_miss(key, known)
    return f"Did you mean {meant}?" if meant else None
