"""The HTTP clients with which a process reaches its workers."""

import httpx

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.net.upstream.exchange import IDLE_SECONDS, Transport
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.common.net.upstream.plain import HttpxTransport
from disagg_server.common.net.upstream.tls import worker_tls


class WorkerClients:
    """`transport` for requests, `probes` for describing workers, and `http` for the rest.

    All have the same key and TLS trust.
    """

    def __init__(self, settings: ProxySettings) -> None:
        tls, key = worker_tls(settings.worker_ca_file), settings.worker_api_key
        self.key = key.get_secret_value() if key else None
        headers = ((b"authorization", f"Bearer {self.key}".encode()),) if self.key else ()
        # Workers are never reached through an HTTP_PROXY.
        self.http = httpx.AsyncClient(
            verify=tls,
            headers=headers,
            trust_env=False,
            timeout=httpx.Timeout(settings.request_timeout, connect=settings.connect_timeout),
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=8, keepalive_expiry=IDLE_SECONDS
            ),
        )
        kind = FastTransport if settings.transport == "fast" else HttpxTransport
        self.transport: Transport = kind(tls, headers, settings.max_reply_bytes)
        # Not `http`, which takes seconds of CPU to ask a thousand workers at once. Its connections
        # stay out of the request path's pools, and do not count towards their limit.
        self.probes: Transport = kind(tls, headers, settings.max_reply_bytes)

    async def close(self) -> None:
        await self.transport.close()
        await self.probes.close()
        await self.http.aclose()
