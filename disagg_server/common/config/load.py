"""Loading a config: TensorRT-LLM's YAML, our `proxy:` block and the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

from pydantic import SecretStr

from disagg_server.common.config.config_warnings import advise, advise_cluster
from disagg_server.common.config.document import read_document
from disagg_server.common.config.errors import ConfigError, Model, validate
from disagg_server.common.config.fields import canonical_name
from disagg_server.common.config.models import SECTIONS, Config, ScheduleStyle, Settings
from disagg_server.common.config.placement import TOP_LEVEL
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.config.registries import DisaggCluster, MetadataServer
from disagg_server.common.config.routers import Router
from disagg_server.common.config.sections import AUTH_KEY, build_section, inherit, read_keys
from disagg_server.common.config.spelling import same_name, written_keys
from disagg_server.common.config.variables import expand
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE

__all__ = [
    "ConfigError",
    "Loaded",
    "load_config",
    "load_metadata_server",
    "override",
    "parse_config",
    "parse_worker_cluster",
]

API_KEYS_VARIABLE = "DISAGG_API_KEYS"


@dataclass(frozen=True)
class Loaded:
    """A valid config, and the warnings that loading it gave."""

    config: Config
    warnings: list[str]


def load_config(path: Path, environ: Mapping[str, str] = os.environ) -> Loaded:
    """Load a YAML file. Its errors and warnings start with its path."""
    try:
        loaded = parse_config(read_document(path), environ)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return Loaded(loaded.config, [f"{path}: {warning}" for warning in loaded.warnings])


def parse_config(data: dict[str, Any], environ: Mapping[str, str] = MappingProxyType({})) -> Loaded:
    """Load a config from a parsed YAML mapping, without changing `data`."""
    data, names = _read_names(data)
    settings, warnings = _read_settings(data, environ)
    sections = _read_sections(data, names, settings, environ)
    context, generation = (build_section(name, keys) for name, keys in sections.items())
    derived: dict[str, object] = {
        "context": context,
        "generation": generation,
        AUTH_KEY: _auth_key(settings, sections, environ),
        "proxy": _with_api_keys(settings.proxy, environ),
        "gen_only": environ.get("TRTLLM_DISAGG_BENCHMARK_GEN_ONLY") == "1",
    }
    if environ.get("TRTLLM_DISAGG_NO_RETRY") == "1":
        derived["max_retries"] = 0
    config = validate(Config, dict(settings) | derived)
    _check_routers(config)
    return Loaded(config, [*advise(data, names, config), *warnings])


def load_metadata_server(path: Path, environ: Mapping[str, str] = os.environ) -> MetadataServer:
    """Load the file that `-m` names."""
    try:
        data = read_document(path, needs="`server_type: etcd`")
        return validate(MetadataServer, expand(data, environ))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse_worker_cluster(
    block: dict[str, Any], cluster_uri: str | None, environ: Mapping[str, str] = os.environ
) -> tuple[DisaggCluster, list[str]]:
    """Load a worker's `disagg_cluster` and its warnings. `cluster_uri` overrides the file's."""
    data = expand(block, environ, "disagg_cluster")
    if cluster_uri is not None:
        data["cluster_uri"] = cluster_uri
    cluster = validate(DisaggCluster, data, "disagg_cluster")
    return cluster, list(advise_cluster(cluster))


def override(model: Model, **flags: object) -> Model:
    """A validated copy of `model`, in which each flag that is not None replaces its field."""
    written = {key: getattr(model, key) for key in model.model_fields_set}
    return validate(type(model), written | {k: v for k, v in flags.items() if v is not None})


def _check_routers(config: Config) -> None:
    if config.proxy.local_prefill:
        if config.conditional_disagg_config or config.proxy.overflow_prefills:
            raise ConfigError(
                "proxy.local_prefill: decides by itself what conditional_disagg_config and "
                "proxy.overflow_prefills would. Remove those."
            )
        for name, section in zip(SECTIONS, (config.context, config.generation), strict=True):
            if section.router.type != "kv_cache_aware":
                raise ConfigError(
                    "proxy.local_prefill: needs to know what all workers have cached. "
                    f"Set {name}.router.type to kv_cache_aware, or remove that router."
                )
    if config.conditional_disagg_config and config.generation.router.type != "kv_cache_aware":
        raise ConfigError(
            "conditional_disagg_config: needs to know what generation workers have cached. "
            "Set generation_servers.router.type to kv_cache_aware, or remove it."
        )
    if config.proxy.overflow_prefills and config.context.router.type != "kv_cache_aware":
        raise ConfigError(
            "proxy.overflow_prefills: needs to know how far behind the context workers are. "
            "Set context_servers.router.type to kv_cache_aware, or remove it."
        )


def _read_names(data: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Rename the keys of `data` to their standard names, and find the two sections' names.

    The sections keep the file's names, so that messages about them match the file.
    """
    try:
        written = written_keys(data, TOP_LEVEL)
    except ValueError as error:
        raise ConfigError(f"the file {error}.") from None
    renamed = {key if name in SECTIONS else name: data[key] for name, key in written.items()}
    return renamed, [written.get(name, name) for name in SECTIONS]


