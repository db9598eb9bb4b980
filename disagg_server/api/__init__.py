"""The public Python API. Every other module of the package may change in any release.

This module only re-exports, and nothing inside the package imports it.
"""

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError
from disagg_server.proxy.embedded import Proxy, config_from_dict
from disagg_server.proxy.routing.interfaces import Filter, RequestView, Scorer, WorkerView

__all__ = [
    "Config",
    "ConfigError",
    "Filter",
    "Proxy",
    "RequestView",
    "Scorer",
    "StartupError",
    "WorkerView",
    "config_from_dict",
]
