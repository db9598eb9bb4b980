"""From an engine's tokens to text: whole characters, cut at stop strings. For every front."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from disagg_server.worker.engine import Engine, FinishReason, Handoff, Request, Token, Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MAX_CONTEXT_TOKENS = 8


@dataclass(frozen=True, slots=True)
class TextOptions:
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True


@dataclass(slots=True)
class TextDelta:
    text: str  # may be empty, or belong to earlier tokens that had to be held back
    token: Token
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    cached_tokens: int
    handoff: Handoff | None


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after a few earlier ones."""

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
            known = self._prompt_text  # nothing was completed: the prompt really ends that way
        if text != self._context_text:
            self._set_context(self._context + self._pending)
        self._pending, self._prompt_text = [], None
        return text[len(known) :]

    def _set_context(self, tokens: list[int]) -> None:
        """Keep the fewest last tokens that give some text and start on a whole character."""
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
            end, start, stop = min(matches)  # the one that is complete first
            self._held = ""
            return text[: end if self._include_stop else start], stop
        cut = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))


async def generate_text(
    engine: Engine, tokenizer: Tokenizer, request: Request, options: TextOptions
) -> AsyncGenerator[TextDelta, None]:
    """One delta for each token. A stop string, or closing this, aborts the engine's request."""
    sampling = request.sampling
    detokenizer = Detokenizer(
        tokenizer, request.prompt, skip_special_tokens=options.skip_special_tokens
    )
    stops = StopStrings(options.stop, include_stop=options.include_stop)
    num_generated = 0
    async with aclosing(engine.generate(request)) as deltas:
        async for delta in deltas:
            num_generated += 1
            token, finish_reason, handoff = delta.token, delta.finish_reason, delta.handoff
            silent = finish_reason == "stop" and not options.include_stop
            text = "" if silent else detokenizer.add(token.id)
            # Half a character is only final if no generation leg is going to complete it.
            if finish_reason and not handoff:
                text += detokenizer.flush()
            stop_reason: str | int | None
            text, stop_reason = stops.add(text, armed=num_generated >= sampling.min_tokens)
            if stop_reason is not None:
                finish_reason = "stop"
                if handoff and not request.handoff.generation_first:
                    engine.release(handoff)
                    handoff = None
            elif finish_reason:
                text += stops.flush()
                stop_reason = token.id if token.id in sampling.stop_token_ids else None
            yield TextDelta(text, token, finish_reason, stop_reason, delta.cached_tokens, handoff)
            if finish_reason:
                return
