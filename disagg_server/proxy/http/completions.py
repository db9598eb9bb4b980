"""The handler of the two completion routes: parses the request, and gives it to the pipeline."""

from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace
from starlette.types import Scope

from disagg_server.common.config.models import Config
from disagg_server.common.core.request import MAX_PROMPTS, check_chat_template, parse_request
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.handler import Handler
from disagg_server.proxy.pipeline.pipeline import RequestPipeline
from disagg_server.proxy.routing.plugins import pick_headers


def completion_handler(
    config: Config, header_names: Collection[str], ready_pipeline: Callable[[], RequestPipeline]
) -> Handler:
    """Routing plugins read `header_names`. `ready_pipeline` raises a 503 while not ready."""
    max_depth = config.proxy.max_json_depth
    max_prompts = max(config.proxy.max_handoffs, MAX_PROMPTS)
    by_conversation = "conversation" in (config.context.router.type, config.generation.router.type)
    allows_template = config.allow_request_chat_template

    def complete(path: str, scope: Scope, body: bytes, client: Client) -> Awaitable[None]:
        pipeline = ready_pipeline()
        headers = scope["headers"] if by_conversation else None
        request = parse_request(path, body, headers, max_depth, max_prompts)
        if header_names:
            request = replace(request, headers=pick_headers(header_names, scope["headers"]))
        if not allows_template:
            check_chat_template(request.fields)
        return pipeline.complete(request, client)

    return complete
