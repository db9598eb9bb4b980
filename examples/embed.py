"""Serve the proxy from your own FastAPI application, under /llm.

Start two simulated workers, and then this file:

    disagg-server serve --engine sim --port 8001 &
    disagg-server serve --engine sim --port 8002 &
    python examples/embed.py --prefill localhost:8001 --decode localhost:8002
    curl localhost:8000/llm/v1/completions -d '{"model": "sim", "prompt": "Hello"}'
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from disagg_server.api import Proxy, config_from_dict


def create_app(proxy: Proxy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with proxy:
            await proxy.wait_ready()  # without this line, requests get a 503 until then
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/")
    async def home() -> dict[str, bool]:
        return {"llm_is_ready": proxy.is_ready}

    app.mount("/llm", proxy.asgi)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An application with the proxy under /llm.")
    parser.add_argument("--prefill", nargs="+", required=True, metavar="URL")
    parser.add_argument("--decode", nargs="+", required=True, metavar="URL")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    # `Proxy.from_file(path)` reads the same keys from a YAML file.
    config = config_from_dict(
        {"context_servers": {"urls": args.prefill}, "generation_servers": {"urls": args.decode}}
    )
    uvicorn.run(create_app(Proxy(config)), host="127.0.0.1", port=args.port)
