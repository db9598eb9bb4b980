"""Which settings a running proxy takes from its config file again, and which need a restart."""

from disagg_server.common.config.models import Config
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import StartupError

_SECTION_KEYS = ("urls", "labels", "num_instances")
_PROXY_KEYS = (
    *("model_aliases", "revision_weights"),
    *("api_keys", "tenants", "monitor_key", "gateway_key", "tenant_header"),
    *("max_concurrent_requests", "max_queued_requests", "queue_timeout"),
    *("max_body_bytes", "max_buffered_bytes"),
)
# A reload can change each group, but cannot switch its first key on or off.
_WHILE_SET = (("admin_key",), ("tls_cert_file", "tls_key_file"))


def reloaded(running: Config, new: Config) -> Config:
    """`running`, with all that may change taken from `new`. Raises `StartupError`."""
    proxy_keys = _proxy_keys(running.proxy, new.proxy)
    parts = {"context": _SECTION_KEYS, "generation": _SECTION_KEYS, "proxy": proxy_keys}
    config = running.model_copy(
        update={
            part: getattr(running, part).model_copy(
                update={key: getattr(getattr(new, part), key) for key in keys}
            )
            for part, keys in parts.items()
        }
    )
    if config.aggregated != running.aggregated:
        raise StartupError("a change to or from aggregated serving needs a restart.")
    if _opens(running.proxy, config.proxy):
        raise StartupError(
            "it would let requests in without a key. To revoke the last key, put another in its "
            "place. To open the proxy, restart it."
        )
    return config


def needing_restart(running: Config, new: Config) -> list[str]:
    """The keys that differ between the two, other than those that `reloaded` takes."""
    taken = _proxy_keys(running.proxy, new.proxy)
    old, wanted = _fixed_settings(running, taken), _fixed_settings(new, taken)
    return [key for key in wanted if wanted[key] != old[key]]


def _proxy_keys(running: ProxySettings, new: ProxySettings) -> tuple[str, ...]:
    groups = (keys for keys in _WHILE_SET if getattr(running, keys[0]) and getattr(new, keys[0]))
    return sum(groups, _PROXY_KEYS)


def _opens(running: ProxySettings, new: ProxySettings) -> bool:
    if new.needs_key:
        return False
    return running.needs_key or (running.monitor_key is not None and new.monitor_key is None)


def _fixed_settings(config: Config, proxy_keys: tuple[str, ...]) -> dict[str, object]:
    return {
        **{key: item for key, item in config if key not in ("context", "generation", "proxy")},
        **{f"proxy.{key}": item for key, item in config.proxy if key not in proxy_keys},
        "context_servers.router": config.context.router,
        "generation_servers.router": config.generation.router,
    }
