"""Which settings a running proxy takes from its config file again, and which need a restart."""

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError

_SECTION_KEYS = ("urls", "labels", "num_instances")
_PROXY_KEYS = ("model_aliases", "revision_weights")


def reloaded(running: Config, new: Config) -> Config:
    """`running`, with all that may change taken from `new`. Raises `StartupError`."""
    parts = {"context": _SECTION_KEYS, "generation": _SECTION_KEYS, "proxy": _PROXY_KEYS}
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
    return config


def needing_restart(running: Config, new: Config) -> list[str]:
    """The keys that differ between the two, other than those that `reloaded` takes."""
    old, wanted = _fixed_settings(running), _fixed_settings(new)
    return [key for key in wanted if wanted[key] != old[key]]


def _fixed_settings(config: Config) -> dict[str, object]:
    return {
        **{key: item for key, item in config if key not in ("context", "generation", "proxy")},
        **{f"proxy.{key}": item for key, item in config.proxy if key not in _PROXY_KEYS},
        "context_servers.router": config.context.router,
        "generation_servers.router": config.generation.router,
    }
