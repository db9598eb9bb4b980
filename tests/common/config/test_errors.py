"""A bad file gets one message, with the file, the key and the fix."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.common.config.describe import as_text
from disagg_server.common.config.load import ConfigError, load_config, parse_config
from disagg_server.common.config.models import Settings
from disagg_server.common.config.sections import SECTIONS, SectionKeys


@pytest.fixture
def refusal(tmp_path):
    def load(content):
        path = tmp_path / "bad.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(ConfigError) as caught:
            load_config(path, {"SET": "hunter2"})
        assert str(caught.value).startswith(f"{path}: ")
        return str(caught.value).removeprefix(f"{path}: ")

    return load


@pytest.mark.parametrize(
    ("content", "start", "fix"),
    [
        ("", "the file is empty", "context_servers"),
        ("# nothing\n", "the file is empty", "context_servers"),
        ("- a\n", "the file must be a mapping", "key: value"),
        ("port:8000\n", "the file must be a mapping", "space after each colon"),
        ("port: 1\n---\nport: 2\n", "the file holds several", "---"),
        (b"port: 1\nmodel: caf\xe9\n", "line 2", "UTF-8"),
        (b"port: \x01\n", "the file holds control characters", "plain text"),
        ("context_servers:\n\turls: []\n", "line 2", "spaces"),
        ("```yaml\nport: 1\n```\n", "line 1", "Markdown"),
        ("urls:\n  - [::1]:8001\n", "line 2", "quotes"),
        ("a: 1\n  b: 2\n", "line 2", "indentation"),
        ("a: &a [*a]\n", "line 1", "recursive"),
        ("revision: 2025-13-45\n", "line 1", "quotes"),
        ("port: 1\nmodel: m\nport: 2\n", "line 3: port", "line 1"),
        ("port: 70000", "port:", "65535"),
        ("port: eighty", "port:", "whole number"),
        ("port: yes", "port:", "must be a number"),
        ("port: ${UNSET}", "port:", "UNSET is unset"),
        ("port: ${SET:-1}", "port:", "no default"),
        ("hostname: http://localhost:80", "hostname:", "no scheme or port"),
        ("max_retries: -1", "max_retries:", "0"),
        ("node_id: 256", "node_id:", "255"),
        ("num_workers: 65", "num_workers:", "64"),
        ("gen_tokids_ctxbytes: maybe", "gen_tokids_ctxbytes:", "true or false"),
        ("internal_request_auth_key: ''", "internal_request_auth_key:", "remove the key"),
        ("disagg_cluster: {cluster_name: a}", "disagg_cluster.cluster_uri:", "required"),
        ("proxy: {transprot: fast}", "proxy.transprot:", "Did you mean transport?"),
        ("proxy: {colour: red}", "proxy.colour:", "request_timeout"),
        ("proxy: {transport: curl}", "proxy.transport:", "httpx"),
        ("proxy: {request_timeout: 30s}", "proxy.request_timeout:", "no unit"),
        ("context_servers: [a:1]", "context_servers:", "mapping"),
        ("tensor_parallel_size: 0", "tensor_parallel_size:", "1"),
        ("context_servers: {router: {type: round_robbin}}", "context_servers.router.type:", "mean"),
        ("router: {use_tokens: 7}", "router.use_tokens:", "true or false"),
        (
            "context_servers: {num_instances: 3, urls: [a:1]}",
            "context_servers.num_instances: is 3, but urls lists 1",
            "remove num_instances",
        ),
        ("model: a\ngeneration_servers: {model: b}", "generation_servers.model:", "top level"),
        ("moe: {a: 1}\ncontext_servers: {moe: {b: 1}}", "context_servers.moe:", "top level"),
        (
            "router: conversation\ncontext_servers: {router: round_robin}",
            "context_servers.router:",
            "each section",
        ),
    ],
)
def test_message(refusal, content, start, fix):
    message = refusal(content)
    assert message.startswith(start)
    assert fix in message


@pytest.mark.parametrize(
    ("urls", "fix"),
    [
        (["localhost"], "needs a port"),
        (["localhost:0"], "needs a port"),
        (["localhost:99999"], "1 to 65535"),
        ([":8001"], "one host"),
        ([8001], "host:port"),
        ([{"localhost": 8001}], "no space after the colon"),
        (["::1:8001"], "brackets"),
        (["grpc://a:1"], "http, https"),
        (["http://a:1/v1"], "Write http://a:1"),
        (["a:1", "http://A:1/"], "http://a:1 twice"),
        ({"a": 1}, "list"),
    ],
)
def test_bad_urls(refusal, urls, fix):
    message = refusal(yaml.safe_dump({"generation_servers": {"urls": urls}}))
    assert message.startswith("generation_servers.urls")
    assert fix in message


@pytest.mark.parametrize(
    "content",
    [
        "internal_request_auth_key: [hunter2]",
        "internal_request_auth_key: 'hunter2",
        "internal_request_auth_key: *hunter2",
        "internal_request_auth_key: !hunter2",
        "internal_request_auth_key: ${hunter2-}",
        "internal_request_auth_key: hunter2\ninternal_request_auth_key: hunter22",
        "internal_request_auth_key: hunter2\ncontext_servers: {internal_request_auth_key: b}",
        "context_servers: {internal_request_auth_key: a}\n"
        "generation_servers: {internal_request_auth_key: '${SET}'}",
        "urls: ['http://me:hunter2@a:1']",
        "urls: ['http://a:1?key=hunter2']",
        "env_overrides: {HF_TOKEN: hunter2}\ncontext_servers: {env_overrides: {}}",
        "port: ${SET}",
    ],
)
def test_secrets_stay_out_of_messages(refusal, content):
    assert "hunter2" not in refusal(content)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read the file: No such file"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)


keys = st.sampled_from(
    [*Settings.model_fields, *SectionKeys.model_fields, *SECTIONS * 5, "type", "model", 1, None]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates()
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(keys, v, max_size=3), max_leaves=5
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.dictionaries(keys, values, max_size=2))
def test_any_mapping_is_loaded_or_refused_but_never_crashes(data):
    try:
        outcome = as_text(parse_config(data).config)
    except ConfigError as error:
        outcome = str(error)
    assert ": " in outcome


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ({"conditional_disagg_config": {"max_local_prefill_length": 9}}, "generation_servers"),
        ({"proxy": {"overflow_prefills": True}}, "context_servers"),
    ],
)
def test_skipping_prefill_needs_a_cache_aware_router(data, named):
    with pytest.raises(ConfigError, match=f"Set {named}.router.type to kv_cache_aware"):
        parse_config(data)
    assert parse_config(data | {named: {"router": "kv_cache_aware"}}).warnings == []
