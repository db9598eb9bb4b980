"""The names that a registry's record may give a role."""

import json

import pytest

from disagg_server.common.registry.metadata_records import read_metadata
from disagg_server.common.registry.records import read_record

NAMES = [("prefill", "context"), ("CONTEXT", "context"), ("Decode", "generation")]


def record(role):
    return read_record("key", json.dumps({"worker_id": "a", "host": "h", "port": 1, "role": role}))


@pytest.mark.parametrize(("name", "role"), [*NAMES, (0, "context"), ("1", "generation")])
def test_in_the_store_and_etcd(name, role):
    assert record(name).role == role


def test_an_unknown_name_is_logged_and_another_kind_of_server_is_not(caplog):
    assert record(2) is None
    assert caplog.text == ""
    assert record("prefil") is None
    assert "its role 'prefil' is not" in caplog.text


@pytest.mark.parametrize(("name", "role"), NAMES)
def test_in_the_metadata_server(name, role):
    value = json.dumps({"server_role": name, "url": "http://h:1"}).encode()
    assert read_metadata("key", value, None).role == role
