"""The bodies: each is built for a size, and says which status it should get."""

import gzip
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks.scripted import script

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_MB = 1_000_000


@dataclass(frozen=True)
class Shape:
    """One kind of body. `build` takes the size in bytes, which it need only come near."""

    name: str
    build: Callable[[int], bytes]
    status: int
    path: str = COMPLETIONS
    size: int | None = None  # if not the size that the command was given
    samples: int = 1
    gzipped: bool = False
    at_once: int = 1
    settings: Mapping[str, object] = field(default_factory=dict)

    def body(self, size: int) -> bytes:
        is_chat = self.path not in (COMPLETIONS, "/tokenize")
        prompt = b'"messages":[{"role":"user","content":"Hi"}]' if is_chat else b'"prompt":"Hi"'
        body = b'{"n":%d,%b,%b}' % (self.samples, prompt, self.build(size))
        return gzip.compress(body, 6) if self.gzipped else body


def _repeat(before: bytes, unit: bytes, after: bytes) -> Callable[[int], bytes]:
    return lambda size: before + unit * (size // len(unit)) + after


def _keys(before: bytes = b"", after: bytes = b"") -> Callable[[int], bytes]:
    def build(size: int) -> bytes:
        width = len(b"%x" % (size // 10))
        count = size // (width + 5)
        return before + b",".join(b'"%0*x":0' % (width, key) for key in range(count)) + after

    return build


def _token_ids(size: int) -> bytes:
    return b'"prompt":' + script.token_ids(1, size // 6)


def _in_chat(unit: bytes) -> Callable[[int], bytes]:
    """After enough messages for the proxy to check the depth of the whole chat."""
    start = b'"messages":[' + b'{"role":"user","content":"Hi"},' * 200
    return _repeat(start + b'{"role":"user","content":"', unit, b'"}]')


_SENTENCE = b"The keeper trimmed the lamp and went down for bread.\\n"
_TURN = (
    b'{"role":"assistant","tool_calls":[{"id":"1","type":"function","function":'
    b'{"name":"read","arguments":"{\\"path\\": \\"log\\"}"}}]},'
    b'{"role":"tool","tool_call_id":"1","content":"%b"},' % (_SENTENCE * 20)
)
_AGENT_CHAT = _repeat(b'"messages":[', _TURN, b"{}]")
_TEXT_TURN = b'{"role":"assistant","content":"Go on."},{"role":"user","content":"%b"}' % (
    _SENTENCE * 20
)
_AGENT_MESSAGES = _repeat(
    b'"model":"m","max_tokens":1,"messages":[{"role":"user","content":"Hi"}',
    b"," + _TEXT_TURN,
    b"]",
)
_AGENT_INPUT = _repeat(
    b'"model":"m","input":[{"role":"user","content":"Hi"}', b"," + _TEXT_TURN, b"]"
)
_BY_CACHE = {"router": {"type": "kv_cache_aware"}}
_BY_CONVERSATION = {"router": {"type": "conversation"}}
_IMAGE = (
    b'"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:;base64,'
)

_IMAGE_BLOCK = (
    b'"model":"m","max_tokens":1,"messages":[{"role":"user","content":[{"type":"image","source":'
    b'{"type":"base64","media_type":"image/png","data":"'
)

text = _repeat(b'"prompt":"', _SENTENCE, b'"')

SHAPES = (
    Shape("token ids", _token_ids, 200, size=6 * _MB),
    Shape("token ids, routed by cache", _token_ids, 200, size=6 * _MB, settings=_BY_CACHE),
    Shape("agent chat", _AGENT_CHAT, 200, CHAT, 8 * _MB),
    Shape("agent chat, routed by cache", _AGENT_CHAT, 200, CHAT, 8 * _MB, settings=_BY_CACHE),
    Shape("agent chat, as messages", _AGENT_MESSAGES, 200, "/v1/messages", 8 * _MB),
    Shape("agent chat, as responses", _AGENT_INPUT, 200, "/v1/responses", 8 * _MB),
    Shape("text, routed by cache", text, 200, settings=_BY_CACHE),
    Shape("inline image", _repeat(_IMAGE, b"AbC9", b'"}}]}]'), 200, CHAT),
    Shape(
        "inline image, as messages",
        _repeat(_IMAGE_BLOCK, b"AbC9", b'"}}]}]'),
        200,
        "/v1/messages",
        8 * _MB,
    ),
    Shape("n 1024, 100,000 keys", _keys(), 400, size=_MB, samples=1024),
    Shape("n 1024, 8 kB of text", text, 200, size=8000, samples=1024),
    Shape("n 1024, 1,000 keys", _keys(), 200, size=8000, samples=1024),
    Shape("n 1024, 900 kB of text", text, 200, size=900_000, samples=1024),
    Shape("n 1024, large text", text, 400, samples=1024),
    Shape("keys", _keys(), 400),
    Shape("keys, relayed", _keys(), 400, "/tokenize"),
    Shape("one key, repeated", _repeat(b"", b'"a":0,', b'"a":0'), 400),
    Shape("one long key", _repeat(b'"', b"k", '\N{ROCKET}":0'.encode()), 400),
    Shape("keys in vllm_xargs", _keys(b'"vllm_xargs":{', b"}"), 400),
    Shape("keys in chat_template_kwargs", _keys(b'"chat_template_kwargs":{', b"}"), 400, CHAT),
    Shape("keys in stream_options", _keys(b'"stream_options":{', b"}"), 400),
    Shape("keys in response_format", _keys(b'"response_format":{', b"}"), 200, size=8 * _MB),
    Shape(
        "keys in conversation_params",
        _keys(b'"conversation_params":{', b"}"),
        400,
        settings=_BY_CONVERSATION,
    ),
    Shape(
        "keys in response_format, streamed",
        _keys(b'"stream":true,"response_format":{', b"}"),
        200,
        size=8 * _MB,
    ),
    Shape("stop strings", _repeat(b'"stop":[', b'"ab",', b'"ab"]'), 400),
    Shape("items in logprobs", _repeat(b'"echo":true,"logprobs":[', b"0.5,", b"0]"), 400),
    Shape(
        "salts", _repeat(b'"prompt":["a","b"],"cache_salt":[', b'"ab",', b'""]'), 200, size=4 * _MB
    ),
    Shape("tiny prompts", _repeat(b'"prompt":[', b'"a",', b'"a"]'), 400),
    Shape("tiny messages", _repeat(b'"messages":[', b"{},", b"{}]"), 400, CHAT),
    Shape(
        "tiny images, routed by cache",
        _repeat(b'"messages":[{"content":[', b'"image_url",', b"0]}]"),
        200,
        CHAT,
        8 * _MB,
        settings=_BY_CACHE,
    ),
    Shape("brackets", _repeat(b'"x":[', b"[" * 126 + b"]" * 126 + b",", b"0]"), 400),
    Shape("brackets, within the limit", _repeat(b'"x":[', b"[],", b"0]"), 200, size=3 * _MB),
    Shape("escaped quotes", _in_chat(b'\\"'), 200, CHAT),
    Shape("backslashes", _in_chat(b"\\\\"), 200, CHAT),
    Shape("white space", _repeat(b'"prompt":[', b" ", b'"a"]'), 200),
    Shape("zeros", _repeat(b'"prompt":[', b"0,", b"0]"), 200),
    Shape("one huge number", _repeat(b'"seed":', b"9", b""), 400),
    Shape(
        "huge token ids, routed by cache",
        _repeat(b'"prompt":[', b"9" * 4000 + b",", b"0]"),
        200,
        settings=_BY_CACHE,
    ),
    Shape("gzipped text", text, 200, gzipped=True),
    Shape(
        "16 zip bombs of 200 MB",
        lambda _: text(200 * _MB),
        413,
        size=700_000,
        gzipped=True,
        at_once=16,
    ),
)
