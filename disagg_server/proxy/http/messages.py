"""The handlers of /v1/messages and /v1/messages/count_tokens."""

from contextlib import suppress

from msgspec import Raw
from starlette.types import Scope

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, Fields, encode, is_set, split_object, value
from disagg_server.proxy.endpoints.base import Translation
from disagg_server.proxy.endpoints.chat import EMPTY
from disagg_server.proxy.endpoints.messages.answer import MessageWriter
from disagg_server.proxy.endpoints.messages.request import to_chat
from disagg_server.proxy.endpoints.overflow import read_overflow
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.errors import id_header
from disagg_server.proxy.http.side_routes import SideRoutes
from disagg_server.proxy.http.translator import Translator

# The chat's fields that decide its prompt.
_PROMPT_FIELDS = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)


class MessagesHandlers:
    """Anthropic's Messages API."""

    def __init__(self, translator: Translator, side_routes: SideRoutes) -> None:
        self._translator = translator
        self._side_routes = side_routes

    async def create(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        fields = await self._translator.split(body)
        translation = await to_chat(fields)
        writer = MessageWriter(fields["model"], translation.stream)
        await self._translator.serve(translation, writer, scope, client)

    async def count_tokens(self, path: str, scope: Scope, body: bytes, client: Client) -> None:
        chat = (await to_chat(await self._translator.split(body), counting=True)).chat
        prompt = {name: chat[name] for name in _PROMPT_FIELDS if is_set(chat, name)}
        count = await self._tokenize(prompt, scope, client)
        if count is None:
            count = await self._prefill(prompt, scope, client)
        client.respond(200, encode({"input_tokens": count}), id_header(client.record.id, scope))

    async def _tokenize(self, prompt: Fields, scope: Scope, client: Client) -> int | None:
        """None if the workers have no route that tokenizes a chat."""
        if (path := self._side_routes.tokenize_path(prompt, scope)) is None:
            return None
        try:
            reply = await self._side_routes.ask(path, prompt, scope, client)
        except ApiError as error:
            if error.status >= 500 or error.status == 429:
                raise
            return None  # if the fault is the request's, the prefill will say so
        with suppress(*BAD_JSON):
            if type(count := value(split_object(reply), "count")) is int:
                return count
        return None

    async def _prefill(self, prompt: Fields, scope: Scope, client: Client) -> int:
        """Count by generating one token. A prompt beyond the window is counted by its refusal."""
        chat = Translation(prompt | {"max_completion_tokens": Raw(b"1")}, False, True)
        unsent = MessageWriter(EMPTY, stream=False)
        try:
            _, ending = await self._translator.generate(chat, unsent, scope, client)
        except ApiError as error:
            if (overflow := read_overflow(error)) is None or overflow.prompt is None:
                raise
            return overflow.prompt
        return ending.usage.prompt
