"""What `check` says of a role with no urls."""

import pytest

from disagg_server.common.config.describe import as_text
from disagg_server.common.config.load import override, parse_config
from disagg_server.common.config.registries import MetadataServer

SERVICES = {"context_service": "c", "generation_service": "g"}


@pytest.mark.parametrize(
    ("data", "source"),
    [
        ({"disagg_cluster": {"cluster_uri": "etcd://a:1"}}, "disagg_cluster"),
        ({"proxy": {"kubernetes": SERVICES}}, "Kubernetes"),
        ({"proxy": {"admin_key": "root"}}, "the admin API"),
        ({}, "the metadata server"),
    ],
)
def test_it_names_where_workers_come_from(data, source):
    config = parse_config(data | {"context_servers": {"num_instances": 1}}, {}).config
    if not data:
        config = override(config, metadata_server=MetadataServer(server_type="etcd"))
    assert f"`disaggregated` takes workers from {source}" in as_text(config)
    assert "needs urls" not in as_text(config)
