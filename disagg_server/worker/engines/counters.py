"""The token counts that every engine in this process reports at /stats."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Totals since the worker started, and the requests that it has now."""

    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    prompt_tokens_received: int = 0
    tokens_generated: int = 0
    requests_active: int = 0
