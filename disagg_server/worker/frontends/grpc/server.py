"""Starts and stops the gRPC server."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

import grpc
import uvloop
from smg_grpc_proto import trtllm_service_pb2_grpc

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import host_port
from disagg_server.worker.engine import Engine
from disagg_server.worker.engines.load import Loaded
from disagg_server.worker.engines.remote_prefill import RemotePrefill
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.grpc.service import Service
from disagg_server.worker.frontends.http.prefill import HttpPrefill

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 2


def run_grpc(
    loaded: Loaded,
    sockets: Sequence[socket.socket],
    *,
    name: str,
    context: Address | None,
    on_ready: Callable[[], None],
) -> None:
    """Serve until SIGINT or SIGTERM. `sockets` are closed, and gRPC binds their addresses.

    `context` is the context worker for remote prefill, or None to prefill locally.
    """

    async def serve() -> None:
        stopping = asyncio.Event()
        async with _engine(loaded, name, context) as engine:
            service = Service(engine, loaded, name)
            async with aclosing(service), _serving(service, sockets, loaded.settings):
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, stopping.set)
                on_ready()
                await stopping.wait()

    uvloop.run(serve())


@asynccontextmanager
async def _engine(loaded: Loaded, name: str, context: Address | None) -> AsyncIterator[Engine]:
    async with loaded.running() as local:
        if context is None:
            yield local
            return
        log.info("Prompts are computed by %s", context.url)
        async with (
            aclosing(HttpPrefill(context, name)) as transport,
            aclosing(RemotePrefill(local, transport)) as engine,
        ):
            yield engine


@asynccontextmanager
async def _serving(
    service: Service, sockets: Sequence[socket.socket], settings: Settings
) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_options(settings.max_body_bytes))
    trtllm_service_pb2_grpc.add_TrtllmServiceServicer_to_server(service, server)
    try:
        for sock in sockets:
            address = host_port(sock)
            sock.close()  # it only reserved the port: grpc binds its own socket
            try:
                server.add_insecure_port(address)
            except RuntimeError as error:
                raise StartupError(f"cannot listen on {address}. Choose another port.") from error
        await server.start()
        yield
    finally:
        await server.stop(SHUTDOWN_SECONDS)


def _options(max_request_bytes: int) -> list[tuple[str, int]]:
    return [
        # By default a second server could bind the port too, and take half of the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", min(max_request_bytes, 2**31 - 1)),
        # Gateways ping idle connections, and by default grpc disconnects clients that do.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ]
