"""The manual and the sample configs agree with the code, and the manual's links lead somewhere."""

import re
from pathlib import Path
from typing import get_args

import click
import pytest
import yaml
from pydantic import BaseModel

from disagg_server.cli.main import COMMANDS, main
from disagg_server.common.config.load import load_config, parse_config
from disagg_server.common.config.models import Settings
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.config.registries import DisaggCluster, MetadataServer
from disagg_server.common.config.routers import ROUTER_TYPES, RouterArgs
from disagg_server.common.config.sections import SectionKeys
from disagg_server.launcher.plan import DEFAULT_CONFIG

ROOT = Path(__file__).parents[3]
PAGES = sorted(ROOT.glob("docs/**/*.md"))
UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}


def read(page):
    [path] = [path for path in PAGES if path.name == page]
    return path.read_text()


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text())


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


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
    assert (keys | set(ROUTER_TYPES)) - named == set()


def test_the_manual_gives_every_numeric_default():
    pages = (
        *("configuration.md", "faults.md", "guards.md", "membership.md"),
        *("observability.md", "resuming.md"),
    )
    text = "".join(map(read, pages))
    wrong = {}
    for model in (Settings, ProxySettings, DisaggCluster):
        for key, field in model.model_fields.items():
            if type(field.default) not in (int, float):
                continue
            cells = re.findall(rf"\| `{key}`[^|`]*\| `?(\d[\d,]*\.?\d*)( .iB)?", text)
            stated = {float(number.replace(",", "")) * UNITS[unit] for number, unit in cells}
            if stated != {field.default}:
                wrong[key] = stated
    assert wrong == {}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_names_every_command_and_flag(name):
    assert f"`disagg-server {name}`" in read("commands.md")
    named = set(re.findall(r"(?<![\w-])--?[\w-]+", "".join(page.read_text() for page in PAGES)))
    command = main.get_command(click.Context(main), name)
    flags = [param.opts for param in command.params if isinstance(param, click.Option)]
    assert [spellings for spellings in flags if named.isdisjoint(spellings)] == []


def test_the_manual_names_every_error_code():
    sources = [
        path.read_text()
        for package in ("common/core", "proxy")
        for path in (ROOT / "disagg_server" / package).rglob("*.py")
    ]
    codes = set(re.findall(r'\bcode="(\w+)"', "".join(sources)))
    assert codes - set(re.findall(r"`(\w+)`", read("api.md") + read("guards.md"))) == set()


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "disagg_server").rglob("*.py"))
    cells = re.findall(r"(?m)^\| (.*?) \|", read("troubleshooting.md"))
    quoted = re.findall(r"`(.*?)`", "".join(cells))
    # The source has placeholders where a message has numbers, a role or another message.
    parts = [part.strip() for text in quoted for part in re.split(r"\d+|generation|: ", text)]
    assert len(parts) > 20
    assert [part for part in parts if part not in source] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize(
    "page",
    [
        *("configuration.md", "membership.md", "observability.md"),
        *("get-started.md", "deploy.md", "operate.md", "models.md"),
    ],
)
def test_the_manuals_examples_load_cleanly(page):
    examples = re.findall(r"```yaml\n(.*?)```", read(page), re.DOTALL)
    assert examples
    for example in examples:
        environ = dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), "k")
        assert parse_config(yaml.safe_load(example), environ).warnings == []


@pytest.mark.parametrize(
    "path", [DEFAULT_CONFIG, *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda path: path.name
)
def test_our_configs_load_cleanly(path):
    assert load_config(path, {}).warnings == []
