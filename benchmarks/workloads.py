"""The requests that the load sends, and the check that each reply must pass."""

from dataclasses import dataclass

import msgspec

from benchmarks.failures import Failed, Refused
from benchmarks.scripted import script

SERIAL = "<serial>"
_ASKING_FOR: dict[str, dict[str, object]] = {
    "logprobs": {"logprobs": True},
    "tools": {"tools": [{"type": "function", "function": {"name": "note", "parameters": {}}}]},
}


class _Function(msgspec.Struct):
    arguments: str = ""


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None

    def text(self) -> str | None:
        if self.tool_calls:
            return self.tool_calls[0].function.arguments
        return self.content or self.reasoning


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Reply).decode


@dataclass(frozen=True)
class Workload:
    """One kind of request. Its bodies differ only in the serial number that starts the prompt."""

    path: bytes
    before_serial: bytes
    after_serial: bytes
    num_tokens: int
    stream: bool
    num_opening_events: int = 1  # in a stream, before its first token

    def body(self, serial: int) -> bytes:
        return b"%b%d%b" % (self.before_serial, serial, self.after_serial)

    def check(self, serial: int, status: int, body: bytes) -> None:
        """Raise unless this is the whole answer to request `serial`."""
        if status != 200:
            # Every workload is valid, so a worker's refusal means that the proxy sent a bad leg.
            own_refusal = 400 <= status < 500 and script.REFUSAL.encode() not in body
            failure = Refused if own_refusal else Failed
            raise failure(f"status {status}: {_excerpt(body)}")
        try:
            replies = [_decode(part) for part in (_events(body) if self.stream else [body])]
        except msgspec.DecodeError as error:
            raise Failed(f"not a completion ({error}): {_excerpt(body)}") from error
        text, finish_reason, usage = "", None, None
        for reply in replies:
            usage = reply.usage
            for choice in reply.choices:
                message = choice.message or choice.delta
                text += (message.text() if message else choice.text) or ""
                finish_reason = choice.finish_reason
        if text != "".join(script.answer_tokens(serial, self.num_tokens)):
            raise Failed(f"wrong text for request {serial}: {text[:200]!r}")
        if finish_reason != "length":
            raise Failed(f"wrong finish reason: {finish_reason}")
        if usage is None or usage.completion_tokens != self.num_tokens:
            raise Failed(f"wrong usage: {usage}")


def chat(
    size: int, *, num_tokens: int = 16, stream: bool = False, chunks: str | None = None
) -> Workload:
    """One user message of about `size` bytes. `chunks` is one of `script.CHUNKS`."""
    fields: dict[str, object] = {
        "messages": [{"role": "user", "content": f"{SERIAL} {script.prose(size)}"}]
    }
    if chunks is not None:
        fields |= {"user": chunks, **_ASKING_FOR.get(chunks, {})}
    return _workload(b"/v1/chat/completions", fields, num_tokens, stream)


def completion(size: int) -> Workload:
    """A prompt of plain words."""
    return _workload(b"/v1/completions", {"prompt": f"{SERIAL} {script.words(size)}"}, 16, False)


@dataclass(frozen=True, kw_only=True)
class _AcrossModels(Workload):
    heads: tuple[bytes, ...]  # `before_serial`, for each model

    def body(self, serial: int) -> bytes:
        return b"%b%d%b" % (self.heads[serial % len(self.heads)], serial, self.after_serial)


def across_models(workload: Workload, count: int) -> Workload:
    """The same requests, for each of `count` models in turn."""
    names = (script.model_name(number).encode() for number in range(count))
    heads = tuple(workload.before_serial.replace(script.MODEL.encode(), name) for name in names)
    return _AcrossModels(**vars(workload), heads=heads)


def token_ids(count: int, *, num_tokens: int = 16, stream: bool = False) -> Workload:
    """A completion whose prompt is `count` token ids."""
    prompt = msgspec.Raw(script.token_ids(0, count).replace(b"0", SERIAL.encode(), 1))
    return _workload(b"/v1/completions", {"prompt": prompt}, num_tokens, stream)


def _workload(path: bytes, prompt: dict[str, object], num_tokens: int, stream: bool) -> Workload:
    body = {"model": script.MODEL, **prompt, "max_tokens": num_tokens, "temperature": 0.7}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    before, after = msgspec.json.encode(body).split(SERIAL.encode())
    return Workload(path, before, after, num_tokens, stream)


def _events(body: bytes) -> list[bytes]:
    events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    if events[-1:] != [b"[DONE]"]:
        raise Failed(f"the stream did not end with [DONE]: {_excerpt(body[-200:])}")
    return events[:-1]


def _excerpt(body: bytes) -> str:
    return " ".join(body[:200].decode(errors="replace").split())
