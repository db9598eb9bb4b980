"""The settings for tenants and gateways, and secrets that come from files."""

import json

import pytest

from disagg_server.common.config.describe import as_data, as_text
from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.common.core.signing import SIGNATURE_HEADER


def load(**proxy):
    return parse_config({"proxy": proxy}).config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_file_of_keys_as_an_editor_saves_it(tmp_path, encoding, listed):
    path = tmp_path / "team keys.txt"
    path.write_bytes("# ours, and theirs\r\none \r\n\r\ntwo\r\n".encode(encoding))
    reference = f"${{file:{path}}}"
    keys = load(api_keys=[reference] if listed else reference).proxy.api_keys
    assert [key.get_secret_value() for key in keys] == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "No such file"), ("# nobody\n", "is empty"), ("hush\nhush2", "printable ASCII")],
)
def test_a_file_that_holds_no_one_key_is_an_error(tmp_path, content, problem):
    path = tmp_path / "key"
    if content is not None:
        path.write_text(content)
    with pytest.raises(ConfigError, match=f"proxy.monitor_key: .*{problem}") as raised:
        load(monitor_key=f"${{file:{path}}}")
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("other", ["api_keys", "monitor_key", "gateway_key", "admin_key", "b"])
def test_a_tenants_key_is_nobody_elses(other):
    tenants = {"a": {"api_keys": "hush"}}
    proxy = {"tenants": tenants | {"b": tenants["a"]}} if other == "b" else {other: "hush"}
    with pytest.raises(ConfigError, match=r"one key in both .*tenants\.a\.api_keys") as raised:
        load(**{"tenants": tenants} | proxy)
    assert "hush" not in str(raised.value)


def test_check_lists_the_tenants_and_no_secret():
    batch = {"api_keys": ["hush1", "hush2"], "cache_salt": "hush", "requests_per_minute": 600}
    config = load(tenants={"batch": batch, "web": None}, monitor_key="hush3", gateway_key="hush4")
    text = as_text(config)
    assert "tenant batch: 2 keys, priority=0, weight=1.0, requests_per_minute=600" in text
    assert "tenant web: no keys" in text
    assert "monitor_key" in text
    assert "hush" not in text + json.dumps(as_data(config)) + repr(config)


@pytest.mark.parametrize("setting", ["forward_headers", "return_headers"])
@pytest.mark.parametrize(
    "name",
    [
        *("Authorization", "x-api-key", "x_api_key", "cookie", "set-cookie", SIGNATURE_HEADER),
        *("x-override-bootstrap-host", "x-override-rid", "X-Vllm-Priority", "x-data-parallel-rank"),
        *("x-prefiller-host-port", "content-length", "transfer-encoding", "x-request-id", "x-*"),
    ],
)
def test_a_header_that_may_never_pass(setting, name):
    with pytest.raises(ConfigError, match=rf"proxy.{setting}\[1\]: "):
        load(**{setting: ["x-team", name]})


@pytest.mark.parametrize(
    ("proxy", "problem"),
    [
        ({"gateway_key": "k"}, "needs tenants"),
        ({"gateway_key": "k", "tenants": {"a": {}}, "forward_headers": "x-tenant"}, "any client"),
        ({"cors_origins": ["chat.example"]}, "a scheme and a host"),
        ({"cors_origins": ["https://*.example"]}, "a scheme and a host"),
        ({"root_path": "https://gateway/llm"}, "a path such as"),
        ({"root_path": "/v1"}, "before /v1"),
    ],
)
def test_a_setting_that_cannot_work_says_why(proxy, problem):
    with pytest.raises(ConfigError, match=problem):
        load(**proxy)


@pytest.mark.parametrize("stray", [{"tenants": {"a": {"weight": 2}}}, {"monitor_key": "hush"}])
def test_outside_the_proxy_block_they_are_not_applied(stray):
    assert "SECURITY SETTING NOT APPLIED" in parse_config(stray).warnings[0]


def test_misplaced_tenants_are_not_told_to_become_operators():
    [warning] = parse_config(
        {
            "engine": "sim",
            "context_servers": {"num_instances": 1},
            "tenants": {"a": {"api_keys": ["k"]}},
        }
    ).warnings
    assert "The right key is proxy.tenants" in warning
