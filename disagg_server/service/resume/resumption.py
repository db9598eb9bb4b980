"""The request that continues a cut stream: its prompt plus what was delivered."""

from collections.abc import Awaitable
from typing import Protocol

from msgspec import Raw, convert
from msgspec.structs import replace

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import Fields, encode, value, without
from disagg_server.core.reply import prompt_counts, usage_of
from disagg_server.core.request import COMPLETIONS, Request
from disagg_server.dialects.base import Dialect, InTurn
from disagg_server.dialects.continuing import has_token_prompt, join_ids, longer_prompt
from disagg_server.service.downstream import Sink
from disagg_server.service.relay import Relay
from disagg_server.service.resume.rules import before_stop, stop_strings
from disagg_server.service.resume.splice import Splice
from disagg_server.service.resume.transcript import Transcript

_MAX_REWOUND_TOKENS = 8
_LIMITS = ("max_tokens", "max_completion_tokens")


class Workers(Protocol):
    """What a resumption may have to ask."""

    def prefill(self, request: Request) -> Awaitable[Fields]:
        """The context worker's reply to a request for one token."""

    def ask(self, path: str, fields: Fields) -> Awaitable[Fields]:
        """Any generation worker's reply, on a route that needs no engine."""


class Resumption:
    """One for a stream, however often it is cut."""

    def __init__(
        self, request: Request, sink: Sink, first: Relay, dialect: Dialect, default: int | None
    ) -> None:
        """`default` is the first worker's limit for a text completion that names none."""
        assert first.first_chunk is not None
        self._splice: Splice | None = None
        self._request = request
        self._sink = sink
        self._dialect = dialect
        self._default = default
        self._first_chunk = first.first_chunk
        self._context = first.context  # a context worker's reply to the original request
        self._text = ""  # of the answer, as far as the latest prompt has it
        self._fields: Fields = {}  # of the latest continuation, before its limits are lowered
        self._reasoned = self._finished = False
        self._reasoning: bool | None = None

    async def continuation(self, cut: Relay, workers: Workers) -> tuple[Request, Splice]:
        """With its sink. Raises `ApiError` where there is none."""
        if self._dialect.why_unsplit(self._request):
            raise _cannot("a continuation has two legs, and this request cannot be split")
        said = cut.transcript()
        heard = self._text + self._without_echo(said.text)  # by the client
        if self._splice is not None:
            heard = heard.removesuffix(self._splice.owed) + self._splice.repeat
        self._reasoned |= said.reasoned
        self._finished |= cut.finishes > 0
        if said.text or said.reasoned:
            self._reasoning = said.reasoning

        if usable := await self._usable_ids(said, workers):
            self._text += usable[1]
            fields = self._with_ids(join_ids(said.prompt_ids or b"", usable[0]))
        elif self._reasoned:
            raise _cannot("its reasoning cannot be put back without token ids")
        else:
            self._text = heard[: self._rewind(heard)]
            fields = await self._with_text(workers)
        self._fields = without(fields, "echo") if self._request.echo else fields

        splice = self._splice = Splice(self._sink, self._first_chunk, await self._usage(workers))
        splice.offset = len(self._text)
        splice.repeat, splice.owed = heard[splice.offset :], self._text[len(heard) :]
        splice.finished, splice.reasoning = self._finished, self._reasoning
        request = self._made_of(self._fields)
        if isinstance(self._dialect, InTurn):
            return request, splice  # `limited` follows between its legs
        return self.limited(await workers.prefill(_one_token(request))), splice

    def limited(self, context: Fields) -> Request:
        """The continuation with only the tokens that are left, given the count of its prompt."""
        assert self._splice is not None
        assert self._context is not None
        request, fields = self._request, dict(self._fields)
        spent = max(_prompt_tokens(context) - _prompt_tokens(self._context), 0)
        limit = request.max_tokens
        if limit is None and not request.chat:
            limit = _count(fields, "max_completion_tokens")
            if limit is None and "max_tokens" not in fields and spent <= (self._default or -1):
                limit = fields["max_tokens"] = self._default

        left = None if limit is None else limit - spent
        if self._finished or (left is not None and left <= 0):
            self._splice.spent = spent if limit is None else min(spent, limit)
            left = fields["max_tokens"] = 1
        if left is not None:
            fields.update((name, left) for name in _LIMITS if name in fields)
        if minimum := _count(fields, "min_tokens"):
            minimum = max(minimum - spent, 0)
            fields["min_tokens"] = minimum if left is None else min(minimum, left)
        return replace(self._made_of(fields), max_tokens=left)

    def _without_echo(self, text: str) -> str:
        if not self._request.echo or self._splice is not None:
            return text
        prompt = value(self._request.fields, "prompt")
        if not isinstance(prompt, str) or not text.startswith(prompt):
            raise _cannot("its echo cannot be told from its answer")
        return text[len(prompt) :]

    def _rewind(self, text: str) -> int:
        """How much of `text` goes into the prompt. The new worker must say the rest again.

        It could not see a stop string that began in its prompt. And chat templates trim a
        message, so that it would say trailing white space twice.
        """
        end = before_stop(self._request, text)
        if self._request.chat and not self._dialect.continues_chat_by_ids:
            return len(text[:end].rstrip())
        return end

    async def _usable_ids(self, said: Transcript, workers: Workers) -> tuple[list[int], str] | None:
        """Those of the cut leg's token ids that can go into the prompt, and their text."""
        ids = said.ids
        if ids is None or not said.prompt_ids or self._request.echo or not (ids or self._splice):
            return None
        if not stop_strings(self._request):
            return ids, said.text
        # The worker has held back its last characters, whether or not they began a stop string.
        for count in range(len(ids), max(len(ids) - _MAX_REWOUND_TOKENS, -1), -1):
            try:
                reply = await workers.ask("/detokenize", self._model() | {"tokens": ids[:count]})
            except ApiError:
                return None
            text = value(reply, "prompt")
            if not isinstance(text, str):
                return None
            if said.text.startswith(" ") and not text.startswith(" ") and text:
                text = " " + text  # SentencePiece drops it
            agrees = text.startswith(said.text) or said.text.startswith(text)
            if agrees and before_stop(self._request, text) == len(text) and text[-1:] != "\ufffd":
                return ids[:count], text
        return None

    def _model(self) -> Fields:
        return {name: raw for name, raw in self._request.fields.items() if name == "model"}

    async def _with_text(self, workers: Workers) -> Fields:
        request, dialect, text = self._request, self._dialect, self._text
        if not text:
            return dict(request.fields)
        if has_token_prompt(request):
            prompt = bytes(request.fields["prompt"])
        elif not request.chat:
            return longer_prompt(request, text)
        elif dialect.continues_chat_by_ids:
            prompt = encode(_known(dialect.prompt_ids(await self._original(workers))))
        else:
            return self._chat(None)
        return self._with_ids(join_ids(prompt, await self._tokenize(text, workers)))

    def _with_ids(self, ids: Raw) -> Fields:
        return self._chat(ids) if self._request.chat else {**self._request.fields, "prompt": ids}

    def _chat(self, ids: Raw | None) -> Fields:
        fields = self._dialect.continue_chat(self._request, self._text, ids)
        if fields is None:
            raise _cannot("this engine cannot continue such a chat")
        return fields

    async def _tokenize(self, text: str, workers: Workers) -> list[int]:
        original, dialect = self._request, self._dialect
        fields = self._model() | {"prompt": Raw(encode(text)), "add_special_tokens": False}
        if dialect.tokenize_path is not None:
            return _known(value(await workers.ask(dialect.tokenize_path, fields), "tokens"))
        request = replace(original, path=COMPLETIONS, fields=fields, size=len(text), echo=False)
        return _known(dialect.prompt_ids(await workers.prefill(_one_token(request))))

    async def _original(self, workers: Workers) -> Fields:
        """There is none yet if the prefill was skipped, or its reply was late."""
        if self._context is None:
            self._context = await workers.prefill(_one_token(self._request))
        return self._context

    async def _usage(self, workers: Workers) -> Fields:
        context = await self._original(workers)
        usage: Fields = {"prompt_tokens": _prompt_tokens(context)}
        details = (usage_of(context) or {}).get("prompt_tokens_details")
        if isinstance(details, dict):
            usage["prompt_tokens_details"] = {k: v for k, v in details.items() if v is not None}
        return usage

    def _made_of(self, fields: Fields) -> Request:
        request = self._request
        return replace(request, fields=fields, size=request.size + len(self._text), echo=False)


def _one_token(request: Request) -> Request:
    fields = without(request.fields, "stream_options", "max_completion_tokens", "min_tokens")
    fields.update(stream=False, max_tokens=1)
    return replace(request, fields=fields, stream=False, max_tokens=1)


def _count(fields: Fields, name: str) -> int | None:
    """Read as laxly as it was checked: "5.0" is 5."""
    count: int | None = convert(value(fields, name), int | None, strict=False)
    return count


def _prompt_tokens(context: Fields) -> int:
    tokens, _ = prompt_counts(context)
    if tokens is None:
        raise _cannot("the context worker does not count the prompt's tokens")
    return tokens


def _known(ids: object) -> list[int]:
    if not isinstance(ids, list):
        raise _cannot("the context worker does not give token ids")
    return ids


def _cannot(why: str) -> ApiError:
    return ApiError(502, why)
