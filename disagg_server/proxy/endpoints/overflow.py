"""Recognises each engine's refusal of a request that does not fit the model's context window."""

import re
from typing import NamedTuple

from disagg_server.common.core.errors import ApiError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

_PROMPT, _WINDOW = r"(?P<prompt>\d{1,10})", r"(?P<window>\d{1,10})"
# The first that matches is used, so those that count the prompt come first.
_REFUSALS = [
    re.compile(pattern).search
    for pattern in (
        # vLLM, whose wording differs by version.
        rf"context length is {_WINDOW} tokens.{{0,200}}?(?<!bound for) "
        rf"\(?{_PROMPT} (?:input tokens|in the messages)",
        rf"passed {_PROMPT} input tokens.{{0,200}}? context length is only {_WINDOW}",
        rf"prompt \(length {_PROMPT}\).{{0,200}}? maximum model length of {_WINDOW}",
        # SGLang.
        rf"input \({_PROMPT} tokens\) is longer than the model's context length \({_WINDOW}",
        rf"context length (?:of|is) {_WINDOW} tokens.{{0,200}}? {_PROMPT} tokens from the input",
        rf"Input length \({_PROMPT} tokens\) exceeds the maximum allowed length \({_WINDOW}",
        # TensorRT-LLM, and our own worker.
        rf"prompt length \({_PROMPT}.{{0,200}}? should not exceed max_\w+ \({_WINDOW}",
        rf"prompt has {_PROMPT} tokens.{{0,200}}? max_(?:seq|input)_len \({_WINDOW}",
        # The limit on the answer is itself too large, or the prompt was not counted.
        rf"cannot be greater than max_model_len=(?:max_total_tokens=)?{_WINDOW}",
        rf"is too large.{{0,200}}? supports at most {_WINDOW} completion tokens",
        rf"context length is (?:only )?{_WINDOW}",
    )
]


class Overflow(NamedTuple):
    """What a refusal says of the sizes, in tokens."""

    prompt: int | None  # vLLM stops counting early, so this may be too low
    window: int | None

    @property
    def prompt_may_fit(self) -> bool:
        """Whether the request might be accepted with a shorter answer."""
        return self.prompt is None or self.window is None or self.prompt < self.window

    def error(self) -> ApiError:
        """Agents compact their history on these words (Claude Code) or this code (Codex)."""
        message = "prompt is too long"
        if self.window is not None:
            message += f": {max(self.prompt or 0, self.window + 1)} tokens > {self.window} maximum"
        return ApiError(400, message, code=CONTEXT_LENGTH_EXCEEDED)


def read_overflow(error: ApiError) -> Overflow | None:
    """None if a worker's `error` is about something else."""
    if error.status not in (400, 413, 422):
        return None
    for search in _REFUSALS:
        if found := search(error.message):
            prompt = found.groupdict().get("prompt")
            return Overflow(int(prompt) if prompt else None, int(found["window"]))
    return Overflow(None, None) if error.code == CONTEXT_LENGTH_EXCEEDED else None
