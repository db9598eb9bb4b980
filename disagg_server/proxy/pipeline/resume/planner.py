"""The ways to go on with a cut stream, in the order in which they are tried.

1. An exact continuation: the prompt plus the answer so far, where the next worker can be checked
   to have the same tokens and no other state is lost.
2. A replay: the client's request again, of which the part already delivered is checked and dropped.
3. An approximate continuation, once a replay has differed. The answer is then sampled, so there is
   no single right one, and any text that goes on from the delivered text will do.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode, is_set, value, without
from disagg_server.common.core.reply import has_output, usage_of
from disagg_server.common.core.request import COMPLETIONS, Request
from disagg_server.proxy.dialects.base import Dialect
from disagg_server.proxy.dialects.continuing import has_token_prompt, join_ids, longer_prompt
from disagg_server.proxy.pipeline.resume.cut_point import find_cut_point, last_output
from disagg_server.proxy.pipeline.resume.plan import Plan
from disagg_server.proxy.pipeline.resume.rules import (
    begun_stops,
    depends_on_output,
    has_tools,
    stop_strings,
)
from disagg_server.proxy.pipeline.resume.transcript import Transcript

Way = Callable[[], Awaitable[Plan | None]]

_MAX_MARKER_CHARACTERS = 32


class Workers(Protocol):
    """What a resumption may have to ask."""

    def prefill(self, request: Request) -> Awaitable[Fields]:
        """The context worker's reply to a request for one token."""

    def ask(self, path: str, fields: Fields) -> Awaitable[Fields]:
        """Any generation worker's reply, on a route that needs no engine."""