def _read_settings(data: dict[str, Any], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    # An empty mapping switches its feature off.
    own = {key: data[key] for key in Settings.model_fields if data.get(key) not in (None, {})}
    own = expand(own, environ)
    warnings = []
    style = canonical_name(own.get("schedule_style", "context_first"))
    if isinstance(style, str) and not same_name(style, get_args(ScheduleStyle)):
        # TensorRT-LLM loads such a file, so we must too.
        del own["schedule_style"]
        warnings.append(
            "schedule_style: is neither context_first nor generation_first, "
            "and acts as context_first."
        )
    return validate(Settings, own), warnings


def _read_sections(
    data: dict[str, Any], names: list[str], settings: Settings, environ: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    rest = {k: v for k, v in data.items() if k not in Settings.model_fields and k not in names}
    shared = read_keys(rest, environ)
    if "bounded_replay_on_generation" in settings.model_fields_set:
        shared["bounded_replay_on_generation"] = settings.bounded_replay_on_generation

    sections = {}
    for name in names:
        block = {} if data.get(name) is None else data[name]
        keys = sections[name] = inherit(name, read_keys(block, environ, name), shared)
        if settings.return_perf_metrics or settings.perf_metrics_output_dir:
            keys["return_perf_metrics"] = True
        if settings.proxy.local_prefill:
            keys.setdefault("router", Router(type="kv_cache_aware"))
        if settings.disagg_cluster and keys.get("urls"):
            keys.pop("num_instances", None)  # TensorRT-LLM does not compare them in a cluster
    return sections


def _with_api_keys(proxy: ProxySettings, environ: Mapping[str, str]) -> ProxySettings:
    if proxy.api_keys or API_KEYS_VARIABLE not in environ:
        return proxy
    # An empty variable is an error too: a secret that went missing must not open the proxy.
    try:
        return override(proxy, api_keys=environ[API_KEYS_VARIABLE])
    except ConfigError:
        raise ConfigError(
            f"the environment variable {API_KEYS_VARIABLE} must hold keys of printable ASCII with "
            "commas between them, and no empty one. Correct it, or unset it."
        ) from None


def _auth_key(
    settings: Settings, sections: dict[str, dict[str, Any]], environ: Mapping[str, str]
) -> SecretStr | None:
    key, source = settings.internal_request_auth_key, "the top level"
    for name, keys in sections.items():
        if key is None:
            key, source = keys.get(AUTH_KEY), name
        elif keys.get(AUTH_KEY, key) != key:
            raise ConfigError(
                f"{name}.{AUTH_KEY}: differs from the one in {source}. "
                "Set it once, at the top level."
            )
    if key is None and environ.get(AUTH_KEY_VARIABLE):
        return SecretStr(environ[AUTH_KEY_VARIABLE])
    return key
