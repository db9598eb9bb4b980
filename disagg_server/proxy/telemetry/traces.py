"""Optional tracing. OpenTelemetry is imported only if traces are configured."""

import logging
from typing import TYPE_CHECKING

from disagg_server.common.core.extras import install_line

if TYPE_CHECKING:
    from disagg_server.proxy.telemetry.spans import Tracer

log = logging.getLogger(__name__)


def make_tracer(endpoint: str) -> "Tracer | None":
    try:
        from disagg_server.proxy.telemetry.spans import Tracer

        return Tracer(endpoint)
    except ImportError as error:
        log.warning(
            "otlp_config: no traces are sent, for want of %s. Run %s.",
            error.name,
            install_line("otlp"),
        )
        return None
