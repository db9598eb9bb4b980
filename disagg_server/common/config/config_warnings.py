"""Warnings about a config that loads, but may not mean what its author thinks."""

from collections.abc import Iterator, Sequence
from typing import Any

from disagg_server.common.config.models import Config, Settings
from disagg_server.common.config.registries import DisaggCluster
from disagg_server.common.config.routers import ROUTER_TYPES
from disagg_server.common.config.stray_keys import stray_key_warnings

# Settings of TensorRT-LLM's that we accept and ignore, each with what happens instead.
NO_EFFECT = {
    "--metrics-log-interval": "the counters are at /metrics",
    "disagg_coordinator_url": (
        "nothing is sent there. The processes of num_workers share one coordinator of their own, "
        "and separate proxies cooperate through proxy.shared_state"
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


def no_effect(name: str) -> str:
    return f"{name}: is accepted, but has no effect in this version: {NO_EFFECT[name]}."


def advise(data: dict[str, Any], sections: Sequence[str], config: Config) -> Iterator[str]:
    """Warnings for `data`, which loaded as `config`. `sections` has its two section names."""
    yield from stray_key_warnings(data, sections, config)
    for name, section in zip(sections, (config.context, config.generation), strict=True):
        for key, instead in ROUTER_ARGS_WITH_NO_EFFECT.items():
            if section.router.args.get(key):
                yield f"{name}.router.{key}: is accepted, but has no effect: {instead}."
        if section.router.scorer_args and section.router.type in ROUTER_TYPES:
            yield f"{name}.router.args: is ignored. A built-in router's arguments go beside type."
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
