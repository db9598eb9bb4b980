"""Incremental detokenization and stop strings, shared by all frontends."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from disagg_server.worker.engine import (
    Delta,
    Engine,
    FinishReason,
    Handoff,
    Report,
    Request,
    Token,
    Tokenizer,
)

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MAX_CONTEXT_TOKENS = 8
MAX_STOP_STRINGS = 256


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a request's tokens are turned into text, and which strings stop it."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    tokens_only: bool = False  # the client gets token ids, so decode only to find stop strings


@dataclass(slots=True)
class TextDelta:
    """An engine's `Delta`, with its text and after stop strings have been applied."""

    text: str  # may be empty, or belong to earlier tokens that had to be held back
    token: Token | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    cached_tokens: int
    handoff: Handoff | None
    index: int  # of the beam
    is_stop_token: bool  # `token` is an EOS or a stop token
    report: Callable[[], Report] | None


class Detokenizer:
    """Turns tokens into text one at a time, and returns only whole characters.

    A token's text depends on its neighbours, so each is decoded together with a few earlier ones.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # A prompt of token ids can end inside a character, which the output then completes.
        tail = list(prompt[-2 * MAX_CONTEXT_TOKENS :])
        for end in range(len(tail), -1, -1):
            self._set_context(tail[:end])
            if not self._context_text.endswith(INCOMPLETE):
                break
        self._pending = tail[end:]
        self._prompt_text = self._decode(self._context + self._pending) if self._pending else None

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        return "" if text.endswith(INCOMPLETE) else self._take(text)

    def flush(self) -> str:
        return self._take(self._decode(self._context + self._pending))

    def _take(self, text: str) -> str:
        known = self._context_text
        if self._prompt_text and text.startswith(self._prompt_text):
            known = self._prompt_text  # the output did not complete the prompt's last character
        if text != self._context_text:
            self._set_context(self._context + self._pending)
        self._pending, self._prompt_text = [], None
        return text[len(known) :]

    def _set_context(self, tokens: list[int]) -> None:
        """Keep the shortest suffix that decodes to some text and starts on a whole character."""
        for count in range(1, MAX_CONTEXT_TOKENS + 1):
            self._context = tokens[-count:]
            self._context_text = self._decode(self._context)
            if self._context_text and not self._context_text.startswith(INCOMPLETE):
                break

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)


class StopStrings:
    """Finds the first stop string, and holds back any text that may turn out to start one."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that was found, if any."""
        seen = len(self._held)
        text = self._held + text
        matches = []
        for stop in self._stops if armed else ():
            start = text.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            end, start, stop = min(matches)  # the match that ends first
            self._held = ""
            return text[: end if self._include_stop else start], stop
        cut = min((possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str) -> int:
    """Where `text` ends with the beginning of `stop`, or else its length."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))


class _Sequence:
    """The text of one sequence, and where it stops."""

    def __init__(self, tokenizer: Tokenizer, request: Request, options: TextOptions) -> None:
        self._sampling = request.sampling
        self._include_stop = options.include_stop
        self._stops = StopStrings(options.stop, include_stop=options.include_stop)
        self._detokenizer: Detokenizer | None = None
        if options.stop or not options.tokens_only:
            skip = options.skip_special_tokens
            self._detokenizer = Detokenizer(tokenizer, request.prompt, skip_special_tokens=skip)
        self._num_generated = 0

    def add(self, delta: Delta) -> TextDelta:
        token, finish_reason = delta.token, delta.finish_reason
        self._num_generated += token is not None
        is_stop_token = token is not None and finish_reason == "stop"
        text = ""
        if self._detokenizer:
            if token and (self._include_stop or not is_stop_token):
                text = self._detokenizer.add(token.id)
            # After a hand-off, hold back a partial character: the generation leg completes it.
            if finish_reason and not delta.handoff:
                text += self._detokenizer.flush()
        armed = self._num_generated >= self._sampling.min_tokens
        stop_reason: str | int | None
        text, stop_reason = self._stops.add(text, armed=armed)
        if stop_reason is not None:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()
            last = token.id if token else delta.stop_token_id
            stop_reason = last if last in self._sampling.stop_token_ids else None
        return TextDelta(
            text,
            token,
            finish_reason,
            stop_reason,
            delta.cached_tokens,
            delta.handoff,
            delta.index,
            is_stop_token,
            delta.report,
        )


async def generate_text(
    engine: Engine, tokenizer: Tokenizer, request: Request, options: TextOptions
) -> AsyncGenerator[TextDelta, None]:
    """Add text to the engine's deltas. A stop string, or closing this, aborts the request."""
    beams = range(request.sampling.num_beams_returned)
    unfinished = {index: _Sequence(tokenizer, request, options) for index in beams}
    async with aclosing(engine.generate(request)) as deltas:
        async for raw in deltas:
            if raw.index not in unfinished:
                continue
            delta = unfinished[raw.index].add(raw)
            cut = isinstance(delta.stop_reason, str)
            if cut and delta.handoff and not request.handoff.generation_first:
                engine.release(delta.handoff)
                delta.handoff = None
            yield delta
            if delta.finish_reason:
                del unfinished[delta.index]
                if not unfinished:
                    return
    raise RuntimeError("the engine ended a sequence without a finish reason")
