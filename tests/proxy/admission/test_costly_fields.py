"""A field is left unparsed where parsing it would cost too much."""

import json
import tracemalloc
from itertools import product

import pytest

from disagg_server.common.core import scanner
from disagg_server.common.core.request import CHAT
from disagg_server.proxy.pipeline.resume.rules import depends_on_output, has_tools, why_unsound
from tests.support.harness import MESSAGES, PROMPT, STREAM
from tests.support.parsing import parse_request
from tests.support.streams import dies


@pytest.mark.parametrize(
    ("name", "rule"),
    [("response_format", why_unsound), ("bad_words", depends_on_output), ("tools", has_tools)],
)
def test_a_large_field_counts_as_set(name, rule):
    request = parse_request(CHAT, json.dumps(MESSAGES | {name: ["ab"] * 100_000}).encode())
    tracemalloc.start()
    try:
        assert rule(request)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


async def test_a_chat_with_too_many_values_is_not_resumed(start):
    fleet = await start("vllm", generation=2)
    dies(fleet.d, 2)
    messages = [{"role": "user", "content": "Hi", "more": [0] * (1 << 19)}]
    assert "524288 commas" in (await fleet.post(MESSAGES | STREAM | {"messages": messages})).cut()


@pytest.mark.parametrize(("count", "sent"), [(4096, 1), (4097, 4097)])
async def test_a_very_long_history_is_not_stripped(start, count, sent):
    fleet = await start(gen_strip_message_history=True)
    (await fleet.post(MESSAGES | {"messages": MESSAGES["messages"] * count})).ok()
    assert len(fleet.d.bodies[0]["messages"]) == sent


ROUTES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": MESSAGES,
    "/tokenize": PROMPT,
    "/v1/messages": MESSAGES | {"max_tokens": 5},
    "/v1/responses": {"input": "Hi"},
}
FIELDS = (
    *("prompt", "messages", "input", "system", "instructions", "tools", "tool_choice", "text"),
    *("metadata", "model", "stop", "cache_salt", "response_format", "chat_template_kwargs"),
)
MALFORMED = (
    b"[%bx]" % (b"1," * 12_000),
    b'["%b" ""]' % (b"a" * 24_000),
    b'[{"role":"user","content":"%b",}]' % (b"a" * 24_000),
    b'{"type":"%b\\x"}' % (b"a" * 24_000),
    b'"%b\\x"' % (b"a" * 24_000),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "router"),
    [("trtllm", "kv_cache_aware"), ("vllm", "conversation"), ("sglang", "round_robin")],
)
async def test_a_malformed_value_that_was_not_validated_is_the_clients_fault(
    start, monkeypatch, engine, router
):
    monkeypatch.setattr(scanner, "VALIDATED_BYTES", 20_000)
    fleet = await start(engine, router={"type": router})
    for worker in fleet.workers:
        worker.refuses_malformed = True
    for (path, body), name, bad in product(ROUTES.items(), FIELDS, MALFORMED):
        content = json.dumps(body | {name: "?"}).encode().replace(b'"?"', bad)
        reply = await fleet.proxy.http.post(path, content=content)
        is_ignored = name not in body and path in ("/v1/messages", "/v1/responses")
        assert reply.status_code in (400, 200 if is_ignored else 400), (path, name, reply.text)
