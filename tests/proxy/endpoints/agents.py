"""An agent on each official SDK, behind one interface, so that a test covers both APIs."""

import json
import ssl
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}


@dataclass
class Turn:
    """What the SDK made of one answer."""

    reasoning: str
    text: str
    calls: list  # each a name and its arguments
    ending: str  # "done" or "length"
    usage: tuple  # prompt, cached and output tokens
    deltas: str = field(default="", compare=False)  # the text, as it was streamed


def _connect(sdk, client, url, key):
    # Reading the system's certificates would take longer than most tests.
    no_roots = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    http = sdk.DefaultAsyncHttpxClient(verify=no_roots, trust_env=False)
    return client(base_url=url, api_key=key, max_retries=0, http_client=http)


class ResponsesAgent:
    path, errors = "/v1/responses", openai.APIError
    hello = {"model": "m", "input": "Hi", "max_output_tokens": 4}  # noqa: RUF012

    def __init__(self, url, key="none"):
        self.sdk = _connect(openai, openai.AsyncOpenAI, f"{url}/v1", key)
        self.history = []

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    async def turn(self, *, stream, limit=99):
        """Get an answer, and add it to the history with a result for each call."""
        tools = [{"type": "function", "name": "look_up", "parameters": SCHEMA}]
        request = {"model": "m", "input": self.history, "tools": tools, "max_output_tokens": limit}
        deltas = ""
        if stream:
            async with self.sdk.responses.stream(**request) as events:
                async for event in events:
                    deltas += event.delta if event.type == "response.output_text.delta" else ""
            response = event.response
        else:
            response = await self.sdk.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        self.history += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "found"}
            for call in calls
        ]
        usage = response.usage
        return Turn(
            "".join(item.summary[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"completed": "done", "incomplete": "length"}[response.status],
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            deltas,
        )


class MessagesAgent:
    path, errors = "/v1/messages", anthropic.APIError
    hello = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}  # noqa: RUF012

    def __init__(self, url, key="none"):
        self.sdk = _connect(anthropic, anthropic.AsyncAnthropic, url, key)
        self.history = []

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    async def turn(self, *, stream, limit=99):
        tools = [{"name": "look_up", "input_schema": SCHEMA}]
        request = {"model": "m", "messages": self.history, "tools": tools, "max_tokens": limit}
        deltas = ""
        if stream:
            async with self.sdk.messages.stream(**request) as events:
                deltas = "".join([text async for text in events.text_stream])
                message = await events.get_final_message()
        else:
            message = await self.sdk.messages.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        self.history.append({"role": "assistant", "content": message.content})
        if calls:
            self.say(
                [{"type": "tool_result", "tool_use_id": c.id, "content": "found"} for c in calls]
            )
        usage, done = message.usage, "tool_use" if calls else "end_turn"
        cached = usage.cache_read_input_tokens
        return Turn(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {done: "done", "max_tokens": "length"}[message.stop_reason],
            (usage.input_tokens + cached, cached, usage.output_tokens),
            deltas,
        )


both_apis = pytest.mark.parametrize(
    "api", [ResponsesAgent, MessagesAgent], ids=["responses", "messages"]
)


def events_of(stream):
    """The events of a stream's bytes. Each must be named for its type."""
    events = []
    for block in stream.split(b"\n\n")[:-1]:
        name, data = block.splitlines()
        events.append(json.loads(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events
