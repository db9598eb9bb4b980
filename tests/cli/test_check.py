import json
import sys

import pytest
import yaml
from click.testing import CliRunner

from disagg_server.cli.main import main
from tests.support.corpus import corpus_files


def check(path, *flags, env=None):
    return CliRunner().invoke(main, ["check", "-c", str(path), *flags], env=env)


def write(tmp_path, data):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(data))
    return tmp_path / "config.yaml"


def test_json_gives_each_sections_router_and_urls(tmp_path):
    section = {"urls": ["a:1", "[::1]:2"], "router": {"type": "KV_Cache_Aware", "load_cap": "inf"}}
    section["router"]["load_weight"] = 2
    result = check(write(tmp_path, {"context_servers": section}), "--json")
    data = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == 0
    assert data["context"]["router"] == "kv_cache_aware"
    assert data["context"]["urls"] == ["http://a:1", "http://[::1]:2"]
    assert (data["generation"]["router"], data["generation"]["urls"]) == ("round_robin", [])
    assert "router.load_weight: is accepted, but has no effect" in result.stderr


def test_text_says_what_the_file_means(tmp_path):
    data = {"port": 81, "max_retries": 3, "model": "m", "context_servers": {"urls": ["a:1", "b:1"]}}
    assert check(write(tmp_path, data)).stdout.splitlines()[2:] == [
        "proxy: http://localhost:81",
        "  max_retries: 3",
        "context: 2 workers, routed by round_robin",
        "  http://a:1",
        "  http://b:1",
        "  worker arguments: model",
        "generation: 1 worker, routed by round_robin",
        "  no urls: `up` picks ports, but `disaggregated` needs urls",
        "  worker arguments: model",
    ]


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_secrets_are_not_printed(tmp_path, flags):
    data = {
        "internal_request_auth_key": "${KEY}",
        "env_overrides": {"HF_TOKEN": "hunter2"},
        "disagg_cluster": {"cluster_uri": "etcd://a:1", "user": "me", "password": "hunter2"},
    }
    result = check(write(tmp_path, data), *flags, env={"KEY": "hunter2"})
    assert "internal_request_auth_key" in result.stdout
    assert "hunter2" not in result.output


def test_a_bad_file_gives_one_message_and_no_result(tmp_path):
    path = write(tmp_path, {"port": "eighty"})
    result = check(path, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"Error: {path}: port: must be a whole number")
    assert result.stderr.count("\n") == 1


def test_a_metadata_server_makes_urls_needless(tmp_path):
    (tmp_path / "config.yaml").write_text("port: 8000")
    (tmp_path / "etcd.yaml").write_text("server_type: etcd")
    assert "needs urls" in check(tmp_path / "config.yaml").stdout
    result = check(tmp_path / "config.yaml", "-m", str(tmp_path / "etcd.yaml"))
    assert (result.exit_code, "needs urls" in result.stdout) == (0, False)


@pytest.mark.parametrize("path", corpus_files("trtllm_configs/*.yaml"))
def test_tensorrt_llms_own_configs_pass(path):
    result = check(path, "--json")
    assert result.exit_code == 0, result.stderr
    for warning in result.stderr.splitlines():
        assert "in this version" in warning, "a false near miss"
    written, meant = yaml.safe_load(path.read_text()), json.loads(result.stdout)
    for role in ("context", "generation"):
        section = written[f"{role}_servers"]
        assert meant[role]["urls"] == [f"http://{url}" for url in section.get("urls", [])]
        assert meant[role]["router"] == section.get("router", {}).get("type", "round_robin")


def test_a_proxy_with_a_certificate_has_an_https_address(tmp_path):
    (pem := tmp_path / "proxy.pem").touch()
    data = {"proxy": {"tls_cert_file": str(pem), "tls_key_file": str(pem)}}
    assert "proxy: https://localhost:8000" in check(write(tmp_path, data)).stdout


def test_a_misplaced_api_key_is_not_simply_valid(tmp_path):
    result = check(write(tmp_path, {"api_key": "hunter2"}))
    assert (result.exit_code, "hunter2" in result.output) == (0, False)
    assert "is valid, but has 1 warning." in result.stdout
    assert "api_key: SECURITY SETTING NOT APPLIED" in result.stderr


@pytest.mark.parametrize(
    ("module", "extra"),
    [("redis", "redis"), ("kubernetes_asyncio", "kubernetes"), ("opentelemetry", "otlp")],
)
def test_a_missing_extra_is_a_warning_if_the_file_needs_it(tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    services = {"context_service": "a", "generation_service": "b"}
    data = {
        "proxy": {"shared_state": "redis://store", "kubernetes": services},
        "otlp_config": {"otlp_traces_endpoint": "grpc://collector:4317"},
    }
    result = check(write(tmp_path, data))
    assert (result.exit_code, result.stderr.count("pip install")) == (0, 1)
    assert f"'.[{extra}]'" in result.stderr
    assert check(write(tmp_path, {"port": 81})).stderr == ""
