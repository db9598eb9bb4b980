"""The manual and the sample configs agree with the models."""

import re
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel

from disagg_server.config.load import load_config, parse_config
from disagg_server.config.models import RouterArgs, RouterType, Settings
from disagg_server.config.registries import MetadataServer
from disagg_server.config.sections import SectionKeys
from disagg_server.launcher.plan import DEFAULT_CONFIG

ROOT = Path(__file__).parents[2]
PAGES = sorted(ROOT.glob("docs/*.md"))


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind)


def test_the_manual_names_every_key():
    text = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"[`.](\w+)(?=[`.:])", text))
    keys = {
        key
        for model in (Settings, SectionKeys, RouterArgs, MetadataServer)
        for key in keys_of(model)
    }
    assert (keys | set(get_args(RouterType))) - named == set()


@pytest.mark.parametrize("page", ["configuration.md", "membership.md"])
def test_the_manuals_examples_load_cleanly(page):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        environ = dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), "k")
        assert parse_config(yaml.safe_load(example), environ).warnings == []


@pytest.mark.parametrize(
    "path", [DEFAULT_CONFIG, *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda path: path.name
)
def test_our_configs_load_cleanly(path):
    assert load_config(path, {}).warnings == []
