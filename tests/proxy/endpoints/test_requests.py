"""The chat that each kind of request becomes."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import encode, split_object
from disagg_server.proxy.endpoints.messages import request as messages_api
from disagg_server.proxy.endpoints.reading import read
from disagg_server.proxy.endpoints.responses import request as responses_api
from disagg_server.proxy.endpoints.responses.items import (
    as_item_list,
    decode_items,
    encode_reasoning,
)

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}


def from_messages(*messages, **fields):
    body = {"model": "m", "max_tokens": 9, "messages": list(messages) or [HI], **fields}
    translation = asyncio.run(messages_api.to_chat(split_object(json.dumps(body, indent=1))))
    return json.loads(encode(translation.chat))


def from_responses(*items, **fields):
    fields = split_object(json.dumps({"model": "m", "input": items or "Hi", **fields}, indent=1))
    responses_api.check_supported(fields)
    fields["input"] = read(fields, "input", as_item_list) or Raw(b"[]")
    translation, _ = asyncio.run(responses_api.to_chat(fields, read(fields, "input", decode_items)))
    return json.loads(encode(translation.chat))


def text(words, **more):
    return {"type": "text", "text": words, **more}


def message(role, *content):
    return {"role": role, "content": list(content)}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_a_plain_request_gains_nothing_and_loses_what_has_no_effect():
    dropped = {"metadata": {"a": "b"}, "service_tier": "auto", "n": 2, "kv_transfer_params": {}}
    kept = {"temperature": 0, "top_k": 5, "cache_salt": "s"}
    wanted = {"model": "m", "messages": [HI], **kept}
    assert from_responses(**dropped, **kept, top_p=None) == wanted
    assert from_messages(**dropped, **kept) == wanted | {"max_completion_tokens": 9}
    for chat in (from_responses(stream=True), from_messages(stream=True)):
        assert (chat["stream"], chat["stream_options"]) == (True, {"include_usage": True})


def test_claude_codes_history():
    cached = {"cache_control": {"type": "ephemeral"}}
    chat = from_messages(
        message("user", text("Look"), text("here", **cached)),
        message("system", text("Reminder")),
        message(
            "assistant",
            {"type": "thinking", "thinking": "Hm", "signature": "x"},
            {"type": "redacted_thinking", "data": "x"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            text("On it"),
            {"type": "tool_use", "id": "a", "name": "f", "input": {}},
            {"type": "tool_use", "id": "b", "name": "f", "input": {}},
        ),
        message(
            "user",
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "content": [{"type": "image", "source": SOURCE}],
            },
            {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
        ),
        {"role": "system", "content": "Late"},
        system=[
            text("x-anthropic-billing-header: cc_version=2; cch=1f;"),
            text("Be"),
            text("kind"),
        ],
    )
    assert chat["messages"] == [
        {"role": "system", "content": "Be\n\nkind"},
        {"role": "user", "content": "Look\n\nhere\n\nReminder"},
        {
            "role": "assistant",
            "content": "On it",
            "reasoning_content": "Hm",
            "tool_calls": [call("a", "f", "{}"), call("b", "f", "{}")],
        },
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "tool", "tool_call_id": "b", "content": "Error:\n\nNo\n\nLate"},
        {"role": "user", "content": [IMAGE]},
    ]


def test_the_billing_line_also_leaves_a_system_string():
    chat = from_messages(system='x-anthropic-billing-header: cch="1\\n";\n\nBe kind')
    assert chat["messages"][0] == {"role": "system", "content": "Be kind"}


def test_blocks_that_change_the_tools():
    def tool(name, **more):
        return {"name": name, "input_schema": SCHEMA, **more}

    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    found = {"type": "tool_reference", "tool_name": "deferred"}
    chat = from_messages(
        message("user", {"type": "tool_result", "tool_use_id": "a", "content": [found]}),
        message(
            "system",
            change("addition", type="tool_definition", definition=tool("new")),
            change("removal", type="tool_reference", name="gone"),
            change("removal", type="tool_reference", name="back"),
            change("addition", type="tool_reference", name="back"),
        ),
        tools=[
            *(tool("gone"), tool("back"), tool("deferred", defer_loading=True)),
            {"type": "web_search_20250305", "name": "web_search"},
        ],
    )
    assert [each["function"]["name"] for each in chat["tools"]] == ["deferred", "new", "back"]
    assert "deferred" in chat["messages"][0]["content"]


def test_documents_that_are_text():
    plain = {"type": "document", "title": "T", "source": {"type": "text", "data": "one"}}
    result = {"type": "search_result", "source": "here", "content": [text("two")]}
    [only] = from_messages(message("user", plain, result))["messages"]
    assert only["content"] == "T\n\none\n\nhere\n\ntwo"


def test_a_last_assistant_message_is_continued():
    chat = from_messages(HI, {"role": "assistant", "content": "{"})
    assert (chat["continue_final_message"], chat["add_generation_prompt"]) == (True, False)


def test_results_directly_follow_their_calls():
    def said(chat):
        return [(each["role"], each["content"]) for each in chat["messages"][1:]]

    use = message("assistant", {"type": "tool_use", "id": "a", "name": "f", "input": {}})
    result = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
    called = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    note, reply = {"role": "developer", "content": "Note"}, {"role": "assistant", "content": "So"}
    wanted = [("assistant", ""), ("tool", "ok"), ("user", "Note")]
    assert said(from_messages(HI, use, message("user", text("Note"), result))) == wanted
    assert said(from_responses(HI, called, note, output)) == wanted
    unanswered = [("assistant", ""), ("user", "Note"), ("assistant", "So")]
    assert said(from_responses(HI, called, note, reply)) == unanswered


def test_codexs_history():
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: X"}},
        {"type": "namespace", "name": "mcp", "tools": [{"type": "function", "name": "f"}]},
    ]
    image = {"type": "input_image", "image_url": IMAGE["image_url"]["url"]}
    chat = from_responses(
        {"role": "developer", "content": "Rules"},
        message("user", {"type": "input_text", "text": "Look"}, image),
        {"type": "compaction", "encrypted_content": "gAAA"},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {
            "type": "reasoning",
            "content": None,
            "encrypted_content": encode_reasoning("Hé".encode()),
        },
        message("assistant", {"type": "output_text", "text": "On it"}) | {"type": "message"},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "mcp", "arguments": ""},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "ok"},
        {"role": "developer", "content": "Late"},
        instructions="Be kind",
        tools=tools,
    )
    assert chat["messages"] == [
        {"role": "system", "content": "Be kind\n\nRules"},
        {"role": "user", "content": [text("Look"), IMAGE]},
        {
            "role": "assistant",
            "content": "On it",
            "reasoning_content": "Hé",
            "tool_calls": [call("a", "mcp__f", "{}"), call("b", "patch", '{"input":"+x"}')],
        },
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "tool", "tool_call_id": "b", "content": "ok\n\nLate"},
        {"role": "user", "content": [IMAGE]},
    ]
    patch, member = (tool["function"] for tool in chat["tools"])
    assert (patch["parameters"]["required"], member["name"]) == (["input"], "mcp__f")
    assert "start: X" in patch["description"]


@pytest.mark.parametrize(
    ("messages", "responses", "wanted"),
    [
        ({"type": "auto"}, "auto", None),
        ({"type": "none"}, "none", "none"),
        ({"type": "any"}, "required", "required"),
        (
            {"type": "tool", "name": "f"},
            {"type": "function", "name": "f"},
            {"type": "function", "function": {"name": "f"}},
        ),
    ],
)
def test_tool_choice(messages, responses, wanted):
    for chat in (
        from_messages(tools=[{"name": "f", "input_schema": SCHEMA}], tool_choice=messages),
        from_responses(
            tools=[{"type": "function", "name": "f", "parameters": SCHEMA}], tool_choice=responses
        ),
    ):
        assert (chat["tools"], chat.get("tool_choice")) == ([FUNCTION], wanted)


def test_allowed_tools():
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[:1]}
    chat = from_responses(tools=tools, tool_choice=choice)
    assert (chat["tools"], chat["tool_choice"]) == ([FUNCTION], "required")


def test_structured_output_and_reasoning():
    format = {"type": "json_schema", "schema": SCHEMA}
    for chat in (
        from_messages(output_config={"format": format, "effort": "max"}),
        from_responses(text={"format": format | {"strict": True}}, reasoning={"effort": "xhigh"}),
    ):
        schema = {"name": "output", "schema": SCHEMA, "strict": True}
        assert chat["response_format"] == {"type": "json_schema", "json_schema": schema}
        assert chat["reasoning_effort"] == "high"
    for chat in (
        from_messages(thinking={"type": "disabled"}, output_config={"effort": "high"}),
        from_responses(reasoning={"effort": "none"}),
    ):
        assert chat["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False}
        assert "reasoning_effort" not in chat


FILE = {"type": "file", "file_id": "f"}


@pytest.mark.parametrize(
    ("translate", "history", "fields", "param", "words"),
    [
        (from_responses, [], {"background": True}, "background", "not supported"),
        (from_responses, [], {"conversation": "c"}, "conversation", "previous_response_id"),
        (from_responses, [], {"prompt": {"id": "p"}}, "prompt", "instructions"),
        (from_responses, [], {"model": None}, "model", "required"),
        (from_responses, [], {"input": []}, "input", "one or more"),
        (from_responses, [], {"input": 5}, "input", "array"),
        (from_responses, [], {"tool_choice": "required"}, "tool_choice", "hosted"),
        (from_responses, [], {"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        (from_responses, [], {"text": {"format": {"type": "json_schema"}}}, "text", "schema"),
        (from_responses, [HI, {"type": "computer_call"}], {}, "input[1]", "computer_call"),
        (from_responses, [message("user", {"type": "input_file"})], {}, "input[0]", "input_file"),
        (from_responses, [message("user", {"type": "input_image"})], {}, "input[0]", "file_id"),
        (from_responses, [HI, {"role": "user"}], {}, "input[1]", "needs `content`"),
        (from_messages, [], {"max_tokens": None}, "max_tokens", "required"),
        (from_messages, [], {"max_tokens": 0}, "max_tokens", ">= 1"),
        (from_messages, [], {"tools": [FUNCTION]}, "tools", "input_schema"),
        (from_messages, [], {"system": 5}, "system", "array"),
        (from_messages, [{"role": "tool", "content": ""}], {}, "messages", "tool"),
        (from_messages, [message("user", text(5))], {}, "messages[0].content", "string"),
        (
            from_messages,
            [message("user", {"type": "image", "source": FILE})],
            {},
            "messages[0].content",
            "`file`",
        ),
    ],
)
def test_a_refusal_names_its_cause(translate, history, fields, param, words):
    with pytest.raises(ApiError, match=words) as refusal:
        translate(*history, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


_KINDS = [
    *("text", "image", "tool_use", "tool_result", "thinking", "document", "search_result"),
    *("tool_addition", "tool_removal", "message", "function_call", "function_call_output"),
    *("custom_tool_call", "reasoning", "input_text", "input_image", "function", "custom"),
    *("namespace", "base64", "content", "additional_tools"),
]
_KEYS = [
    *("content", "text", "source", "input", "id", "name", "call_id", "tool_use_id", "output"),
    *("arguments", "summary", "encrypted_content", "tool", "tools", "data", "description"),
]
_WORDS = st.sampled_from(["", 'é"\\', "disagg-v1:é", "disagg-v1:/w==", None, 1])
_PARTS = st.recursive(
    _WORDS,
    lambda inner: st.lists(
        st.builds(
            lambda kind, role, rest: {"type": kind, "role": role, **rest},
            st.sampled_from(_KINDS),
            st.sampled_from(["user", "assistant", "system"]),
            st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
        ),
        max_size=2,
    ),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(_PARTS, st.sampled_from(["user", "assistant", "system"]))
def test_any_shape_gives_a_chat_or_a_400(parts, role):
    for translate, fields in (
        (from_messages, {"messages": [{"role": role, "content": parts}]}),
        (from_messages, {"tools": parts}),
        (from_responses, {"input": parts}),
        (from_responses, {"tools": parts}),
    ):
        try:
            outcome = bool(translate(**fields)["messages"])
        except ApiError as error:
            outcome = error.status == 400
        assert outcome
