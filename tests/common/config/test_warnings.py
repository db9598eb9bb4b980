"""A config that loads, but may not mean what its author thinks."""

import pytest

from disagg_server.common.config.load import parse_config

# Arguments of TensorRT-LLM's workers, chosen for resembling a key that we know.
REAL_WORKER_ARGS = """
    attention_dp_config attn_backend build_config cp_config cuda_graph_config decoding_config dtype
    enable_chunked_prefill env_overrides guided_decoding_backend kv_cache_dtype kv_connector_config
    lora_config max_beam_width max_input_len max_seq_len max_stats_len model_kwargs moe_backend
    moe_cluster_parallel_size moe_config moe_expert_parallel_size moe_tensor_parallel_size
    num_postprocess_workers otlp_traces_endpoint peft_cache_config pp_partition pp_size
    scheduler_config sleep_config speculative_config tokenizer tp_size use_cuda_graph
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("data", "key", "advice"),
    [
        ({"prot": 1}, "prot", "Did you mean port?"),
        ({"Hostname": "a"}, "Hostname", "Did you mean hostname?"),
        ({"host": "a"}, "host", "Did you mean hostname?"),
        ({"max-retrys": 1}, "max-retrys", "Did you mean max_retries?"),
        ({"context_server": {}}, "context_server", "Did you mean context_servers?"),
        ({"decode": {}}, "decode", "Did you mean generation_servers?"),
        ({"decode_server": {}}, "decode_server", "Did you mean decode_servers?"),
        ({"request_timeout": 5}, "request_timeout", "under `proxy:`"),
        ({"context_servers": {"url": []}}, "context_servers.url", "Did you mean urls?"),
        ({"context_servers": {"ruoter": {}}}, "context_servers.ruoter", "Did you mean router?"),
        ({"context_servers": {"max_retries": 1}}, "context_servers.max_retries", "top level"),
        ({"router": {"typ": "conversation"}}, "router.typ", "Did you mean type?"),
        ({"router": {"colour": "red"}}, "router.colour", "is ignored"),
        ({"schedule_style": "fastest"}, "schedule_style", "acts as context_first"),
        ({"disagg_coordinator_url": "http://a:1"}, "disagg_coordinator_url", "shared_state"),
        (
            {"disagg_cluster": {"cluster_uri": "etcd://a:1", "heartbeat_interval_sec": 10}},
            "disagg_cluster.heartbeat_interval_sec",
            "not below inactive_timeout_sec",
        ),
        (
            {"disagg_cluster": {"cluster_uri": "etcd://a:1", "record_auth_key": "k"}},
            "disagg_cluster.record_auth_key",
            "no effect",
        ),
        (
            {"disagg_cluster": {"cluster_uri": "http://a:1", "user": "me", "password": "p"}},
            "disagg_cluster.user",
            "no effect",
        ),
        (
            {"context_servers": {"router": {"use_harmony": True}}},
            "context_servers.router.use_harmony",
            "no effect",
        ),
    ],
)
def test_one_warning_names_the_key(data, key, advice):
    (warning,) = parse_config(data).warnings
    assert warning.startswith(f"{key}: ")
    assert advice in warning


def test_real_worker_arguments_are_not_near_misses():
    args = dict.fromkeys(REAL_WORKER_ARGS, 1)
    section = args | {"return_perf_metrics": True, "perf_metrics_max_requests": 9}
    assert parse_config(args | {"context_servers": section}).warnings == []


def test_a_key_left_at_its_default_needs_no_warning():
    assert (
        parse_config({"perf_metrics_max_requests": 0, "return_perf_metrics": False}).warnings == []
    )


@pytest.mark.parametrize(
    "data",
    [
        {"name": "job", "model": {"path": "m"}, "resources": {"prefill_workers": 1}},
        {"apiVersion": "v1", "kind": "Service"},
        {"max_batch_size": 8},
        {"model": "m", "deployment": {"context_servers": {"urls": ["a:1"]}}},
    ],
)
def test_another_programs_file_has_neither_section(data):
    (warning,) = parse_config(data).warnings
    assert "neither context_servers nor generation_servers" in warning
    assert warning.endswith(f"{', '.join(data)}.")


@pytest.mark.parametrize(
    "data",
    [
        {"engine": "sim", "max_seq_len": 9},
        {"dtype": "x", "disagg_cluster": {"cluster_uri": "etcd://a:1"}},
    ],
)
def test_a_file_that_needs_no_section(data):
    assert parse_config(data).warnings == []
