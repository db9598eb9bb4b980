"""The probes that a worker must pass before it gets traffic: its health, models and engine."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

from disagg_server.common.backoff import Backoff
from disagg_server.proxy.dialects.choose import recognise

# SGLang's /health generates a token, which can take this long on a cold server.
_TIMEOUT_SECONDS = 20
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 1.0


class NotReady(Exception):
    """A worker failed a probe. The message is the reason, in a few words."""


class Model(NamedTuple):
    """A worker's base model, as its /v1/models lists it. Adapters are left out."""

    names: frozenset[str]  # several if it has aliases, and none if the worker does not say
    root: str | None  # the checkpoint's path, as vLLM gives it, unless it is one of the names


class Description(NamedTuple):
    """What a worker says about itself."""

    dialect: str | None
    server_info: dict[str, Any]
    model: Model


async def describe(http: httpx.AsyncClient, url: str) -> Description:
    """Raises `NotReady` if the worker cannot be asked."""
    models = await _json(http, url + "/v1/models")
    info = await _server_info(http, url)
    listed = models["data"] if isinstance(models.get("data"), list) else []
    cards = [card for card in listed if isinstance(card, dict)]
    bases = [card for card in cards if card.get("id") and not card.get("parent")]
    names = frozenset(str(card["id"]) for card in bases)
    root = str(bases[0].get("root") or "") if bases else ""
    model = Model(names, root if root and root not in names else None)
    return Description(recognise(cards, info), info, model)


async def wait_until_healthy(
    http: httpx.AsyncClient, url: str, note: Callable[[str], None]
) -> Description:
    """Poll /health, then describe the worker. `note` gets the reason for each failure."""
    backoff = Backoff(_FIRST_POLL_SECONDS)
    while True:
        try:
            status = (await _get(http, url + "/health")).status_code
            if status == 200:
                return await describe(http, url)
            note(f"/health answered {status}")
        except NotReady as cause:
            note(str(cause))
        await asyncio.sleep(backoff.next_delay(_POLL_SECONDS))


async def _server_info(http: httpx.AsyncClient, url: str) -> dict[str, Any]:
    """The fields that a hand-off needs. The others can be large, and change all the time."""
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
