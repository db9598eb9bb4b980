"""`disagg_cluster` and the metadata server's file, for the proxy and for a worker."""

import pytest
from click.testing import CliRunner

from disagg_server.cli.main import main
from disagg_server.common.config.load import ConfigError, load_metadata_server, parse_config


def cluster(uri, **keys):
    return parse_config({"disagg_cluster": {"cluster_uri": uri, **keys}}).config.disagg_cluster


@pytest.mark.parametrize(
    ("uri", "urls"),
    [
        ("HTTP://Proxy:8000/", ["http://proxy:8000"]),
        ("etcd://a:1,b:2", ["http://a:1", "http://b:2"]),
        ("etcd://a:1, etcd://[::1]:2", ["http://a:1", "http://[::1]:2"]),
    ],
)
def test_the_addresses_in_a_cluster_uri(uri, urls):
    assert cluster(uri).urls == urls


@pytest.mark.parametrize(
    ("uri", "keys", "said"),
    [
        ("localhost:2379", {}, "etcd://host:port"),
        ("redis://a:1", {}, "etcd://host:port"),
        ("http://a:1,http://b:2", {}, "Only etcd may have several"),
        ("etcd://a:1,http://b:2", {}, "etcd://host:port"),
        ("etcd://a", {}, "needs a port"),
        ("etcd://a:1,", {}, "is not an address"),
        ("etcd://me:hunter2@a:1", {}, "`user` and `password`"),
        ("etcd://a:1", {"password": "hunter2"}, "needs user too"),
        ("etcd://a:1", {"cert_cert": __file__}, "needs cert_key too"),
        ("etcd://a:1", {"ca_cert": "no-such.pem"}, "ca_cert: must be the path of a file"),
        ("etcd://a:1", {"inactive_timeout_sec": float("inf")}, "finite"),
    ],
)
def test_a_bad_cluster_is_refused_with_its_fix(uri, keys, said):
    with pytest.raises(ConfigError, match=r"^disagg_cluster") as caught:
        cluster(uri, **keys)
    assert said in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_metadata_file_is_read_like_the_config(tmp_path):
    file = tmp_path / "m.yaml"
    file.write_bytes("server_type: ETCD\r\nport: '23'\r\nrecord_auth_key: ${K}".encode("utf-16"))
    server = load_metadata_server(file, {"K": "k"})
    assert server.urls == ["http://localhost:23"]
    assert server.record_auth_key.get_secret_value() == "k"


@pytest.mark.parametrize(
    "command",
    ["check -c c.yaml -m", "disaggregated -c c.yaml -m", "serve --metadata_server_config_file"],
)
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "the file is empty. Add `server_type: etcd`"),
        ("server_type: redis", "server_type: must be 'etcd'"),
        ("server_type: etcd\nhostnme: a", "hostnme: is not a known key. Did you mean hostname?"),
        ("server_type: etcd\nuser: me", "the file: has user, which needs password too"),
    ],
)
def test_a_bad_metadata_file_stops_each_command(run, tmp_path, command, text, said):
    (tmp_path / "c.yaml").write_text("port: 0")
    (tmp_path / "m.yaml").write_text(text)
    assert f"Error: m.yaml: {said}" in run(f"{command} m.yaml")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--disagg_cluster_uri etcd://a:1", "needs --server_role"),
        ("--disagg_cluster_uri a:1 --server_role context", "cluster_uri: must be http://host:port"),
        ("--config w.yaml --server_role context", "disagg_cluster.cluster_uri: is required"),
    ],
)
def test_a_worker_that_cannot_register_does_not_start(run, tmp_path, flags, said):
    (tmp_path / "w.yaml").write_text("disagg_cluster: {cluster_name: c}")
    assert said in run(f"serve {flags}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """What a command that must fail prints."""
    monkeypatch.chdir(tmp_path)
    for name in ("serve", "disaggregated"):
        monkeypatch.setattr(f"disagg_server.cli.{name}.configure_logging", lambda level: None)

    def run(command):
        worker = " --engine sim --port 0" if command.startswith("serve") else ""
        result = CliRunner().invoke(main, (command + worker).split())
        assert result.exit_code == 1, result.output
        return result.stderr

    return run
