"""A security setting in the wrong place, or under a wrong name, is never passed over quietly."""

import pytest
import yaml

from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.worker.engines.settings import load_settings

SECTIONS = {"context_servers": {"num_instances": 1}, "generation_servers": {"num_instances": 1}}
NAMES = {
    "proxy.api_keys": "api_key api_keys apiKey API-KEY api_kyes auth_token proxy.api_keys",
    "proxy.admin_key": "admin_key admin_token admin_api_key admn_key",
    "proxy.worker_api_key": "worker_api_key worker_key upstream_api_key",
    "proxy.tls_cert_file": "tls_cert_file ssl_certfile tls_cert cert_file tls",
    "proxy.tls_key_file": "tls_key_file ssl_keyfile tls_key",
    "proxy.worker_ca_file": "worker_ca_file ca_file ssl_ca_certs ca_bundle",
    "proxy.store_networks": "store_networks store_network allowed_networks",
    "internal_request_auth_key": "auth_key internal_auth_key internal_requst_auth_key",
    "allow_request_chat_template": "allow_chat_template trust_request_chat_template",
}
CASES = [(name, right) for right, names in NAMES.items() for name in names.split()]


def warnings(data, environ=None):
    return parse_config(SECTIONS | data, environ or {}).warnings


def nested(path, value):
    return {path[0]: nested(path[1:], value)} if path else value


@pytest.mark.parametrize(("name", "right"), CASES)
@pytest.mark.parametrize(
    "where", ["", "context_servers", "generation_servers router", "server", "kv_cache_config"]
)
def test_the_warning_names_the_right_key_and_not_the_secret(name, right, where):
    path = [*where.split(), name]
    (warning,) = warnings(nested(path, "hunter2"))
    assert warning.startswith(f"{'.'.join(path)}: SECURITY SETTING NOT APPLIED: ")
    assert f"The right key is {right}:" in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("proxy: {api_key: hunter2}", "api_keys"),
        ("proxy: {api_key:hunter2}", "proxy.api_keys"),
        ("proxy: {ssl_certfile: hunter2}", "proxy.tls_cert_file"),
        ("proxy: {internal_request_auth_key: hunter2}", "top level"),
        ("proxy: {allow_request_chat_template: true}", "top level"),
        ("proxy: {max_retries: 2}", "top level"),
        ("disagg_cluster: {cluster_uri: 'etcd://a:1', admin_key: hunter2}", "proxy.admin_key"),
        ("otlp_config: {access_log: true}", "proxy.access_log"),
    ],
)
def test_a_block_that_takes_no_other_keys_names_the_right_one_in_its_error(text, right):
    with pytest.raises(ConfigError, match=right) as error:
        parse_config(yaml.safe_load(text))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("api_key: hunter2", ["anyone who can reach the proxy can use it with no key"]),
        ("api_keys: {hunter2: alice}", ["proxy.api_keys"]),
        ("server: {api_key:hunter2}", ["proxy.api_keys"]),
        ("tls: {cert: a, key: b}", ["proxy.tls_cert_file", "proxy.tls_key_file"]),
        ("admin: {key: hunter2}", ["proxy.admin_key"]),
        ("clients: [{api_key: hunter2}]", ["clients[0].api_key: SECURITY"]),
        ("proxi: {api_keys: hunter2}", ["proxy.api_keys", "Did you mean proxy?"]),
        ("context_servers: {proxy: {admin_key: hunter2}}", ["proxy.admin_key", "top level"]),
        ("context_servers: {api_key: hunter2}", ["proxy.worker_api_key"]),
        ("context_servers: {allow_request_chat_template: true}", ["the proxy refuses"]),
        (
            "{allow_request_chat_template: true, context_servers: "
            "{allow_request_chat_template: false}}",
            ["the proxy accepts"],
        ),
        ("server: {request_timeout: 5}", ["proxy.request_timeout"]),
        ("request_timout: 5", ["proxy.request_timeout"]),
        ("router: {hold_prefills: false}", ["proxy.hold_prefills"]),
        ("env_overrides: {API_KEY: hunter2}", []),
        ("context_servers: {internal_request_auth_key: hunter2}", []),
    ],
)
def test_what_each_warning_says(text, expected):
    found = warnings(yaml.safe_load(text))
    assert len(found) == len(expected), found
    for warning, words in zip(found, expected, strict=True):
        assert words in warning
        assert "hunter2" not in warning


def test_a_proxy_that_has_keys_is_not_called_open():
    (warning,) = warnings({"api_key": "a"}, {"DISAGG_API_KEYS": "b"})
    assert "only the value of proxy.api_keys counts" in warning


def test_a_worker_warns_of_a_misspelt_auth_key(tmp_path, caplog):
    (file := tmp_path / "worker.yaml").write_text("internal_auth_key: hunter2")
    load_settings(file, "sim", {})
    assert "takes hand-offs from anyone. The right key is internal_request_auth_key" in caplog.text
    assert "hunter2" not in caplog.text
