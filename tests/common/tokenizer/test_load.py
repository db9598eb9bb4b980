import json
import subprocess
import sys

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.load import TemplateFailed, load_tokenizer
from tests.support.model_hub import run, serving
from tests.support.tiny_models import write_model

LOAD = """
import sys
from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.load import load_tokenizer
assert not {"huggingface_hub", "jinja2", "tokenizers"} & sys.modules.keys()
for name in sys.argv[1:]:
    try:
        tokenizer = load_tokenizer(name)
        text = tokenizer.render_chat([], add_generation_prompt=True, template=None, variables={})
        print(text, tokenizer.encode(text, add_special_tokens=False))
    except StartupError as error:
        print(error)
assert "numpy" not in sys.modules
"""


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        yield server


def checkpoint(folder, template):
    write_model(folder, "f32-untied", model_type="not-a-llama")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def render(folder, **variables):
    return load_tokenizer(str(folder)).render_chat(
        [{"role": "user", "content": "Hi"}],
        add_generation_prompt=True,
        template=None,
        variables=variables,
    )


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror-with-bare-404s"])
def test_only_the_tokenizer_is_fetched_quietly_and_only_once(hub, is_mirror):
    hub.is_mirror = is_mirror
    folder = checkpoint(hub.folder / "model", "Hello")
    ids = load_tokenizer(str(folder)).encode("Hello", add_special_tokens=False)
    first = run(hub, LOAD, "owner/model", TQDM_POSITION="-1")  # bars even without a terminal
    assert (first.stdout, first.stderr) == (f"Hello {ids}\n", "")
    asked = {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path}
    assert asked == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    hub.paths.clear()
    assert run(hub, LOAD, "owner/model").stdout == first.stdout
    assert hub.paths == []


def test_each_failure_names_its_cause(hub):
    (checkpoint(hub.folder / "slow", "x") / "tokenizer.json").unlink()
    checkpoint(hub.folder / "broken", "{% if %}")
    names = ["owner/slow", "owner/broken", "owner/absent", "./absent"]
    slow, broken, absent, path = run(hub, LOAD, *names).stdout.splitlines()
    assert "has no tokenizer.json" in slow
    assert "cannot use the chat template" in broken
    assert "no such model" in absent
    assert "is not a folder" in path


def test_without_the_extra_the_error_says_what_to_install():
    script = "import sys; sys.modules['tokenizers'] = None\n" + LOAD.replace("assert not", "#")
    output = subprocess.check_output([sys.executable, "-c", script, "."], text=True)
    assert "needs tokenizers. Run `pip install '.[routing]'`" in output


def test_tools_choose_their_own_template(tmp_path):
    named = [
        {"name": "default", "template": "{% generation %}plain{% endgeneration %}"},
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
    ]
    folder = checkpoint(tmp_path / "model", named)
    assert render(folder) == "plain"
    assert render(folder, tools=[{"name": "<é>"}]) == '[{"name": "<é>"}]'


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('roles') }}", "failed: roles")],
)
def test_a_chat_that_cannot_be_rendered(tmp_path, template, cause):
    with pytest.raises(TemplateFailed, match=cause):
        render(checkpoint(tmp_path / "model", template))


def test_a_config_with_no_text_for_a_template(tmp_path):
    with pytest.raises(StartupError, match="cannot use the chat template"):
        render(checkpoint(tmp_path / "model", [7]))
