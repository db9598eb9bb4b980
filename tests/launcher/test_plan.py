import socket
import sys

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.cluster import LocalCluster
from disagg_server.launcher.gpus import assign_gpus, with_memory_limits
from disagg_server.launcher.plan import check_addresses, plan_workers


@pytest.fixture(autouse=True)
def without_tensorrt_llm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)


def plan(data, engine=None, environ=None):
    return plan_workers(parse_config(data, environ or {}).config, engine)


def test_each_instance_is_a_worker_with_its_sections_arguments():
    data = {"model": "m", "context_servers": {"num_instances": 2, "engine": "SIM", "sim": {"a": 1}}}
    plans = plan(data)
    assert [(p.name, p.engine, p.model, p.args, p.address) for p in plans] == [
        ("context-0", "sim", "m", {"sim": {"a": 1}}, ("127.0.0.1", 0)),
        ("context-1", "sim", "m", {"sim": {"a": 1}}, ("127.0.0.1", 0)),
        ("generation-0", "cpu", "m", {}, ("127.0.0.1", 0)),
    ]


def test_the_engine_flag_wins():
    assert {p.engine for p in plan({"engine": "cpu"}, engine="sim")} == {"sim"}


def test_workers_allow_the_chat_templates_that_the_proxy_allows():
    allowed = {"allow_request_chat_template": True}
    assert [p.args for p in plan(allowed)] == [allowed, allowed]


def test_its_workers_join_no_other_cluster():
    section = {"disagg_cluster": {"cluster_uri": "etcd://a:1"}, "max_seq_len": 9}
    assert plan({"context_servers": section})[0].args == {"max_seq_len": 9}


def test_an_address_in_both_sections_is_one_worker():
    data = {"context_servers": {"urls": ["a:1"]}, "generation_servers": {"urls": ["a:2", "a:1"]}}
    assert [(p.roles, p.address) for p in plan(data)] == [
        (("context", "generation"), ("a", 1)),
        (("generation",), ("a", 2)),
    ]


def test_a_generation_only_benchmark_needs_no_context_worker():
    plans = plan({}, environ={"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"})
    assert [p.name for p in plans] == ["generation-0"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"engine": "vllm"}, "engine: must be one of trtllm, torch, cpu, sim"),
        ({"generation_servers": {"num_instances": 0}}, "generation_servers.num_instances: is 0"),
        ({"urls": ["a:1"], "context_servers": {"model": "m"}}, "http://a:1 is in both sections"),
        # This range is reserved for examples, and the check only tries to bind it.
        ({"urls": ["192.0.2.1:8001"]}, "192.0.2.1:8001 is not on this machine"),
        (
            {
                "disagg_cluster": {
                    "cluster_uri": "etcd://a:1",
                    "minimal_instances": {"context_servers": 2},
                }
            },
            "minimal_instances.context_servers: is 2, but `up` would start 1",
        ),
        ({"urls": ["https://127.0.0.1:8001"]}, "no TLS"),
    ],
)
def test_what_cannot_run_here_is_refused(data, message):
    config = parse_config(data).config
    with pytest.raises(StartupError, match=message):
        check_addresses(config, plan_workers(config))


def test_a_workers_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"127.0.0.1:{taken.getsockname()[1]}"
        config = parse_config({"port": 0, "generation_servers": {"urls": [url]}}).config
        with pytest.raises(StartupError, match=f"generation-0 cannot listen on {url}"):
            check_addresses(config, plan_workers(config))


THREE = {
    "engine": "trtllm",
    "context_servers": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "generation_servers": {"num_instances": 2},
}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_a_missing_tensorrt_llm_is_named_before_any_gpu_is_looked_for(nvidia_smi):
    with pytest.raises(StartupError, match=r"pip install '\.\[trtllm\]'"):
        LocalCluster(parse_config(THREE).config, plan(THREE), "info")


def test_flags_win_over_every_sections_model():
    data = {"context_servers": {"model": "a"}, "generation_servers": {"model": "b"}}
    plans = plan_workers(parse_config(data).config, "torch", model="c", load_format="dummy")
    assert [(p.model, p.args) for p in plans] == [("c", {"load_format": "dummy"})] * 2


@pytest.mark.parametrize(
    ("visible", "limit", "expected"),
    [
        ("4,5,6,7", None, [("4", None), ("5", None), ("6", None)]),
        ("4,5", None, [("4", 30), ("5", None), ("4", 30)]),
        ("4", None, [("4", 20)] * 3),
        ("4", 10, [("4", 10), ("4", 25), ("4", 25)]),
        ("", None, [("", None)] * 3),
    ],
)
def test_torch_workers_get_a_gpu_each_or_share_its_free_memory(
    nvidia_smi, visible, limit, expected
):
    nvidia_smi('[ "$1" = --id=4 ] && echo 61440')
    context = {"context_servers": {"gpu_memory_limit_gib": limit}}
    plans = plan(THREE | context, "torch")
    gpus = assign_gpus(plans, {"CUDA_VISIBLE_DEVICES": visible})
    limited = with_memory_limits(plans, gpus)
    assert [(gpus[p.name], p.args.get("gpu_memory_limit_gib")) for p in limited] == expected


def test_torch_workers_need_nvidia_smi_only_to_share_a_gpu(nvidia_smi):
    plans = plan({}, "torch")
    assert set(assign_gpus(plans, {}).values()) == {""}
    nvidia_smi("echo '[N/A]'")
    with pytest.raises(StartupError, match=r"free memory of GPU 0.*gpu_memory_limit_gib"):
        with_memory_limits(plans, assign_gpus(plans, {"CUDA_VISIBLE_DEVICES": "0"}))


def test_each_trtllm_worker_gets_gpus_of_its_own(nvidia_smi):
    nvidia_smi("for n in 0 1 2 3 4 5 6; do echo GPU $n: H100; echo '  MIG 1g'; done")
    gpus = {"context-0": "0,1,2,3", "generation-0": "4", "generation-1": "5"}
    assert assign_gpus(plan(THREE), {}) == gpus
    visible = {"CUDA_VISIBLE_DEVICES": "7, 5,GPU-ab,3,2,1"}
    assert list(assign_gpus(plan(THREE), visible).values()) == ["7,5,GPU-ab,3", "2", "1"]
    assert assign_gpus(plan(THREE, "sim"), {"CUDA_VISIBLE_DEVICES": ""}) == {}


@pytest.mark.parametrize(
    ("script", "visible", "message"),
    [
        ("echo GPU 0: H100", None, r"need 6 GPUs \(4 for context-0, .*nvidia-smi finds 1"),
        ("exit 9", None, "nvidia-smi cannot list any: .*status 9"),
        (None, None, "nvidia-smi cannot list any: No such file"),
        (None, "", "CUDA_VISIBLE_DEVICES lists 0"),
        (None, "0,1,1,-1,2,3,4,5", "CUDA_VISIBLE_DEVICES lists 2"),
    ],
)
def test_too_few_gpus(nvidia_smi, script, visible, message):
    if script:
        nvidia_smi(script)
    with pytest.raises(StartupError, match=message):
        assign_gpus(plan(THREE), {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
