"""The URL of `proxy.shared_state`, whose password is never shown."""

import json

import pytest

from disagg_server.common.config.describe import as_data, as_text
from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.load import parse_config
from disagg_server.common.config.shared_state import store_address


def load(url, environ=None, **settings):
    return parse_config({"proxy": {"shared_state": url, **settings}}, environ or {}).config


@pytest.mark.parametrize(
    ("url", "shown", "user", "password"),
    [
        ("redis://store", "redis://store:6379", None, None),
        ("valkeys://me:hunter2@[::1]:7000/3\n", "rediss://[::1]:7000/3", "me", "hunter2"),
        ("redis://:hunter2%40@store:1/", "redis://store:1", None, "hunter2@"),
        ("redis://:${SECRET}@store:1", "redis://store:1", None, "hunter2/+?#@:="),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown, user, password):
    config = load(url, {"SECRET": "hunter2/+?#@:="})
    address = store_address(config.proxy.shared_state)
    assert (address.user, address.password and address.password.get_secret_value()) == (
        user,
        password,
    )
    assert f"shared_state: {shown}\n" in as_text(config)
    assert "hunter2" not in as_text(config) + json.dumps(as_data(config)) + repr((config, address))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (":hunter2@store:6379", "must start with redis://"),
        ("redis://hunter2@store", "colon before its password"),
        ("redis://:hunter2", "one host and its port"),
        ("redis://:hunter2@a:1,b:2", "one host and its port"),
        ("redis://store/hunter2", "database's number"),
        ("rediss://store?password=hunter2", "only ssl_ca_certs"),
        ("rediss://:hunter2@store?ssl_ca_certs=/absent", "file that exists"),
    ],
)
def test_a_bad_url_is_explained_and_not_quoted(url, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load(url)
    assert "hunter2" not in str(error.value)


def test_replicas_may_rebalance_once_they_share_state():
    assert load("redis://store", rebalance=True, replicas=2).proxy.rebalance
