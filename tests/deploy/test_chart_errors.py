"""Wrong values for the Helm chart get an error that names the cause."""

import pytest

from disagg_server.common.config.models import Settings
from disagg_server.common.config.proxy import ProxySettings
from tests.deploy.chart import helm

VLLM = {"engine": "vllm", "image": "vllm:1", "model": "m"}
KEDA = {"keda": {"enabled": True, "serverAddress": "http://prometheus:9090"}}
MOONCAKE = {"kvTransferConfig": {"kv_connector": "MooncakeConnector"}}


def proxy(**settings):
    return {"proxy": {"config": {"proxy": settings}}}


def pool(**settings):
    return {"pools": {"a": settings}}


WRONG = {
    # The schema's messages differ between versions of Helm, but all name the key.
    "valky": {"valky": {"enabled": True}},
    "engine": pool(engine="tgi"),
    "replica": pool(context={"replica": 2}),
    "model": pool(context={"model": "m"}),
    "revision": pool(revision=1.10),
    "Llama_3": {"pools": {"Llama_3": {}}},
    "entries": {"secret": {"entries": ["sk-123"]}},
    "env": pool(env=[{"name": "A", "value": 1}]),
    "pools.a.image is not set": pool(engine="vllm", model="m"),
    "workers.model is not set": {"workers": {"engine": "sglang", "image": "sglang:1"}},
    "pools.a has config, which is only for": pool(**VLLM, config={"max_batch_size": 1}),
    "pools.a has kvTransferConfig, which is only for vllm": pool(**MOONCAKE),
    "torch uses one": pool(engine="torch", image="ours:1", gpus=2),
    "tensorParallelSize of 2, but only 1 gpus": pool(**VLLM, tensorParallelSize=2),
    "over 63 characters": {"pools": {"a" * 60: {}}},
    "Give each its own revision": {"pools": {"a": VLLM, "b": VLLM | {"engine": "sglang"}}},
    "different kinds of kv_connector": pool(**VLLM, context=MOONCAKE),
    "names v3, but the pools' revisions are: v2": pool(revision="v2")
    | proxy(revision_weights={"v3": 1}),
    "proxy.api_keys would put a secret in a ConfigMap": proxy(api_keys=["${A}", "hunter2"]),
    "tenants.t.api_keys would put a secret": proxy(tenants={"t": {"api_keys": "hunter2"}}),
    "shared_state would put a secret": proxy(shared_state="redis://:hunter2@store"),
    "would differ from the workers' key": {
        "proxy": {"config": {"internal_request_auth_key": "${A}"}}
    },
    "workers get the Secret's handoff-key": pool(config={"internal_request_auth_key": "hunter2"}),
    "would hide the Secret's api-keys": proxy(api_keys="${A}")
    | {"secret": {"entries": ["api-keys"]}},
    "Prometheus would get 401": proxy(api_keys="${A}") | {"serviceMonitor": {"enabled": True}},
    "local_prefill to null": {
        "proxy": {"config": {"generation_servers": {"router": "round_robin"}}}
    },
    "two stores": proxy(shared_state="redis://store") | {"valkey": {"enabled": True}},
    "rebalance needs a store": proxy(rebalance=True),
    "--api-key and its value in one item": pool(**VLLM, args=["--api-key hunter2"]),
    "killed at its limit of 1Gi": {"valkey": {"enabled": True, "maxMemory": "1024mb"}},
    "killed at its limit of 0.5G": {
        "valkey": {"enabled": True, "resources": {"limits": {"memory": "0.5G"}}}
    },
    "needs keda.enabled": pool(maxReplicas=2),
    "nothing to scale": KEDA,
    "keda.serverAddress is not set": pool(maxReplicas=2) | {"keda": {"enabled": True}},
    "from 3 replicas to 2": pool(replicas=3, maxReplicas=2) | KEDA,
    "Give maxReplicas to one": {"workers": {"maxReplicas": 2}, "pools": {"a": {}, "b": {}}} | KEDA,
    "ingress.hosts is empty": {"ingress": {"enabled": True}},
    "httpRoute.parentRefs is empty": {"httpRoute": {"enabled": True}},
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_value_is_named(cause):
    done = helm("template", "r", values=WRONG[cause])
    assert done.returncode != 0
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("name", ["llm.prod", "70b"])
def test_a_release_name_that_no_service_may_have_is_refused(name):
    assert "must start with a letter and have no dots" in helm("template", name, values={}).stderr


def test_only_the_proxys_top_level_keys_may_be_at_the_top_of_its_config():
    """With `api_keys` one level too high, the proxy would start, and be open to all."""
    right = {*Settings.model_fields, "router", "decode_servers"} - {"hostname", "port", "proxy"}
    wrong = sorted({*ProxySettings.model_fields, "max_retires"})
    config = dict.fromkeys([*right, *wrong], "hunter2")
    error = helm("template", "r", values={"proxy": {"config": config}}).stderr
    assert f"top level: {', '.join(wrong)}. " in error
    assert "hunter2" not in error


@pytest.mark.parametrize("limits", [None, {"memory": "2Gi"}, {"memory": 2 << 30}])
def test_valkey_may_have_any_memory_below_its_limit(limits):
    valkey = {"enabled": True, "maxMemory": "1gb", "resources": {"limits": limits}}
    assert helm("template", "r", values={"valkey": valkey}).stderr == ""
