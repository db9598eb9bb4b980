"""What the Helm chart renders. `scripts/interop kubernetes` gives it to a real API server."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from disagg_server import __version__
from disagg_server.cli.check import check
from disagg_server.cli.serve import serve
from tests.deploy.chart import CHART, EXAMPLES, ROOT, Release, helm
from tests.support.programs import program

VLLM = {"engine": "vllm", "image": "vllm:1", "model": "org/m"}
TRTLLM = VLLM | {"engine": "trtllm"}


@pytest.fixture(scope="module")
def everything():
    return Release(EXAMPLES["every-option"])


def checked(release, folder):
    """The `proxy:` block as `disagg-server check` reads it, with the variables of the pod."""
    (folder / "proxy.yaml").write_text(release.file("proxy"))
    env = {each["name"]: each["name"].lower() for each in release.container("proxy")["env"]}
    env["SHARED_STATE"] = env.get("SHARED_STATE") and "rediss://:password@own:6380"
    result = CliRunner().invoke(check, ["-c", str(folder / "proxy.yaml"), "--json"], env=env)
    assert result.exit_code == 0, result.output or result.exception
    assert "Warning" not in result.output
    return json.loads(result.output)["proxy"]


@pytest.mark.parametrize("example", ["defaults", *sorted(EXAMPLES)])
def test_the_examples_pass_helms_lint_and_our_own_check(example, tmp_path):
    values = EXAMPLES.get(example, {})
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout
    assert checked(Release(values), tmp_path)["kubernetes"]["context_service"] == "r-context"


def test_the_guides_values_render():
    guide = (ROOT / "docs/guides/deploy.md").read_text()
    examples = re.findall(r"```yaml values\n(.*?)```", guide, re.DOTALL)
    assert examples
    for example in examples:
        assert Release(yaml.safe_load(example)).all("Deployment")


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == __version__


def test_the_kustomize_files_are_current(tmp_path):
    program("helm")
    subprocess.run([sys.executable, ROOT / "scripts/make-kustomize", tmp_path], check=True)

    def files(folder):
        return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.yaml")}

    committed = files(ROOT / "deploy/kubernetes")
    listed = yaml.safe_load(committed.pop("kustomization.yaml"))["resources"]
    assert {*listed, "config/proxy.yaml"} == committed.keys()
    del committed["namespace.yaml"]
    assert files(tmp_path) == committed, "Run scripts/make-kustomize"


def test_proxies_count_themselves_only_with_a_store(tmp_path):
    three = {"proxy": {"replicas": 3}}
    found = [
        checked(Release(three | more), tmp_path)
        for more in ({}, {"valkey": {"enabled": True}}, {"secret": {"entries": ["shared-state"]}})
    ]
    assert [(each["replicas"], each["shared_state"]) for each in found] == [
        (3, None),
        (1, "redis://r-valkey:6379"),
        (1, "rediss://own:6380"),
    ]


def test_the_recommended_routing_can_be_tuned_or_replaced(tmp_path):
    tuned = {"context_servers": {"router": {"type": "kv_cache_aware"}}}
    replaced = {"router": {"type": "round_robin"}, "proxy": {"local_prefill": None}}
    for config, expected in ((tuned, "auto"), (replaced, None)):
        release = Release({"proxy": {"config": config}})
        assert checked(release, tmp_path)["local_prefill"] == expected


def test_the_proxy_is_told_the_models_and_their_connectors(everything):
    models = everything.config("proxy")["proxy"]["models"]
    assert len(models) == 6
    assert {name: settings for name, settings in models.items() if settings} == {
        "qwen": {"tokenizer": "Qwen/Qwen3-32B"},
        "mistralai/Mistral-7B-Instruct-v0.3": {"kv_connector": "mooncake"},
    }
    store = {"kvTransferConfig": {"kv_connector": "LMCacheMPConnector"}}
    alone = Release({"workers": VLLM | store}).config("proxy")["proxy"]
    assert (alone["kv_connector"], alone.get("models")) == ("shared_store", None)


@pytest.mark.parametrize("pools", [["default"], ["a"], ["default", "a", "b"]], ids="+".join)
def test_a_service_selects_its_roles_pods_and_a_deployment_only_its_own(pools):
    release = Release({"pools": {name: {} for name in pools}, "valkey": {"enabled": True}})
    deployments = {name: each["spec"] for name, each in release.all("Deployment").items()}
    labels = {name: each["template"]["metadata"]["labels"] for name, each in deployments.items()}

    def selected(selector):
        return {name for name in labels if selector.items() <= labels[name].items()}

    assert len(deployments) == 2 * len(pools) + 2
    for name, each in deployments.items():
        assert selected(each["selector"]["matchLabels"]) == {name}
    for name, service in release.all("Service").items():
        assert selected(service["spec"]["selector"]) == {n for n in labels if n.startswith(name)}


def test_a_role_overrides_its_pool_which_overrides_workers():
    def variables(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    shared = {"args": ["--a", 1048576], "env": variables(A="1", B="1"), "kvEvents": True}
    shared |= {"resources": {"limits": {"memory": "9Gi"}}, "context": {"gpus": 8}}
    pool = {"args": ["--b"], "env": variables(A="2", HF_HOME="/hub"), "gpus": 4, "revision": "1.10"}
    pool |= {"generation": {"gpus": 2, "replicas": 0, "kvEvents": False}}
    release = Release({"workers": VLLM | shared, "pools": {"p": pool, "q": {}}})

    own = release.container("generation-p")
    assert own["args"][-3:] == ["--a", "1048576", "--b"]
    assert "--tensor-parallel-size=2" in own["args"]
    assert "kv-events" not in str(own)
    assert "kv-events" in str(release.container("context-p"))
    assert [e for e in own["env"] if "value" in e] == variables(HF_HOME="/hub", A="2", B="1")
    assert release.spec("Deployment", "generation-p")["replicas"] == 0
    assert release.pod("context-p")["metadata"]["labels"]["disagg-server/revision"] == "1.10"
    for name, gpus in {
        "generation-p": 2,
        "context-p": 4,
        "context-q": 8,
        "generation-q": 1,
    }.items():
        limits = release.container(name)["resources"]["limits"]
        assert limits == {"memory": "9Gi", "nvidia.com/gpu": gpus}


def test_our_worker_takes_its_flags(everything, tmp_path):
    (tmp_path / "config.yaml").write_text(everything.file("generation-simulated"))
    for name, model, engine in (
        ("small", "Qwen/Qwen3-8B", "torch"),
        ("simulated", "simulated", "sim"),
    ):
        _, *arguments = everything.container(f"generation-{name}")["args"]
        arguments = [each.replace("/etc/worker", str(tmp_path)) for each in arguments]
        given = serve.make_context("serve", arguments).params
        assert (given["model"], given["engine"], given["port"]) == (model, engine, 8001)
    assert tmp_path / "config.yaml" in given.values()


def test_the_roles_of_vllm_and_sglang_differ(everything):
    def flag(name, flag):
        arguments = everything.container(name)["args"]
        return dict(each.partition("=")[::2] for each in arguments)[flag]

    for role, kv_role, mode in (
        ("context", "kv_producer", "prefill"),
        ("generation", "kv_consumer", "decode"),
    ):
        transfer = json.loads(flag(f"{role}-qwen", "--kv-transfer-config"))
        assert transfer == {"kv_connector": "NixlConnector", "kv_role": kv_role}
        assert flag(f"{role}-deepseek", "--disaggregation-mode") == mode
    # By default it is localhost, where no other pod could fetch KV cache.
    env = {each["name"]: each for each in everything.container("context-qwen")["env"]}
    assert "status.podIP" in str(env["VLLM_NIXL_SIDE_CHANNEL_HOST"])


@pytest.mark.parametrize("key", ["0123", "a\"b' #$(c) \\n%s: {"])
def test_tensorrt_llm_gets_the_key_in_its_file(key, tmp_path):
    release = Release({"workers": TRTLLM | {"model": "/a b", "config": {"max_batch_size": 8}}})
    (tmp_path / "config.yaml").write_text(release.file("context"))
    (tmp_path / "trtllm-serve").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "trtllm-serve").chmod(0o755)
    container = release.container("context")
    command = [
        re.sub(r"/(etc/worker|tmp)/", f"{tmp_path}/", each)
        for each in container["command"] + container["args"]
    ]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HANDOFF_KEY": key}
    arguments = subprocess.check_output(command, env=env, text=True).splitlines()
    assert arguments[0] == "/a b"
    assert {"--served_model_name=/a b", f"--extra_llm_api_options={tmp_path}/worker.yaml"} < {
        *arguments
    }
    assert yaml.safe_load((tmp_path / "worker.yaml").read_text()) == {
        "cache_transceiver_config": {"backend": "DEFAULT", "kv_transfer_timeout_ms": 60000},
        "disable_overlap_scheduler": True,
        "internal_request_auth_key": key,
        "max_batch_size": 8,
    }


def test_a_new_config_rolls_only_the_pods_that_read_it():
    before = Release({})
    proxy = Release({"proxy": {"config": {"max_retries": 2}}})
    workers = [Release({"workers": {"context": {"config": {"max_seq_len": n}}}}) for n in (8, 9)]

    def rolled(old, new):
        return [
            name for name in ("proxy", "context", "generation") if old.pod(name) != new.pod(name)
        ]

    assert rolled(before, proxy) == ["proxy"]
    assert rolled(*workers) == ["context"]


def test_probes_routes_and_scrapes_follow_the_proxys_config():
    settings = {"tls_cert_file": "/tls/all.pem", "root_path": "/llm", "drain_timeout": 600.5}
    values = {"proxy": {"config": {"port": 8443, "proxy": settings}}}
    values |= {"secret": {"name": "keys", "entries": ["monitor-key"]}}
    values |= {"serviceMonitor": {"enabled": True}, "ingress": {"enabled": True, "hosts": ["a.b"]}}
    release = Release(values)
    container = release.container("proxy")
    assert container["ports"] == [{"name": "http", "containerPort": 8443}]
    assert {
        container[f"{kind}Probe"]["httpGet"]["scheme"]
        for kind in ("startup", "readiness", "liveness")
    } == {"HTTPS"}
    assert release.pod("proxy")["spec"]["terminationGracePeriodSeconds"] == 616
    assert release.spec("Ingress", "proxy")["rules"][0]["http"]["paths"][0]["path"] == "/llm"
    [endpoint] = release.spec("ServiceMonitor", "proxy")["endpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["authorization"] == {"credentials": {"name": "keys", "key": "monitor-key"}}
    assert "prometheus.io/scrape" not in release.pod("proxy")["metadata"]["annotations"]


def test_keda_asks_for_what_the_models_other_pools_leave(everything, tmp_path):
    scaled = everything.spec("ScaledObject", "context-qwen")
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (2, 8)
    assert "replicas" not in everything.spec("Deployment", "context-qwen")
    ours = {"namespace": "llm", "pod": "r-proxy-5d9c-aaaaa", "model": "qwen", "role": "context"}
    others = (
        {"namespace": "else"},
        {"pod": "r2-proxy-5d9c-c"},
        {"model": "m"},
        {"role": "generation"},
    )
    gauges = [
        (ours, 5),
        (ours | {"pod": "r-proxy-5d9c-bbbbb"}, 5),
        *((ours | o, 99) for o in others),
    ]
    series = [
        {
            "series": "disagg_wanted_workers{"
            + ",".join(f'{k}="{v}"' for k, v in labels.items())
            + "}",
            "values": f"{value}",
        }
        for labels, value in gauges
    ]
    query = scaled["triggers"][0]["metadata"]["query"]
    expected = {"expr": query, "eval_time": "0s", "exp_samples": [{"labels": "{}", "value": 4}]}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [expected]}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.json"], check=True)
