"""A toy model for agents: it reasons, says a few words, and calls its first tool until it has
`ROUNDS` results. Each word depends on the whole conversation, so a wrong replay changes the answer.
"""

import itertools
import json
from dataclasses import dataclass

from tests.support.scripted.reasoner import ANSWER, END_THINK, THINK, WORD, Engine, detokenize
from tests.support.scripted.reasoner_fleet import ReasonerFleet

ROUNDS = 2
_CALL = [" <", "TOOL>", *'{"q":"', WORD, *'"}']


@dataclass
class AgentEngine(Engine):
    always_reasons: bool = True  # or else only if the request asks

    def _template(self, body):
        messages, start = list(body["messages"]), ""
        if body.get("continue_final_message"):
            start = messages.pop()["content"]
        return "[tools]" * ("tools" in body) + "".join(map(_render, messages)) + ANSWER + start

    def generate(self, body, prompt, draw):
        text = detokenize(prompt)
        calls = text.startswith("[tools]") and text.count("[tool]") < ROUNDS
        reasons = (
            self.always_reasons or "reasoning_effort" in body or "chat_template_kwargs" in body
        )
        self.outline = [THINK, WORD, WORD, END_THINK] * reasons + [WORD, WORD] + _CALL * calls
        return super().generate(body, prompt, draw)


def _render(message):
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    content = message["content"] if isinstance(message["content"], str) else "(image)"
    return f"[{message['role']}]{message.get('reasoning_content', '')}{content}{calls or ''}"


class AgentFleet(ReasonerFleet):
    """Makes a scripted fleet answer with that model."""

    def __init__(self, fleet):
        super().__init__(fleet)
        name = "trtllm" if fleet.engine == "generation_first" else fleet.engine
        self.engine = AgentEngine(name, [], reasoning_parser="prompt")
        self._calls = itertools.count(1)

    def _choice(self, body, steps):
        """A call's first fragment has its id and name, and a whole reply has it in one piece."""
        choice = super()._choice(body, steps)
        pieces = [step.arguments for step in steps if step.arguments is not None]
        if pieces[:1] == [""]:
            function = {"name": body["tools"][0]["function"]["name"], "arguments": "".join(pieces)}
            call = {"index": 0, "id": f"call_{next(self._calls)}", "type": "function"}
            choice["delta"]["tool_calls"] = [call | {"function": function}]
        return choice
