"""The handler of the two completion routes: parses the request, and gives it to the pipeline."""

from collections.abc import Awaitable, Collection

from msgspec.structs import replace
from starlette.types import Scope

from disagg_server.common.config.models import Config
from disagg_server.common.core.fields import Fields
from disagg_server.common.core.request import (
    MAX_PROMPTS,
    Request,
    check_chat_template,
    client_fields,
    read_fields,
    request_of,
)
from disagg_server.common.core.scanner import needs_scan
from disagg_server.proxy.http.access import CALLER, plugin_headers
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.models import dispatch
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.pipeline.downstream import Recipient
from disagg_server.proxy.routing.plugins import pick_headers
from disagg_server.proxy.tenants.rules import asking_for_usage


class Completions:
    """Makes the pipeline's requests, also for the APIs that are translated to chat."""

    def __init__(self, config: Config, header_names: Collection[str], models: ModelTable) -> None:
        """Routing plugins read `header_names`."""
        self._models = models
        self._header_names = header_names
        self._max_depth = config.proxy.max_json_depth
        self._max_prompts = max(config.proxy.max_handoffs, MAX_PROMPTS)
        routers = (config.context.router.type, config.generation.router.type)
        self._by_conversation = "conversation" in routers
        self._allows_template = config.allow_request_chat_template

    def complete(self, path: str, scope: Scope, body: bytes, client: Client) -> Awaitable[None]:
        """Not a coroutine, since each one above a wait costs CPU at every wake-up."""
        if needs_scan(body, self._max_depth):
            return self._scan_and_complete(path, scope, body, client)
        return self._complete(
            self.request(path, client_fields(body), len(body), scope), scope, client
        )

    async def _scan_and_complete(
        self, path: str, scope: Scope, body: bytes, client: Client
    ) -> None:
        fields = await read_fields(body, self._max_depth)
        await self._complete(self.request(path, fields, len(body), scope), scope, client)

    def _complete(self, request: Request, scope: Scope, client: Client) -> Awaitable[None]:
        if request.stream and not request.include_usage and client.record.answers is not None:
            request, client.record.hides_usage = asking_for_usage(request), True
        return dispatch.complete(self._models, request, client, scope["headers"])

    def run(self, request: Request, client: Recipient, scope: Scope) -> Awaitable[None]:
        return dispatch.complete(self._models, request, client, scope["headers"])

    def request(
        self, path: str, fields: Fields, size: int, scope: Scope, conversation: str | None = None
    ) -> Request:
        """`conversation` is the id to route by, if no header gives one."""
        headers = scope["headers"] if self._by_conversation else None
        request = request_of(path, fields, size, headers, self._max_prompts)
        if conversation and self._by_conversation and request.conversation is None:
            request = replace(request, conversation=conversation)
        if self._header_names:
            picked = pick_headers(self._header_names, plugin_headers(scope))
            request = replace(request, headers=picked)
        if not self._allows_template:
            check_chat_template(fields)
        if (caller := scope.get(CALLER)) is not None and (rules := caller.rules) is not None:
            if rules.models is not None:
                rules.check_model(self._models, request.model, fields)
            if (edited := rules.edited(fields)) is not fields:
                request = replace(request, fields=edited)
        return request
