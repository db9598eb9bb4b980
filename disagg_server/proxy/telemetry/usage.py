"""The tokens that a tenant's request counts for: once, whatever it took to serve it."""

from collections.abc import Hashable
from typing import Annotated, Protocol

import msgspec

from disagg_server.common.core.fields import BAD_JSON

# Bounded, because one absurd count from a worker would distort a counter permanently.
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Tokens(msgspec.Struct, frozen=True, gc=False):
    """Of one request, or of one of its samples."""

    prompt: int = 0
    cached: int = 0  # of the prompt's
    output: int = 0


class Answer(Protocol):
    """One sample of a request, as far as it got."""

    def prompt_key(self) -> Hashable:
        """Equal for the samples of one prompt."""

    def tokens(self) -> Tokens: ...


class _Details(msgspec.Struct, gc=False):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: _Count
    completion_tokens: _Count | None = None  # an embedding has none
    prompt_tokens_details: _Details | None = None


_decode = msgspec.json.Decoder(_Usage).decode


def reported(usage: object) -> Tokens | None:
    """The counts in a reply's `usage`, if it has any."""
    try:
        found = _decode(usage) if isinstance(usage, msgspec.Raw) else msgspec.convert(usage, _Usage)
    except BAD_JSON:
        return None
    cached = found.prompt_tokens_details and found.prompt_tokens_details.cached_tokens
    return Tokens(found.prompt_tokens, cached or 0, found.completion_tokens or 0)


def counted(answers: list[Answer]) -> Tokens:
    """For a request that ended without its usage. A prompt counts once, as its coldest sample."""
    prompts: dict[Hashable, Tokens] = {}
    output = 0
    for answer in answers:
        tokens, key = answer.tokens(), answer.prompt_key()
        output += tokens.output
        if tokens.prompt and (key not in prompts or tokens.cached < prompts[key].cached):
            prompts[key] = tokens
    once = prompts.values()
    return Tokens(sum(each.prompt for each in once), sum(each.cached for each in once), output)
