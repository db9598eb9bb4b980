"""The handler of /v1/models and /v1/models/{id}, for OpenAI's clients and Anthropic's."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, json
from starlette.types import Scope

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, Fields, encode
from disagg_server.common.core.request import MODELS
from disagg_server.proxy.http.access import rules_of
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.errors import speaks_anthropic
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.models.names import model_not_found


class _Listing(Struct):
    data: list[Raw]


class _Card(Struct):
    id: str
    created: Annotated[float, Meta(ge=0, lt=2**35)] | None = None
    max_model_len: int | None = None


class ModelsHandlers:
    """The union of what the workers list, and the aliases."""

    def __init__(self, view: ClusterView, side_routes: SideRoutes) -> None:
        self._view = view
        self._side_routes = side_routes

    async def list_all(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        if not speaks_anthropic(scope):
            client.respond(200, await self._listing(scope, client))
            return
        cards = [card for card, _ in await self._cards(scope, client)]
        first, last = (cards[0].id, cards[-1].id) if cards else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        client.respond(200, encode({"data": list(map(_as_anthropic, cards)), **page}))

    async def retrieve(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        id = scope["path_params"]["id"]
        for card, raw in await self._cards(scope, client):
            if card.id == id:
                client.respond(200, encode(_as_anthropic(card) if speaks_anthropic(scope) else raw))
                return
        raise model_not_found(id)

    async def _listing(self, scope: Scope, client: Client) -> bytes:
        self._view.readiness.check()
        cards, rules = self._view.model_cards(), rules_of(scope)
        if rules is not None and rules.models is not None:
            own = [card for card in cards if rules.allows(self._view.models, str(card["id"]))]
            return encode({"object": "list", "data": own})
        if cards:
            return encode({"object": "list", "data": cards})
        # The workers named no model when they joined, so pass on whatever they say.
        return await self._side_routes.ask(MODELS, None, scope, client)

    async def _cards(self, scope: Scope, client: Client) -> list[tuple[_Card, Raw]]:
        reply = await self._listing(scope, client)
        try:
            listed = json.decode(reply, type=_Listing).data
            return [(json.decode(raw, type=_Card), raw) for raw in listed]
        except BAD_JSON:
            problem = "The worker's reply is not a list of models."
            raise ApiError(502, problem, code="bad_reply") from None


def _as_anthropic(card: _Card) -> Fields:
    return {
        "type": "model",
        "id": card.id,
        "display_name": card.id,
        "created_at": datetime.fromtimestamp(card.created or 0, UTC),
        "max_input_tokens": card.max_model_len,
    }
