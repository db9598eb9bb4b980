"""The probes that a worker must pass before it gets traffic: its health, models and engine."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import httpx

from disagg_server.common.backoff import Backoff
from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import StartupError
from disagg_server.common.registry.members import Member
from disagg_server.proxy.dialects.base import Candidate, Inspection
from disagg_server.proxy.dialects.choose import make_dialect, recognise

# SGLang's /health generates a token, which can take this long on a cold server.
_TIMEOUT_SECONDS = 20
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 1.0
_MAX_RANKS = 1024

Card = dict[str, Any]  # one entry of /v1/models


class NotReady(Exception):
    """A worker failed a probe. The message is the reason, in a few words."""


class Listing(NamedTuple):
    """What a worker's /v1/models lists."""

    names: frozenset[str]  # of its base model: several if it has aliases, none if it does not say
    root: str | None  # the checkpoint's path, as vLLM gives it, unless it is one of the names
    adapters: frozenset[str]


class Description(NamedTuple):
    """What a worker says about itself."""

    dialect: str | None
    listing: Listing
    cards: tuple[Card, ...] = ()
    server_info: Mapping[str, Any] = {}
    version: str | None = None
    ranks: int = 1


def read_cards(models: Mapping[str, Any]) -> tuple[Card, ...]:
    listed = models["data"] if isinstance(models.get("data"), list) else []
    return tuple(card for card in listed if isinstance(card, dict))


def listing_of(cards: Sequence[Card]) -> Listing:
    bases = [card for card in cards if card.get("id") and not card.get("parent")]
    names = frozenset(str(card["id"]) for card in bases)
    root = str(bases[0].get("root") or "") if bases else ""
    adapters = frozenset(str(card["id"]) for card in cards if card.get("id")) - names
    return Listing(names, root if root and root not in names else None, adapters)


async def describe(http: httpx.AsyncClient, config: Config, member: Member) -> Description:
    """Raises `NotReady` if the worker cannot be asked."""
    url = member.url
    cards = read_cards(as_object(await _body(http, url + "/v1/models")))
    info = as_object(await _body(http, url + "/server_info"))
    version = info.get("version") or as_object(await _body(http, url + "/version")).get("version")
    listing, engine = listing_of(cards), recognise(cards, info)
    found = await _inspect(http, config, member, engine, listing, info)
    # Only the fields that a hand-off needs. The others can be large, and change all the time.
    kept = {key: item for key, item in info.items() if key.startswith(("disaggregat", "simulated"))}
    return Description(
        engine,
        listing,
        cards,
        {**kept, **found.server_info},
        version if isinstance(version, str) else None,
        min(found.ranks, _MAX_RANKS),
    )


async def wait_until_healthy(
    http: httpx.AsyncClient,
    url: str,
    describe: Callable[[], Awaitable[Description]],
    note: Callable[[str], None],
) -> Description:
    """Poll /health, then describe the worker. `note` gets the reason for each failure."""
    backoff = Backoff(_FIRST_POLL_SECONDS)
    while True:
        try:
            status = (await _get(http, url + "/health")).status_code
            if status == 200:
                return await describe()
            note(f"/health answered {status}")
        except NotReady as cause:
            note(str(cause))
        await asyncio.sleep(backoff.next_delay(_POLL_SECONDS))


async def _inspect(
    http: httpx.AsyncClient,
    config: Config,
    member: Member,
    engine: str | None,
    listing: Listing,
    info: Mapping[str, Any],
) -> Inspection:
    async def get(url: str) -> bytes | None:
        try:
            return await _body(http, url)
        except NotReady:
            if url.startswith(member.url + "/"):
                raise
            return None  # another port of the worker's, whose absence the dialect explains

    name = engine if config.proxy.dialect == "auto" else config.proxy.dialect
    if name is None:
        return Inspection()
    candidate = Candidate(Address.parse(member.url), member.role, member.labels, info, get)
    try:
        return await make_dialect(name, config, listing.names).inspect(candidate)
    except StartupError:
        return Inspection()  # the config rules this engine out, which grouping reports
    except ValueError as error:
        raise NotReady(str(error)) from None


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


async def _body(http: httpx.AsyncClient, url: str) -> bytes | None:
    """None where the worker has no such route, as older ones do not."""
    response = await _get(http, url)
    return response.content if response.status_code == 200 else None


def as_object(body: bytes | None) -> dict[str, Any]:
    try:
        found = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
