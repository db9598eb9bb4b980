"""Requests that any one worker can answer, such as /v1/models and /tokenize."""

import logging

import httpx
from starlette.responses import Response

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import encode
from disagg_server.core.reply import read_refusal
from disagg_server.core.request import check_chat_template, client_fields
from disagg_server.proxy.cluster import Cluster

log = logging.getLogger(__name__)

_MAX_WORKERS_TRIED = 3


class SideRoutes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turn = -1

    async def relay(self, path: str, body: bytes | None = None) -> Response:
        """GET `path` from a worker, or POST `body` to it."""
        cluster = self._cluster
        cluster.service()
        if body is not None:
            fields = client_fields(body)
            if not cluster.config.allow_request_chat_template:
                check_chat_template(fields)
            body = encode(fields)

        for url in self._candidates():
            try:
                reply = await cluster.http.request(
                    "GET" if body is None else "POST",
                    url + path,
                    content=body,
                    headers={} if body is None else {"content-type": "application/json"},
                )
            except httpx.HTTPError as error:
                log.warning("The worker %s failed a request for %s: %r", url, path, error)
                continue
            if reply.status_code != 200:
                raise read_refusal(reply.status_code, reply.content)
            return Response(reply.content, media_type=reply.headers.get("content-type"))
        raise ApiError(503, "No worker could be reached.", code="worker_unreachable")

    def _candidates(self) -> list[str]:
        """Context workers first, in turn: it is their tokenisation that a prompt gets."""
        self._turn += 1
        return [
            pool.workers[(self._turn + i) % len(pool.workers)].address.url
            for pool in (self._cluster.context, self._cluster.generation)
            for i in range(min(len(pool.workers), _MAX_WORKERS_TRIED))
        ]
