"""A response, whole or streamed, boiled down so that two can be compared."""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    tool_calls: str = ""
    finish_reason: str | None = None
    logprob_tokens: list[str] = field(default_factory=list)
    prompt_logprobs: int = 0


@dataclass
class Outcome:
    """What a client can observe, less ids, times and where the chunks were cut."""

    status: int
    error: str | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    usage: tuple[int, int, int, int] | None = None  # prompt, completion, total, cached
    ids: int = 0
    dones: int = 0


def read_outcome(status: int, text: str) -> Outcome:
    outcome = Outcome(status)
    if text.lstrip().startswith("{"):
        parts = [json.loads(text)]
    else:
        data = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
        outcome.dones = data.count("[DONE]")
        parts = [json.loads(item) for item in data if item != "[DONE]"]
    outcome.ids = len({part["id"] for part in parts if "id" in part})
    for part in parts:
        _absorb(outcome, part)
    return outcome


def _absorb(outcome: Outcome, part: Json) -> None:
    if error := part.get("error") or part.get("message"):
        outcome.error = error["message"] if isinstance(error, dict) else error
    if usage := part.get("usage"):
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        counts = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
        outcome.usage = (*counts, cached)
    for found in part.get("choices", ()):
        choice = outcome.choices.setdefault(found["index"], Choice())
        message = found.get("message") or found.get("delta") or {}
        choice.text += found.get("text") or message.get("content") or ""
        choice.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            choice.tool_calls += (function.get("name") or "") + (function.get("arguments") or "")
        if reason := found.get("finish_reason"):
            choice.finish_reason = (choice.finish_reason or "") + reason  # so that two would show
        logprobs = found.get("logprobs") or {}
        choice.logprob_tokens += logprobs.get("tokens") or []
        choice.logprob_tokens += [entry["token"] for entry in logprobs.get("content") or ()]
        choice.prompt_logprobs += len(found.get("prompt_logprobs") or ())
