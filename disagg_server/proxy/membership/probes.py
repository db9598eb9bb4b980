"""The probes that a worker must pass before it gets traffic: its health, models and engine."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from disagg_server.common.backoff import Backoff
from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.upstream.exchange import Transport, TransportError, round_trip
from disagg_server.common.registry.members import Member
from disagg_server.proxy.dialects.base import Candidate, Inspection
from disagg_server.proxy.dialects.choose import make_dialect, recognise

# SGLang's /health generates a token, which can take this long on a cold server.
_TIMEOUT_SECONDS = 20
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 1.0
_MAX_RANKS = 1024
# Prefixes of the fields that a hand-off needs. The others can be large, and change all the time.
_KEPT_SERVER_INFO = ("disaggregat", "simulated")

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


class Prober:
    """Asks workers about themselves."""

    def __init__(self, transport: Transport, config: Config) -> None:
        self._transport = transport
        self._config = config

    async def describe(self, member: Member) -> Description:
        """Raises `NotReady` if the worker cannot be asked."""
        get = partial(self._body, Address.parse(member.url))
        cards = read_cards(as_object(await get("/v1/models")))
        info = as_object(await get("/server_info"))
        version = info.get("version") or as_object(await get("/version")).get("version")
        listing, engine = listing_of(cards), recognise(cards, info)
        found = await self._inspect(member, engine, listing, info)
        kept = {key: item for key, item in info.items() if key.startswith(_KEPT_SERVER_INFO)}
        return Description(
            engine,
            listing,
            cards,
            {**kept, **found.server_info},
            version if isinstance(version, str) else None,
            min(found.ranks, _MAX_RANKS),
        )

    async def wait_until_healthy(
        self, url: str, describe: Callable[[], Awaitable[Description]], note: Callable[[str], None]
    ) -> Description:
        """Poll /health, then describe the worker. `note` gets the reason for each failure."""
        address, backoff = Address.parse(url), Backoff(_FIRST_POLL_SECONDS)
        while True:
            try:
                status, _ = await self._get(address, "/health")
                if status == 200:
                    return await describe()
                note(f"/health answered {status}")
            except NotReady as cause:
                note(str(cause))
            await asyncio.sleep(backoff.next_delay(_POLL_SECONDS))

    async def _inspect(
        self, member: Member, engine: str | None, listing: Listing, info: Mapping[str, Any]
    ) -> Inspection:
        config, own = self._config, Address.parse(member.url)

        async def get(address: Address, path: str) -> bytes | None:
            try:
                return await self._body(address, path)
            except NotReady:
                if address == own:
                    raise
                return None  # another port of the worker's, whose absence the dialect explains

        name = engine if config.proxy.dialect == "auto" else config.proxy.dialect
        if name is None:
            return Inspection()
        candidate = Candidate(own, member.role, member.labels, info, get)
        try:
            return await make_dialect(name, config, listing.names).inspect(candidate)
        except StartupError:
            return Inspection()  # the config rules this engine out, which grouping reports
        except ValueError as error:
            raise NotReady(str(error)) from None

    async def _get(self, address: Address, path: str) -> tuple[int, bytes]:
        to_connect = self._config.proxy.connect_timeout
        try:
            async with asyncio.timeout(to_connect + _TIMEOUT_SECONDS):
                status, body = await round_trip(
                    self._transport, address, path, None, connect_timeout=to_connect
                )
        except TimeoutError:
            raise NotReady(f"{path} did not answer in time") from None
        except TransportError as error:
            raise NotReady(str(error)) from error
        if status == 401:
            raise NotReady("it answered 401: set proxy.worker_api_key to its key")
        return status, body

    async def _body(self, address: Address, path: str) -> bytes | None:
        """None where the worker has no such route, as older ones do not."""
        status, body = await self._get(address, path)
        return body if status == 200 else None


def as_object(body: bytes | None) -> dict[str, Any]:
    try:
        found = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
