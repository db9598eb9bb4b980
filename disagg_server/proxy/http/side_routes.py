"""Requests that any one worker can answer, such as /v1/models and /tokenize."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import httpx
from starlette.datastructures import QueryParams
from starlette.types import Scope

from disagg_server.common.config.models import Config
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.bounded import SMALL_BYTES
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode, value
from disagg_server.common.core.open_files import OUT_OF_FILES, ShortageLog
from disagg_server.common.core.reply import read_refusal
from disagg_server.common.core.request import check_chat_template, read_fields
from disagg_server.common.net.upstream.exchange import errno_of
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.http.access import plugin_headers, rules_of
from disagg_server.proxy.http.client import JSON, Client
from disagg_server.proxy.http.relayed_stream import note_usage, relay_stream
from disagg_server.proxy.models import dispatch
from disagg_server.proxy.models.names import Resolved
from disagg_server.proxy.models.pool import ModelPool
from disagg_server.proxy.models.revisions import choose_revision
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.routing.plugins import pick_headers
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.telemetry.record import RequestRecord

log = logging.getLogger(__name__)

_MAX_WORKERS_TRIED = 3
# These use no KV cache, and a worker may refuse a `cache_salt` on them.
_TOKENIZING_PATHS = frozenset(ProxySettings().relay_paths)
_Pools = list[Sequence[Worker]]  # context workers, then generation workers


class _Reply(NamedTuple):
    body: bytes
    content_type: bytes


class SideRoutes:
    """Relays such a request to a healthy worker of its model, or to another if that one fails."""

    def __init__(
        self,
        config: Config,
        models: ModelTable,
        header_names: Collection[str],
        http: httpx.AsyncClient,
        refusals: Refusals,
        redact: Callable[[ApiError], None],
    ) -> None:
        self._settings = config.proxy
        self._allows_template = config.allow_request_chat_template
        self._models = models
        self._header_names = header_names
        self._http = http
        self._refusals = refusals
        self._redact = redact
        self._forwarded = {name.encode() for name in config.proxy.forward_headers}
        self._turn = -1
        self._shortage = ShortageLog()

    async def relay(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        """GET `path` from a worker, or POST `body` to it."""
        is_post = scope["method"] == "POST"
        fields = await read_fields(body, self._settings.max_json_depth) if is_post else None
        if whole := await self._ask_any(path, fields, scope, client, streams=True):
            note_usage(client.record, whole.body)
            client.respond(200, whole.body, content_type=whole.content_type)

    async def ask(self, path: str, fields: Fields | None, scope: Scope, client: Client) -> bytes:
        """As `relay`, but return the reply. Without `fields`, the request is a GET."""
        whole = await self._ask_any(path, fields, scope, client, streams=False)
        assert whole is not None
        return whole.body

    def tokenize_path(self, fields: Fields, scope: Scope) -> str | None:
        """The route on which the workers of the request's model tokenize, if they have one."""
        return self._pool(_model(fields), fields, scope)[1].dialect.tokenize_path

    def _pool(self, name: str | None, fields: Fields, scope: Scope) -> tuple[Resolved, ModelPool]:
        if (rules := rules_of(scope)) is not None:
            rules.check_model(self._models, name, fields)
        found = dispatch.resolve(self._models, name, fields)
        pools = dispatch.serving_pools(self._models, found)
        return found, choose_revision(pools, self._models.settings.revision_weights, None)

    async def _ask_any(
        self, path: str, fields: Fields | None, scope: Scope, client: Client, *, streams: bool
    ) -> _Reply | None:
        """None if the reply was an event stream, and went to the client because it `streams`."""
        seconds = self._settings.request_timeout
        name = (
            _model(fields)
            if fields is not None
            else QueryParams(scope["query_string"]).get("model")
        )
        found, pool = self._pool(name, fields or {}, scope)
        client.record.model, client.record.revision = pool.id.model, pool.id.revision
        content, pools = None, [pool.router.context.usable, pool.router.generation.usable]
        if fields is not None:
            if not self._allows_template:
                check_chat_template(fields)
            if (rules := rules_of(scope)) is not None:
                fields = rules.edited(fields, salted=path not in _TOKENIZING_PATHS)
            content = encode(dispatch.for_workers(fields, found, pool))
            # The body has a client's text, as a completion's does, so the filters apply.
            headers = pick_headers(self._header_names, plugin_headers(scope))
            request = RoutingRequest(
                len(content), model=name, headers=headers, required_model=found.required
            )
            pools = _eligible(pool.router, request)
        record, own_lines = client.record, client.record.reply_lines
        try:
            async with asyncio.timeout(seconds) as deadline:
                for url in self._candidates(pools):
                    try:
                        async with self._send(url + path, content, record) as got:
                            record.reply_lines = own_lines + record.pick_returned(got.headers)
                            if not (streams and _is_event_stream(got)):
                                return await self._read(got)
                            await relay_stream(got, client, self._settings, deadline)
                            return None
                    except httpx.HTTPError as error:
                        self._note_failure(error, url, path)
        except TimeoutError:
            raise ApiError(504, f"No worker answered for {seconds:g} s.", code="timeout") from None
        raise ApiError(503, "No worker could be reached.", code="worker_unreachable")

    def _send(
        self, url: str, content: bytes | None, record: RequestRecord
    ) -> AbstractAsyncContextManager[httpx.Response]:
        headers = {b"accept-encoding": b"identity"}  # or a small reply could unpack to any size
        headers[b"x-request-id"] = record.id
        headers.update(each for each in record.passed_on if each[0] in self._forwarded)
        if content is not None:
            headers[b"content-type"] = JSON
        method = "GET" if content is None else "POST"
        return self._http.stream(method, url, content=content, headers=headers)

    async def _read(self, got: httpx.Response) -> _Reply:
        reply = bytearray()
        async for piece in got.aiter_raw():
            reply += piece
            if len(reply) > self._settings.max_reply_bytes:
                problem = "The worker's reply is larger than proxy.max_reply_bytes."
                raise ApiError(502, problem, code="reply_too_large")
        if got.status_code != 200:
            error = read_refusal(got.status_code, bytes(reply))
            self._redact(error)
            raise error
        return _Reply(bytes(reply), got.headers.get("content-type", JSON.decode()).encode())

    def _note_failure(self, error: httpx.HTTPError, url: str, path: str) -> None:
        """Raises `ApiError` if no other worker would do better."""
        if errno_of(self._shortage.cause_of(error)) in OUT_OF_FILES:
            raise self._refusals.out_of_files() from None
        # Its text may quote what the worker sent, and so a prompt.
        log.warning("The worker %s failed a request for %s: %s", url, path, type(error).__name__)

    def _candidates(self, pools: _Pools) -> list[str]:
        """Round robin, with context workers first, since they tokenize the real prompts."""
        self._turn += 1
        return [
            workers[(self._turn + i) % len(workers)].address.url
            for workers in pools
            for i in range(min(len(workers), _MAX_WORKERS_TRIED))
        ]


def _model(fields: Fields) -> str | None:
    name = value(fields, "model") if len(fields.get("model", b"")) <= SMALL_BYTES else None
    return name if isinstance(name, str) else None


def _eligible(router: Router, request: RoutingRequest) -> _Pools:
    """The workers that may have the request. Raises a 503 if the filters refuse it."""
    router.check_filters(request)
    return [router.context.eligible(request), router.generation.eligible(request)]


def _is_event_stream(reply: httpx.Response) -> bool:
    content_type: str = reply.headers.get("content-type", "")
    return reply.status_code == 200 and content_type.startswith("text/event-stream")
