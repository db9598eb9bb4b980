"""A client's JSON is split within limits, and what is beyond them is never built."""

import asyncio
import json
import tracemalloc

import pytest
from msgspec import Raw

from disagg_server.common.core.bounded import COUNTED_BYTES, MAX_KEYS, split_items, split_keys
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import encode
from disagg_server.common.core.request import (
    CHAT,
    COMPLETIONS,
    SMALL_FIELDS,
    check_chat_template,
    read_fields,
    request_of,
)
from disagg_server.common.core.scanner import MAX_PARTS
from disagg_server.proxy.dialects.sglang import Sglang
from disagg_server.proxy.pipeline.fan_out import fan_out

MANY = 300_000
small_and_large = pytest.mark.parametrize("padding", [0, COUNTED_BYTES])


def keys(count):
    return b",".join(b'"%x":0' % key for key in range(count))


def accept(body, path=COMPLETIONS):
    request = request_of(path, asyncio.run(read_fields(body, 128)), len(body), [])
    check_chat_template(request.fields)
    return asyncio.run(fan_out(request, Sglang(), 1024))


@small_and_large
def test_the_limit_on_keys_is_exact(padding):
    text = b"{%b}" % keys(MAX_KEYS)
    assert encode(split_keys(text + b" " * padding)) == text
    with pytest.raises(ApiError, match="more than 1024 fields"):
        split_keys(b"{%b}" % keys(MAX_KEYS + 1) + b" " * padding)


@small_and_large
def test_the_limit_on_items_is_exact(padding):
    text = Raw(b'[null,%b"", [0, 1], 0]' % (b" " * padding))
    for limit in (4, 5):
        assert list(map(bytes, split_items(text, limit))) == [b"null", b'""', b"[0, 1]", b"0"]
    assert split_items(text, 3) is None


SPELLINGS = [
    "".join(c.upper() if number >> i & 1 else c for i, c in enumerate("vllm")) + "_xargs"
    for number in range(16)
]
FLOODS = {
    "keys": (lambda: keys(MANY), "1024 fields"),
    "one key, repeated": (lambda: b'"a":0,' * MANY + b'"a":0', "1024 fields"),
    "a long key": (lambda: b'"%b":0' % (b"k" * MANY), "262144 characters"),
    "vllm_xargs": (lambda: b'"vllm_xargs":{%b}' % keys(MANY), "1024 fields"),
    "extra_args": (lambda: b'"sampling_params":{"extra_args":{%b}}' % keys(MANY), "1024 fields"),
    "spellings": (
        lambda: b",".join(b'"%b":{%b}' % (name.encode(), keys(100)) for name in SPELLINGS),
        "1024 fields",
    ),
    "template": (lambda: b'"chat_template_kwargs":{%b}' % keys(MANY), "1024 fields"),
    "prompts": (lambda: b'"prompt":[%b""]' % (b'"a",' * MANY), "1024 hand-offs"),
    "numbers among prompts": (lambda: b'"prompt":["a"%b]' % (b",0" * MANY), "1024 hand-offs"),
    "brackets": (lambda: b'"x":[%b0]' % (b"[]," * MAX_PARTS), "1048576 lists, objects and"),
    "copies": (lambda: b'"n":1024,"x":"%b"' % (b"a" * (2 << 20)), "2048 MiB, and the limit is"),
    **{
        name: (lambda name=name: b'"%b":[%b0]' % (name.encode(), b"0," * MANY), f"`{name}` is larg")
        for name in sorted(SMALL_FIELDS)
    },
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_refused_by_a_stated_limit_in_little_memory(flood):
    make, message = FLOODS[flood]
    body = b'{"prompt":"Hi",%b}' % make()
    split_items(Raw(b"[]".ljust(MANY)), 1024)  # builds a decoder, once for the process
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=message) as refusal:
            accept(body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refusal.value.status == 400
    assert peak < 1 << 20


def test_a_long_list_that_is_not_one_item_for_each_prompt_is_passed_on():
    salts = b"[%b0]" % (b"0," * MANY)
    parts = accept(b'{"prompt":["a","b"],"cache_salt":%b}' % salts)
    assert [bytes(part.fields["cache_salt"]) for part in parts] == [salts, salts]


@pytest.mark.slow
def test_large_ordinary_bodies_pass():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(5000)}}
    chat = {
        "messages": turn * 20_000,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}] * 4,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "chat_template_kwargs": {"documents": ["text " * 1000] * 100},
        "logit_bias": dict.fromkeys(range(150_000), -100),
        "n": 8,
    }
    assert len(accept(json.dumps(chat).encode(), CHAT)) == 8
    ids = list(range(1_000_000))
    assert len(accept(json.dumps({"prompt": ids}).encode())) == 1
    batch = {"prompt": [ids[:1000]] * 1024, "cache_salt": ["salt " * 1000] * 1024}
    assert len(accept(json.dumps(batch).encode())) == 1024
