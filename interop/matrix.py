"""Kinds of request to which the proxy and a single server must give the same answer."""

import uuid
from collections.abc import Iterator

import httpx

from benchmarks.outcome import Json, Outcome, read_outcome

_FRANCE = "The capital of France is"
_HELLO = [{"role": "user", "content": "Name three colours."}]
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of Japan?"},
    {"role": "assistant", "content": "Tokyo."},
    {"role": "user", "content": "And of Italy?"},
]
_PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
_CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": _CITY, "strict": True}}
]
_SAMPLED = {"temperature": 1.0, "seed": 7}
# Makes a model that cannot reason write what a reasoning parser looks for.
_THOUGHT = "Here is my thought process: (red|blue)\\. Here is my response: (yes|no)\\."

KINDS: dict[str, Json] = {
    "completion": {"prompt": _FRANCE},
    "token prompt": {"prompt": [504, 3575, 282, 4649, 314]},
    "one-token prompt": {"prompt": [504]},
    "long prompt": {"prompt": "One, two, three, four, five. " * 12},
    "non-ASCII": {"prompt": "東京は日本の首都です。大阪は"},
    "default length": {"prompt": _FRANCE, "max_tokens": None},
    "chat": {"messages": _HELLO},
    "chat of several turns": {"messages": _TURNS},
    "content parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    "one token": {"prompt": _FRANCE, "max_tokens": 1},
    "one token of a chat": {"messages": _HELLO, "max_tokens": None, "max_completion_tokens": 1},
    "max_completion_tokens": {"messages": _HELLO, "max_tokens": 2, "max_completion_tokens": 5},
    "min_tokens": {"messages": _TURNS, "min_tokens": 7},
    "ignore_eos": {"messages": _TURNS, "ignore_eos": True},
    "stop string": {"prompt": _FRANCE, "stop": [" is"]},
    "stop at the first token": {"prompt": _FRANCE, "stop": " Paris"},
    "stop across the hand-off": {"prompt": _FRANCE, "stop": [" Paris."]},
    "stop token": {"prompt": _FRANCE, "stop_token_ids": [30]},
    "echo": {"prompt": _FRANCE, "echo": True},
    "echo with logprobs": {"prompt": _FRANCE, "echo": True, "logprobs": 1},
    "logprobs": {"prompt": _FRANCE, "logprobs": 2},
    "chat logprobs": {"messages": _HELLO, "logprobs": True, "top_logprobs": 2},
    "prompt logprobs": {"prompt": _FRANCE, "prompt_logprobs": 1},
    "penalties": {"prompt": "one one one one", "repetition_penalty": 1.5, "presence_penalty": 1},
    "seeded sample": {"prompt": _FRANCE, **_SAMPLED},
    "n of 3": {"prompt": _FRANCE, "n": 3, **_SAMPLED},
    "n of 2 in a chat": {"messages": _HELLO, "n": 2, **_SAMPLED},
    "list of one prompt": {"prompt": [_FRANCE]},
    "list of prompts": {"prompt": [_FRANCE, "Water boils at", "A week has"]},
    # No two start alike: whether one hits the KV of another depends on how they are batched.
    "list of token prompts": {"prompt": [[504, 3575, 282], [49, 1296]]},
    "list of prompts, n of 2": {"prompt": [_FRANCE, "A week has"], "n": 2, **_SAMPLED},
    "list of prompts with echo": {"prompt": [_FRANCE, "A week has"], "echo": True},
    "best_of": {"prompt": _FRANCE, "best_of": 2, **_SAMPLED},
    "beam search": {"prompt": _FRANCE, "use_beam_search": True, "n": 2, "max_tokens": 3},
    "tools on offer": {"messages": _HELLO, "tools": _TOOLS},
    "named tool": {
        "messages": [{"role": "user", "content": "How is the weather in Rome?"}],
        "tools": _TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "max_tokens": 60,
    },
    "reasoning": {"messages": _HELLO, "structured_outputs": {"regex": _THOUGHT}, "max_tokens": 40},
    "JSON mode": {"messages": _HELLO, "response_format": {"type": "json_object"}},
    "JSON schema": {
        "messages": _HELLO,
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": _CITY}},
        "max_tokens": 20,
    },
    "image": {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _PIXEL}}]}
        ]
    },
    "no usage": {"prompt": _FRANCE, "stream_options": None},
    "usage in every chunk": {
        "prompt": _FRANCE,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    },
    "min_tokens above max_tokens": {"prompt": _FRANCE, "min_tokens": 20},
    "prompt too long": {"prompt": [504] * 9000},
    "bad temperature": {"prompt": _FRANCE, "temperature": -1},
}

# The kinds that every engine must refuse. The model reads no images.
INVALID = ("image", "min_tokens above max_tokens", "prompt too long", "bad temperature")

# A `response_format` that gateways pass on, and that no grammar compiler takes.
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "c", "schema": {"type": "pear"}}}

# The part of a choice without which a kind would prove nothing.
EVIDENCE = {
    "named tool": "tool_calls",
    "reasoning": "reasoning",
    "logprobs": "logprob_tokens",
    "chat logprobs": "logprob_tokens",
    "echo with logprobs": "logprob_tokens",
    "prompt logprobs": "prompt_logprobs",
}


def forms(kind: str, model: str) -> Iterator[Json]:
    """The kind's request, unstreamed and then streamed."""
    body = {"model": model, "temperature": 0, "max_tokens": 8} | KINDS[kind]
    whole = {key: item for key, item in body.items() if key != "stream_options"}
    streamed = {"stream": True, "stream_options": {"include_usage": True}} | body
    for form in (whole, streamed):
        yield {key: item for key, item in form.items() if item is not None}


def name(kind: str, body: Json) -> str:
    return kind + (", streamed" if body.get("stream") else "")


def ask(http: httpx.Client, url: str, body: Json) -> Outcome:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    # With a salt of its own, no request finds another's KV: every transfer and count is its own.
    response = http.post(url + path, json=body | {"cache_salt": uuid.uuid4().hex})
    outcome = read_outcome(response.status_code, response.text)
    if outcome.usage is not None and body.get("n", 1) > 1:
        # vLLM counts a sample's hit on its sibling's KV when unstreamed, and not when streamed.
        outcome.usage = (*outcome.usage[:3], 0)
    return outcome
