"""What the proxy asks of a worker before it sends any traffic."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

from disagg_server.dialects.choose import recognise

# SGLang's /health generates a token, which can take this long on a cold server.
_TIMEOUT_SECONDS = 20
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 1.0


class NotReady(Exception):
    """Says why, in a few words."""


class Description(NamedTuple):
    dialect: str | None
    server_info: dict[str, Any]
    base_models: frozenset[str]  # what it calls its model; an adapter has a `parent`


async def describe(http: httpx.AsyncClient, url: str) -> Description:
    """Raises `NotReady` unless the worker is healthy."""
    status = (await _get(http, url + "/health")).status_code
    if status != 200:
        raise NotReady(f"/health answered {status}")
    models = await _json(http, url + "/v1/models")
    info = await server_info(http, url)
    listed = models["data"] if isinstance(models.get("data"), list) else []
    cards = [card for card in listed if isinstance(card, dict)]
    base_models = frozenset(str(card.get("id")) for card in cards if not card.get("parent"))
    return Description(recognise(cards, info), info, base_models)


async def poll(http: httpx.AsyncClient, url: str, note: Callable[[str], None]) -> Description:
    """Until the worker is healthy. `note` is told why it is not yet."""
    pause = _FIRST_POLL_SECONDS
    while True:
        try:
            return await describe(http, url)
        except NotReady as cause:
            note(str(cause))
        await asyncio.sleep(pause)
        pause = min(pause * 2, _POLL_SECONDS)


async def server_info(http: httpx.AsyncClient, url: str) -> dict[str, Any]:
    """Only what bears on a hand-off. The rest can be large, and changes all the time."""
    info = await _json(http, url + "/server_info")
    return {key: item for key, item in info.items() if key.startswith(("disaggregat", "simulated"))}


async def _get(http: httpx.AsyncClient, url: str) -> httpx.Response:
    try:
        response = await http.get(
            url, timeout=httpx.Timeout(_TIMEOUT_SECONDS, connect=http.timeout.connect)
        )
    except httpx.HTTPError as error:
        raise NotReady(str(error) or type(error).__name__) from error
    if response.status_code == 401:
        raise NotReady("it answered 401: set proxy.worker_api_key to its key")
    return response


async def _json(http: httpx.AsyncClient, url: str) -> dict[str, Any]:
    """Empty where the worker has no such route, as older ones do not."""
    response = await _get(http, url)
    try:
        found = response.json() if response.status_code == 200 else None
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}