class Planner:
    """Makes the plans for one cut. Each way gives None where it does not apply."""

    def __init__(
        self,
        request: Request,
        said: Transcript,
        context: Fields,
        dialect: Dialect,
        workers: Workers,
    ) -> None:
        """`context` is a context worker's reply to `request`."""
        self._request = request
        self._said = said
        self._context = context
        self._dialect = dialect
        self._workers = workers

    def exact_ways(self) -> list[Way]:
        if self._said.finish_reason is not None:
            return [] if self._counts_reasoning() else [self._usage_from_ids]
        if depends_on_output(self._request):
            return []
        if self._has_ids():
            return [] if self._counts_reasoning() else [self._by_ids]
        return [self._by_text] if self._text_can_be_exact() else []

    def approximate_ways(self) -> list[Way]:
        by_ids = self._usage_from_ids if self._said.finish_reason else self._by_any_ids
        by_text = partial(self._by_text, approximate=True)
        return [by_ids, by_text, partial(by_text, before_stop=True)]

    async def replay(self) -> Plan:
        fields = dict(self._request.fields)
        if self._has_ids():
            return Plan(self._asking_for_ids(fields), replay=True, ids=[])
        return Plan(fields, replay=True)

    async def past_reasoning(self, ids: list[int], content: str) -> Plan | None:
        """A continuation of reasoning began with `content`, after generating `ids`.

        Either the reasoning ended just there, or the worker's parser does not know that the prompt
        ends inside reasoning. Only in the first case do the ids have a marker before the content.
        """
        text = await self._detokenize(ids)
        if text is None or not 0 < text.find(content.lstrip()) <= _MAX_MARKER_CHARACTERS:
            return None
        if text.lstrip().startswith(content.lstrip()):
            return None
        plan = await self._by_any_ids()
        return plan and replace(plan, in_reasoning=None)

    def _has_ids(self) -> bool:
        said = self._said
        return bool(said.prompt_ids) and said.ids is not None and not self._request.echo

    def _starts_with_marker(self) -> bool:
        """Whether the first token gave no content, as the one that opens reasoning does."""
        usage = usage_of(self._context) or {}
        choices = self._context.get("choices")
        return bool(_reasoning_tokens(usage) or (choices and not has_output(choices[0])))

    def _counts_reasoning(self) -> bool:
        """Whether usage has a count of reasoning tokens, which a worker makes only of its own."""
        return (
            self._request.include_usage
            and _reasoning_tokens(usage_of(self._context) or {}) is not None
            and (bool(self._said.reasoning) or self._starts_with_marker())
        )

    def _text_can_be_exact(self) -> bool:
        """Whether the text is that of whole tokens, with none hidden, and stays so in a prompt."""
        request, said = self._request, self._said
        # A stop string or a tool parser may have held back part of a token.
        if stop_strings(request) or has_tools(request) or value(request.fields, "return_token_ids"):
            return False
        # White space at the end of a prompt merges into fewer tokens. The count of events misses
        # that if an event had several.
        return not (self._starts_with_marker() or said.text[-1:].isspace())

    def _trimmed(self, text: str) -> str:
        """Chat templates trim a message, so that the worker would say the white space again."""
        by_message = self._request.chat and not self._dialect.continues_chat_by_ids
        return text.rstrip() if by_message else text

    async def _usage_from_ids(self) -> Plan | None:
        ids = self._said.ids
        if ids is None or not self._has_ids():
            return None
        return Plan(dict(self._request.fields), total_tokens=len(ids))

    async def _by_any_ids(self) -> Plan | None:
        return await self._by_ids(approximate=True) if self._has_ids() else None

    async def _by_ids(self, *, approximate: bool = False) -> Plan | None:
        request, said = self._request, self._said
        if request.chat and not (said.text or said.reasoning):
            return None  # any ids may be of either
        point = await find_cut_point(request, said, self._detokenize)
        if point is None and approximate:
            point = last_output(request, said)
        if point is None or not point.ids:
            return None
        prompt_ids = join_ids(said.prompt_ids or b"", point.ids)
        if (fields := self._with_ids(prompt_ids, point.text)) is None:
            return None
        return Plan(
            self._asking_for_ids(fields),
            text=point.text,
            reasoning=point.reasoning,
            ids=point.ids,
            prompt_ids=value({"ids": prompt_ids}, "ids"),
            tokens=len(point.ids),
            in_reasoning=said.in_reasoning,
        )

    async def _by_text(
        self, *, approximate: bool = False, before_stop: bool = False
    ) -> Plan | None:
        """`before_stop` leaves the start of a stop string out of the prompt, to be said again.

        A worker would not see that the string is complete, if it began in the prompt.
        """
        request, said = self._request, self._said
        if said.reasoning or said.called_tool:
            return None  # the markers around them are unknown
        if self._has_ids() and stop_strings(request) and _shows_tokens(request):
            return None  # the client has tokens whose text was held back
        echo = value(request.fields, "prompt") if request.echo else ""
        if not isinstance(echo, str) or not said.text.startswith(echo):
            return None
        text = said.text[len(echo) :]
        if before_stop:
            if not (begun := begun_stops(request, text)):
                return None
            text = text[: -max(len(start) for start, _ in begun)].removesuffix(" ")
        text = self._trimmed(text)
        if not text or (fields := await self._with_text(text)) is None:
            return None
        return Plan(
            without(fields, "echo"),
            text=echo + text,
            # One token for each event is the evidence that the text tokenises as it was generated.
            tokens=None if approximate else said.events_with_output,
            in_reasoning=False,
            approximate=approximate,
            stop_rests=tuple(rest for _, rest in begun_stops(request, text)),
        )

    async def _with_text(self, text: str) -> Fields | None:
        request, dialect = self._request, self._dialect
        if has_token_prompt(request):
            prompt = bytes(request.fields["prompt"])
        elif not request.chat:
            return longer_prompt(request, text)
        elif not dialect.continues_chat_by_ids:
            return dialect.continue_chat(request, text, None)
        elif (known := dialect.prompt_ids(self._context)) is not None:
            prompt = encode(known)
        else:
            return None
        ids = await self._tokenize(text)
        return self._with_ids(join_ids(prompt, ids), text) if isinstance(ids, list) else None

    def _with_ids(self, ids: Raw, text: str) -> Fields | None:
        if self._request.chat:
            return self._dialect.continue_chat(self._request, text, ids)
        return {**self._request.fields, "prompt": ids}

    def _asking_for_ids(self, fields: Fields) -> Fields:
        """So that the splice gets them. It hides them from a client that did not ask."""
        name = self._dialect.token_ids_field
        return fields if name is None else fields | {name: True}

    async def _tokenize(self, text: str) -> object:
        dialect = self._dialect
        fields = self._model() | {"prompt": Raw(encode(text)), "add_special_tokens": False}
        if dialect.tokenize_path is not None:
            return value(await self._workers.ask(dialect.tokenize_path, fields), "tokens")
        request = replace(
            self._request, path=COMPLETIONS, fields=fields, size=len(text), echo=False
        )
        return dialect.prompt_ids(await self._workers.prefill(request))

    async def _detokenize(self, ids: list[int]) -> str | None:
        try:
            reply = await self._workers.ask("/detokenize", self._model() | {"tokens": ids})
        except ApiError:
            return None
        text = value(reply, "prompt")
        return text if isinstance(text, str) else None

    def _model(self) -> Fields:
        return {name: raw for name, raw in self._request.fields.items() if name == "model"}


def _reasoning_tokens(usage: Fields) -> object:
    details = usage.get("completion_tokens_details")
    count = details.get("reasoning_tokens") if isinstance(details, dict) else None
    return usage.get("reasoning_tokens") if count is None else count


def _shows_tokens(request: Request) -> bool:
    fields = request.fields
    logprobs = is_set(fields, "logprobs") and value(fields, "logprobs") is not False
    return logprobs or bool(value(fields, "return_token_ids"))
