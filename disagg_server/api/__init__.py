"""The public Python API. Every other module of the package may change in any release.

This module only re-exports, and nothing inside the package imports it.
"""

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import StartupError

__all__ = [
    "Config",
    "StartupError",
]
