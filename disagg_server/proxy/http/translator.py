"""Serves a request that has been translated to a chat. Every translated API shares this."""

from collections.abc import Awaitable, Callable

from starlette.types import Scope

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.fields import Fields, without
from disagg_server.common.core.request import CHAT, Request, read_fields
from disagg_server.proxy.endpoints.answer import AnswerReader
from disagg_server.proxy.endpoints.base import AnswerWriter, Ending, Translation
from disagg_server.proxy.endpoints.overflow import read_overflow
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.completions import Completions
from disagg_server.proxy.http.errors import id_header
from disagg_server.proxy.http.translated_client import TranslatedClient
from disagg_server.proxy.telemetry import timings

# The most lists, objects and strings in a request, or about 25,000 content blocks. It is lower than
# a chat's limit, since here each block becomes a Python object.
MAX_TRANSLATED_PARTS = 1 << 18

_LIMIT = "max_completion_tokens"
_CONTINUE = "continue_final_message"


class Translator:
    """Runs the chat through the pipeline, and gives the client its answer through a writer."""

    def __init__(self, settings: ProxySettings, completions: Completions) -> None:
        self._settings = settings
        self._completions = completions

    def split(self, body: bytes) -> Awaitable[Fields]:
        """A request's top-level fields."""
        return read_fields(body, self._settings.max_json_depth, MAX_TRANSLATED_PARTS)

    async def serve(
        self,
        translation: Translation,
        writer: AnswerWriter,
        scope: Scope,
        client: Client,
        before_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`before_end` runs when the writer has the whole answer, and the client does not."""
        client.failure_event = writer.failure
        try:
            events, ending = await self.generate(translation, writer, scope, client)
        except ApiError as error:
            if (overflow := read_overflow(error)) is None:
                raise
            if translation.stream and writer.streams_overflow:
                client.write(writer.heartbeat())
            raise overflow.error() from None
        events += writer.end(ending)
        if before_end is not None:
            await before_end()
        record = client.record
        if translation.stream:
            client.finish(events)
        else:
            headers = timings.as_headers(record) if record.wants_timing else ()
            client.respond(200, writer.whole(), (*headers, *id_header(record.id, scope)))

    async def generate(
        self, translation: Translation, writer: AnswerWriter, scope: Scope, client: Client
    ) -> tuple[bytes, Ending]:
        """Run the chat. Returns the events that have not been sent yet, and the ending."""
        request = self._request(translation, translation.chat, scope)
        settings = self._settings
        reader = AnswerReader(writer, settings.max_reply_bytes)
        recipient = TranslatedClient(client, reader, writer, settings.heartbeat_interval)
        try:
            await self._completions.run(request, recipient, scope)
        except ApiError as error:
            if error.status == 400 and _CONTINUE in translation.chat and _CONTINUE in error.message:
                problem = "The workers cannot continue a last assistant message"
                raise ApiError(400, f"{problem}: {error.message}", param="messages") from None
            overflow = read_overflow(error)
            may_fit = overflow is not None and overflow.prompt_may_fit
            if not may_fit or recipient.started or (request.max_tokens or 1) == 1:
                raise
            # Agents ask for more tokens than the window has left. With no limit, an engine allows
            # exactly what is left, which its refusal does not always tell us.
            drop_tracebacks(error)
            request = self._request(translation, without(translation.chat, _LIMIT), scope)
            await self._completions.run(request, recipient, scope)
        return recipient.unsent, reader.ending(request.max_tokens, translation.parallel_calls)

    def _request(self, translation: Translation, chat: Fields, scope: Scope) -> Request:
        size = sum(map(len, chat.values()))
        return self._completions.request(CHAT, chat, size, scope, translation.conversation)
