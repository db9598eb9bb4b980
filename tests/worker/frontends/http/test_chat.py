"""How tools, calls and results reach the prompt."""

import json

import msgspec
import pytest
from tokenizers import Tokenizer, models

from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.worker.frontends.http.chat import ChatRenderer, template_message
from disagg_server.worker.frontends.http.schema import ChatBody

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
WITH_TOOLS = (
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }} {{ m.tool_call_id }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}{% endfor %}"
)
CALL = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "Rain"}]},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "strict": True}}]


@pytest.fixture
def render(tmp_path):
    def render(template, messages):
        Tokenizer(models.BPE()).save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        body = msgspec.convert({"messages": messages, "tools": TOOLS}, ChatBody)
        renderer = ChatRenderer(HubTokenizer(tmp_path))
        return renderer.render(body, [template_message(message) for message in body.messages])

    return render


def test_a_template_that_knows_tools_renders_them(render):
    wanted = "(weather)[system ]Be brief.[user ]Weather?[assistant ]Köln[tool c1]Rain"
    assert render(WITH_TOOLS, MESSAGES) == wanted


def test_any_other_template_gets_them_as_text(render):
    prompt = render(PLAIN, MESSAGES)
    assert prompt.startswith("[system]Be brief.\n\nYou can call these functions:")
    assert '<tools>\n{"name": "weather"}\n</tools>' in prompt
    assert prompt.endswith(
        '[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
        "[user]<tool_response>\nRain\n</tool_response>"
    )


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS])
def test_a_later_turn_only_adds_to_the_end(render, template):
    assert render(template, MESSAGES).startswith(render(template, MESSAGES[:2]))
