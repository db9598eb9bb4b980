"""The handlers of /v1/responses and /v1/responses/{id}."""

from contextlib import suppress

from msgspec import Raw
from starlette.types import Scope

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode
from disagg_server.common.core.long_lists import decode_list
from disagg_server.common.core.scanner import Scanner
from disagg_server.proxy.admission.bodies import Bodies
from disagg_server.proxy.endpoints.reading import decode_flag, decode_string, read, read_list
from disagg_server.proxy.endpoints.responses.answer import ResponseWriter
from disagg_server.proxy.endpoints.responses.history import History
from disagg_server.proxy.endpoints.responses.items import Item, as_item_list, decode_items
from disagg_server.proxy.endpoints.responses.request import check_supported, to_chat
from disagg_server.proxy.endpoints.responses.store import ResponseStore
from disagg_server.proxy.http.access import CALLER
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.translator import MAX_TRANSLATED_PARTS, Translator
from disagg_server.proxy.tenants.keys import owner_of

_NO_ITEMS = Raw(b"[]")


class ResponsesHandlers:
    """OpenAI's Responses API."""

    def __init__(
        self, settings: ProxySettings, translator: Translator, store: ResponseStore, bodies: Bodies
    ) -> None:
        self._translator = translator
        self._store = store if settings.response_store_bytes else None
        self._bodies = bodies
        self._max_depth = settings.max_json_depth

    async def create(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        fields = await self._translator.split(body)
        check_supported(fields)
        input = fields["input"] = read(fields, "input", as_item_list) or _NO_ITEMS
        items = await read_list(fields, "input", decode_items)
        previous_id = read(fields, "previous_response_id", decode_string) or None
        if previous_id is None and not any(item.is_reference for item in items):
            await self._answer(fields, input, items, 0, scope, client)
            return
        # What comes from the store is held to the same limits as what comes in a body.
        resolved = self._bodies.keep(await self._history(scope).resolve(previous_id, input, items))
        try:
            await Scanner(resolved, self._max_depth, MAX_TRANSLATED_PARTS).end_of(0)
            own, items = len(items), await decode_list(resolved, decode_items)
            await self._answer(fields, Raw(resolved), items, len(items) - own, scope, client)
        finally:
            self._bodies.release(resolved)

    async def retrieve(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        if b"stream=true" in scope["query_string"].split(b"&"):
            raise ApiError(400, "A stored response cannot be streamed again.", param="stream")
        client.respond(200, await self._history(scope).response(scope["path_params"]["id"]))

    async def delete(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        id = scope["path_params"]["id"]
        await self._history(scope).delete(id)
        client.respond(200, encode({"id": id, "object": "response", "deleted": True}))

    async def compact(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        problem = "Responses cannot be compacted here. Have the client summarise its own history."
        raise ApiError(404, problem)

    async def _answer(
        self,
        fields: Fields,
        input: Raw,
        items: list[Item],
        earlier: int,
        scope: Scope,
        client: Client,
    ) -> None:
        stored = read(fields, "store", decode_flag) is not False and self._store is not None
        translation, options = await to_chat(fields, items, earlier, stored)
        writer = ResponseWriter(options)

        async def save() -> None:
            with suppress(ApiError):  # the store is a cache, and the answer is good without it
                await self._history(scope).save(writer.id, writer.whole(), input, writer.output)

        await self._translator.serve(translation, writer, scope, client, save if stored else None)

    def _history(self, scope: Scope) -> History:
        return History(self._store, owner_of(scope.get(CALLER), scope["headers"]))
