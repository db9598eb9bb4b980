"""The handler of /v1/models and /v1/models/{id}, for OpenAI's clients and Anthropic's."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, json
from starlette.types import Scope

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, Fields, encode
from disagg_server.common.core.request import MODELS
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.errors import speaks_anthropic
from disagg_server.proxy.http.side_routes import SideRoutes

_MAX_QUOTED = 200


class _Listing(Struct):
    data: list[Raw]


class _Card(Struct):
    id: str
    created: Annotated[float, Meta(ge=0, lt=2**35)] | None = None
    max_model_len: int | None = None


class ModelsHandlers:
    """The models that a worker lists."""

    def __init__(self, side_routes: SideRoutes) -> None:
        self._side_routes = side_routes

    async def list_all(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        if not speaks_anthropic(scope):
            await self._side_routes.relay(path, scope, body, client)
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
        problem = f"The model `{id[:_MAX_QUOTED]}` is not among those that {MODELS} lists."
        raise ApiError(404, problem, param="model", code="model_not_found")

    async def _cards(self, scope: Scope, client: Client) -> list[tuple[_Card, Raw]]:
        reply = await self._side_routes.ask(MODELS, None, scope, client)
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
