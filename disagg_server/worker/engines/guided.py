"""Guided decoding for the engines in this process, with llguidance."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from disagg_server.worker.engine import Guide, RequestError

if TYPE_CHECKING:
    import llguidance
    from llguidance._lib import JsonCompileOptions

    from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer

# Free white space would let a model write blank lines until `max_tokens`.
_JSON_STYLE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class Matcher:
    """One sequence's position in its grammar."""

    def __init__(self, matcher: "llguidance.LLMatcher") -> None:
        self._matcher = matcher

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, banned: frozenset[int]) -> bytearray:
        """A byte for each token id, which is not zero if the token may come next."""
        mask = bytearray(self._matcher.compute_logit_bias())
        _check(self._matcher)
        for token in banned:
            mask[token] = 0
        if mask.count(0) == len(mask):
            raise RequestError("the request rules out every token that its grammar allows")
        return mask


class GrammarCompiler:
    """Compiles guides for one model's vocabulary."""

    def __init__(
        self, tokenizer: "HubTokenizer", vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids

    async def compile(self, guide: Guide) -> Matcher:
        """Raises RequestError. It runs in a thread, because a large grammar takes a second."""
        return await asyncio.to_thread(self._compile, guide)

    def _compile(self, guide: Guide) -> Matcher:
        from llguidance import LLMatcher, grammar_from

        try:
            match guide.kind:
                case "json_object" | "json_schema":
                    schema = guide.text or '{"type": "object"}'
                    grammar = LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE)
                case "regex" | "grammar" as kind:
                    grammar = grammar_from(kind, guide.text)
                case _:
                    raise ValueError(f"this engine does not support {guide.kind}")
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        except ValueError as error:
            raise _failed(str(error)) from None
        _check(matcher)
        return Matcher(matcher)

    @cached_property
    def _vocabulary(self) -> "llguidance.LLTokenizer":
        from llguidance import LLTokenizer

        source = self._tokenizer.path.read_text(encoding="utf-8-sig")
        return LLTokenizer(source, self._vocab_size, sorted(self._eos_token_ids))


def guided_features(grammars: GrammarCompiler | None) -> frozenset[str]:
    return frozenset(["guided_decoding"] if grammars else [])


def _check(matcher: "llguidance.LLMatcher") -> None:
    if matcher.is_error():
        raise _failed(matcher.get_error())


def _failed(cause: str) -> RequestError:
    first_line = cause.partition("\n")[0]  # the rest is a dump of the grammar
    return RequestError(f"guided decoding failed: {first_line}", param="guided_decoding")
