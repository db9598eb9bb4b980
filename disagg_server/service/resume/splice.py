"""A continuation's stream, edited to read as the rest of the one that the client has."""

from disagg_server.core import sse
from disagg_server.core.errors import ApiError
from disagg_server.core.fields import BAD_JSON, Fields, encode, is_set, value, without
from disagg_server.core.reply import split_reply, usage_of
from disagg_server.service.call import Call
from disagg_server.service.downstream import Sink

_SAID_ONCE = ("prompt_token_ids", "prompt_logprobs", "prompt_text")
_REASONING = ("reasoning", "reasoning_content")


class Splice:
    """A `Sink`. Continuations are rare, so it can afford to parse every chunk."""

    def __init__(self, sink: Sink, first_chunk: Fields, usage: Fields) -> None:
        """`usage` has the original prompt's counts."""
        self.repeat = ""  # what the client has, and the continuation will say again
        self.owed = ""  # the other way round: what is in the new prompt, and the client lacks
        self.reasoning: bool | None = None  # whether its first output must be reasoning
        self.offset = 0  # characters of the answer that are in the new prompt
        self.spent: int | None = None  # set if those were all the tokens allowed
        self.finished = False  # the client has had its finish reason
        self._sink = sink
        self._identity = {k: first_chunk[k] for k in ("id", "created") if k in first_chunk}
        self._usage = usage

    def reply(self, reply: Fields) -> None:
        raise AssertionError("only streams are resumed")

    def write(self, events: bytes) -> None:
        if edited := self._edit(events):
            self._sink.write(edited)

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        edited = self._edit(events)
        self._sink.end(edited, usage_chunk and self._place(usage_chunk))

    def follow(self, call: Call) -> None:
        self._sink.follow(call)

    def unfollow(self, call: Call) -> None:
        self._sink.unfollow(call)

    def _edit(self, events: bytes) -> bytes:
        edited = b""
        for _, data in sse.event_data(events):
            try:
                chunk = split_reply(data) if data else {}
                chunk["choices"] = list(filter(self._continue, chunk.get("choices", ())))
            except (*BAD_JSON, TypeError):  # the latter, if a field is of the wrong type
                raise _diverged("sent an event that is not a completion chunk") from None
            if chunk["choices"]:
                edited += sse.event(encode(self._place(chunk)))
        return edited

    def _place(self, chunk: Fields) -> Fields:
        chunk = without(chunk, *_SAID_ONCE) | self._identity
        if usage := usage_of(chunk):
            prompt_tokens = self._usage["prompt_tokens"]
            total = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
            generated = max(total - prompt_tokens, 0) if self.spent is None else self.spent
            counts = {"completion_tokens": generated, "total_tokens": prompt_tokens + generated}
            chunk["usage"] = without(usage, "prompt_tokens_details") | self._usage | counts
        return chunk

    def _continue(self, choice: Fields) -> bool:
        """Edit a choice, and say whether anything is left of it."""
        for name in _SAID_ONCE:
            choice.pop(name, None)
        delta, ends = value(choice, "delta"), is_set(choice, "finish_reason")
        holder, name = (delta, "content") if isinstance(delta, dict) else (choice, "text")
        if holder is delta:
            choice["delta"] = delta
            delta.pop("role", None)

        if self.spent is not None:  # the leg runs only for its usage
            if holder is delta:
                choice["delta"] = {"content": self.owed} if self.owed else {}
            else:
                choice["text"] = self.owed
            choice.update(logprobs=None, finish_reason="length")
            choice.pop("token_ids", None)
            return ends and not self.finished

        text = value(holder, name) or ""
        other = holder is delta and any(item for key, item in delta.items() if key != name)
        if text or other:
            self._check_phase(any(holder.get(key) for key in _REASONING))
        if self.owed and (text or ends):
            holder[name] = text = self.owed + text
            self.owed = ""
        if self.repeat and text:
            holder[name] = text = self._drop_repeat(text)
            if not text:
                return ends
        self._shift_offsets(choice)
        return bool(text or other or ends or value(choice, "token_ids") or _has_logprobs(choice))

    def _check_phase(self, reasoning: bool) -> None:
        """A worker that parses reasoning must have understood where in the answer it is."""
        expected, self.reasoning = self.reasoning, None
        if expected not in (None, reasoning):
            raise _diverged("mistook reasoning for the answer, or the answer for reasoning")

    def _drop_repeat(self, text: str) -> str:
        differs = (
            at for at, (old, new) in enumerate(zip(self.repeat, text, strict=False)) if old != new
        )
        shared = next(differs, min(len(self.repeat), len(text)))
        text, self.repeat = text[shared:], self.repeat[shared:]
        if text and self.repeat:
            if not self.repeat.isspace():
                raise _diverged("did not go on from the last word")
            self.repeat = ""
            return text.lstrip(" ")
        return text

    def _shift_offsets(self, choice: Fields) -> None:
        logprobs = value(choice, "logprobs")
        if isinstance(logprobs, dict) and logprobs.get("text_offset"):
            logprobs["text_offset"] = [at + self.offset for at in logprobs["text_offset"]]
            choice["logprobs"] = logprobs


def _has_logprobs(choice: Fields) -> bool:
    logprobs = value(choice, "logprobs")
    return isinstance(logprobs, dict) and any(logprobs.values())


def _diverged(how: str) -> ApiError:
    return ApiError(502, f"The next generation worker {how}.", code="resume_diverged")
