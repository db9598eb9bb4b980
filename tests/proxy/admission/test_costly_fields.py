"""Resuming and stripping a history leave a field unparsed where parsing it would cost too much."""

import json
import tracemalloc

import pytest

from disagg_server.common.core.request import CHAT, parse_request
from disagg_server.proxy.pipeline.resume.rules import depends_on_output, has_tools, why_unsound
from tests.support.harness import MESSAGES, STREAM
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
