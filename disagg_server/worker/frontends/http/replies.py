"""OpenAI's reply shapes, whole and streamed, with TensorRT-LLM's additions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from disagg_server.common.core.sse import DONE
from disagg_server.worker.engine import Handoff, Token, Tokenizer
from disagg_server.worker.frontends.http.guides import forces_call
from disagg_server.worker.frontends.http.parse import ParsedRequest
from disagg_server.worker.frontends.http.schema import ChatBody
from disagg_server.worker.frontends.http.tool_calls import ToolCallParser, whole_calls
from disagg_server.worker.frontends.text import INCOMPLETE, TextDelta
from disagg_server.worker.kv.handoff import DisaggregatedParams, ranked_logprobs, to_params
from disagg_server.worker.model import pack_tokens

Json = dict[str, Any]


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class Reply(ABC):
    """Builds one request's reply. Pass every delta to `stream`, or every delta to `collect`."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]
    NO_TEXT: ClassVar[Json]

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer) -> None:
        self._parsed = parsed
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "object": self.CHUNK if parsed.body.stream else self.WHOLE,
            "created": int(time.time()),
            "model": model,
        }
        self._collected: list[list[TextDelta]] = [[] for _ in parsed.requests]
        self._started: set[int] = set()
        self._prompt_tokens = sum(
            len(request.prompt) for request in parsed.requests[:: parsed.samples]
        )
        self._cached_tokens = self._completion_tokens = 0
        options = parsed.body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._final_usage and options.continuous_usage_stats)

    def collect(self, index: int, delta: TextDelta) -> None:
        self._count(index, delta)
        self._collected[index].append(delta)

    def whole(self) -> bytes:
        choices = []
        for index, deltas in enumerate(self._collected):
            text = "".join(delta.text for delta in deltas)
            choices.append(self._choice(index, self._content(index, text), deltas))
        reply = {**self._head, "choices": choices, "usage": self._usage()}
        params = self._parsed.body.disaggregated_params
        if params and params.request_type == "context_only":
            choices[0]["disaggregated_params"] = _handoff(params, self._collected[0][0])
            reply |= self._prompt_ids(params, self._parsed.requests[0].prompt)
        elif self._parsed.body.return_prompt_token_ids:
            reply["prompt_token_ids"] = self._parsed.requests[0].prompt
        return msgspec.json.encode(reply)

    def stream(self, index: int, delta: TextDelta) -> bytes:
        """The events for one delta: none while its text is held back."""
        events = b""
        if self._count(index, delta) and (opening := self._opening(index)):
            events += self._chunk(self._choice(index, opening, []))
        piece = self._piece(index, delta)
        if piece or delta.finish_reason or (delta.token and delta.token.logprobs):
            events += self._chunk(self._choice(index, piece or self.NO_TEXT, [delta]))
        return events

    def end_of_stream(self) -> bytes:
        if not self._final_usage:
            return DONE
        return event({**self._head, "choices": [], "usage": self._usage()}) + DONE

    @abstractmethod
    def _content(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _piece(self, index: int, delta: TextDelta) -> Json | None:
        """What a delta adds to a streamed choice, if anything."""

    @abstractmethod
    def _opening(self, index: int) -> Json | None:
        """What a streamed choice starts with, ahead of its first token."""

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json: ...

    def _finish_reason(self, index: int, delta: TextDelta) -> str | None:
        return delta.finish_reason

    def _prompt_ids(self, params: DisaggregatedParams, prompt: Sequence[int]) -> Json:
        return {"prompt_token_ids": prompt}

    def _count(self, index: int, delta: TextDelta) -> bool:
        """Add a delta to the usage, and say whether it is the first of its choice."""
        self._completion_tokens += delta.token is not None
        if index in self._started:
            return False
        self._started.add(index)
        if index % self._parsed.samples == 0:
            self._cached_tokens += delta.cached_tokens
        return True

    def _choice(self, index: int, content: Json, deltas: Sequence[TextDelta]) -> Json:
        wanted = deltas and self._parsed.requests[index].sampling.logprobs is not None
        tokens = [delta.token for delta in deltas if delta.token]
        return {
            "index": index,
            **content,
            "logprobs": self._logprobs(index, tokens) if wanted else None,
            "finish_reason": self._finish_reason(index, deltas[-1]) if deltas else None,
            "stop_reason": deltas[-1].stop_reason if deltas else None,
        }

    def _chunk(self, choice: Json) -> bytes:
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage()
        return event(chunk)

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = self._prompt_tokens, self._cached_tokens
        params = self._parsed.body.disaggregated_params
        if params and params.ctx_usage:
            prompt_tokens = params.ctx_usage.prompt_tokens
            cached_tokens = params.ctx_usage.cached_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _spell(self, token_id: int) -> str:
        # Decode after another token, because some tokenizers strip a text's leading space.
        before = self._tokenizer.decode(self._anchor, skip_special_tokens=False)
        text = self._tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
        return text.removeprefix(before)

    @cached_property
    def _anchor(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False)


class CompletionReply(Reply):
    """A reply in the format of `/v1/completions`."""

    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"
    NO_TEXT: ClassVar[Json] = {"text": ""}

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(parsed, model, tokenizer)
        self._offsets = [0] * len(parsed.requests)

    def _content(self, index: int, text: str) -> Json:
        return {"text": self._parsed.echoes[index // self._parsed.samples] + text}

    def _piece(self, index: int, delta: TextDelta) -> Json | None:
        return {"text": delta.text} if delta.text else None

    def _opening(self, index: int) -> Json | None:
        echo = self._parsed.echoes[index // self._parsed.samples]
        return {"text": echo} if echo else None

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            assert token.logprobs
            text = self._spell(token.id)
            top = {self._spell(id): logprob for id, logprob in token.logprobs.top}
            columns["tokens"].append(text)
            columns["token_logprobs"].append(token.logprobs.logprob)
            columns["top_logprobs"].append(top | {text: token.logprobs.logprob})
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(text)
        return columns


class ChatReply(Reply):
    """A reply in the format of `/v1/chat/completions`."""

    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"
    NO_TEXT: ClassVar[Json] = {"delta": {"content": ""}}

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(parsed, model, tokenizer)
        body = parsed.body
        assert isinstance(body, ChatBody)
        self._parsers: list[ToolCallParser] = []  # for each choice, if it may call tools
        if body.tools and body.tool_choice != "none":
            self._parsers = [ToolCallParser(forced=forces_call(body)) for _ in parsed.requests]

    def _content(self, index: int, text: str) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if self._parsers and (found := self._parsers[index].add(text, last=True)).calls:
            message |= {"content": found.content or None, "tool_calls": whole_calls(found.calls)}
        return {"message": message}

    def _piece(self, index: int, delta: TextDelta) -> Json | None:
        if not self._parsers:
            return {"delta": {"content": delta.text}} if delta.text else None
        found = self._parsers[index].add(delta.text, last=bool(delta.finish_reason))
        parts = {"content": found.content, "tool_calls": found.calls}
        return {"delta": {k: v for k, v in parts.items() if v}} if any(parts.values()) else None

    def _finish_reason(self, index: int, delta: TextDelta) -> str | None:
        reason = delta.finish_reason
        return self._parsers[index].finish_reason(reason) if self._parsers else reason

    def _opening(self, index: int) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        content = []
        for token in tokens:
            assert token.logprobs
            top = [self._entry(*pair) for pair in token.logprobs.top]
            content.append({**self._entry(token.id, token.logprobs.logprob), "top_logprobs": top})
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        text = self._spell(token_id)
        data = None if INCOMPLETE in text else list(text.encode())
        return {"token": text, "logprob": logprob, "bytes": data}

    def _prompt_ids(self, params: DisaggregatedParams, prompt: Sequence[int]) -> Json:
        if params.return_prompt_token_ids_b64:
            return {"prompt_token_ids": None, "prompt_token_ids_b64": pack_tokens(prompt)}
        return super()._prompt_ids(params, prompt)


def _handoff(asked: DisaggregatedParams, delta: TextDelta) -> DisaggregatedParams:
    """A context reply's hand-off. Null fields stay, so the proxy learns which ones we support."""
    handoff = delta.handoff or Handoff()
    if delta.handoff is None and delta.token:  # the answer has ended, so no KV cache is held
        handoff = Handoff(
            first_tokens=(delta.token.id,), first_logprobs=ranked_logprobs(delta.token)
        )
    params = to_params(handoff, "context_only")
    params.disagg_request_id, params.schedule_style = asked.disagg_request_id, asked.schedule_style
    return params
