"""The keys for models, revisions and path prefixes."""

import re

import pytest
import yaml

from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.common.core.labels import Labels


def load(text):
    return parse_config(yaml.safe_load(text)).config


def test_an_entry_of_urls_may_have_labels():
    urls = "[a:1, {url: 'b:1/pool/', revision: 2}, {url: 'c:1', bootstrap_port: 9000}]"
    section = load(f"context_servers: {{urls: {urls}}}").context
    assert section.urls == ("http://a:1", "http://b:1/pool", "http://c:1")
    assert section.labels == {"http://b:1/pool": Labels("2"), "http://c:1": Labels("default", 9000)}


@pytest.mark.parametrize("models", ["a", "[a]", "{a: }", "{a: {}}"])
def test_the_ways_to_list_a_model(models):
    assert list(load(f"proxy: {{models: {models}}}").proxy.models) == ["a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "context_servers: {urls: [{url: 'a:1', revision: 1.10}]}",
            "urls[0].revision: must be in quotes",
        ),
        ("context_servers: {urls: [{url: 'a:1', revison: v1}]}", "Did you mean revision"),
        ("context_servers: {urls: [{revision: v1}]}", "urls[0].url"),
        ("context_servers: {urls: ['a:1', {url: 'a:1', revision: v2}]}", "twice"),
        ("context_servers: {urls: ['http://a:1/pool/v1']}", "Write http://a:1/pool"),
        ("context_servers: {urls: ['http://a:1/a b']}", "Percent-encode"),
        ("context_servers: {urls: ['http://a:1/../b']}", "not valid"),
        ("proxy: {revision_weights: {v1: 0}}", "all 0"),
        ("proxy: {revision_weights: {v1: -1}}", "revision_weights.v1"),
        ("proxy: {revision_weights: {v1: .inf}}", "revision_weights.v1"),
        ("proxy: {model_aliases: {a: b, b: c}}", "an alias too"),
        ("proxy: {models: [{name: a}]}", "must be a list of names"),
        ("proxy: {models: {a: {tokeniser: x}}}", "Did you mean tokenizer"),
        ("proxy: {kv_connector: lmcache}", "shared_store"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


def test_a_date_names_a_revision():
    urls = "[{url: 'a:1', revision: 2025-01-31}]"
    config = load(
        f"context_servers: {{urls: {urls}}}\nproxy: {{revision_weights: {{2025-01-31: 1}}}}"
    )
    assert config.context.labels["http://a:1"] == Labels("2025-01-31")
    assert config.proxy.revision_weights == {"2025-01-31": 1}


def test_models_at_the_top_level_is_pointed_to_its_block():
    [warning] = parse_config({"models": ["a"], "context_servers": {"urls": ["a:1"]}}).warnings
    assert "The right key is proxy.models" in warning
