"""The two completion routes, as bare ASGI: FastAPI's own work would cost more than all of ours."""

from collections.abc import Awaitable

from starlette.types import Scope

from disagg_server.common.core.request import MAX_PROMPTS, check_chat_template, parse_request
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.http.client import Client


class Completions:
    def __init__(self, cluster: ProxyApp) -> None:
        self._cluster = cluster
        self._max_depth = cluster.config.proxy.max_json_depth
        self._max_prompts = max(cluster.config.proxy.max_handoffs, MAX_PROMPTS)

    def complete(self, path: str, scope: Scope, body: bytes, client: Client) -> Awaitable[None]:
        cluster = self._cluster
        service = cluster.service()
        headers = scope["headers"] if cluster.by_conversation else None
        request = parse_request(path, body, headers, self._max_depth, self._max_prompts)
        if not cluster.config.allow_request_chat_template:
            check_chat_template(request.fields)
        return service.complete(request, client)
