"""What a good config means."""

import copy

import pytest

from disagg_server.common.config.load import ConfigError, override, parse_config


def context(**section):
    return parse_config({"context_servers": section}).config.context


def test_defaults():
    config = parse_config({}).config
    assert (config.hostname, config.port, config.max_retries) == ("localhost", 8000, 5)
    assert (config.schedule_style, config.server_keep_alive_timeout) == ("context_first", 75)
    assert (config.internal_request_auth_key, config.gen_only) == (None, False)
    assert (config.context.num_instances, config.context.urls) == (1, ())
    assert config.generation.router.type == "round_robin"


def test_a_key_with_no_value_keeps_its_default():
    empty = {"port": None, "proxy": None, "context_servers": None, "conditional_disagg_config": {}}
    empty["generation_servers"] = {"urls": None, "router": None, "num_instances": None}
    assert parse_config(empty) == parse_config({})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("localhost:8001", "http://localhost:8001"),
        (" HTTP://Node-1.Example:8001/ ", "http://node-1.example:8001"),
        ("https://gpu_0:8443", "https://gpu_0:8443"),
        ("https://gpu", "https://gpu:443"),
        ("[::1]:8001", "http://[::1]:8001"),
        ("http://[2001:DB8:0::1]:1", "http://[2001:db8::1]:1"),
    ],
)
def test_urls_are_normalised(written, meant):
    assert context(urls=[written]).urls == (meant,)
    assert context(urls=written).urls == (meant,)


def test_num_instances_is_inferred():
    assert context(urls=["a:1", "b:1"]).num_instances == 2
    assert context(num_instances=0, urls=[]).num_instances == 0


def test_num_instances_is_not_compared_in_a_cluster():
    data = {
        "disagg_cluster": {"cluster_uri": "etcd://localhost:2379", "cluster_name": None},
        "context_servers": {"num_instances": 4, "urls": ["a:1"]},
    }
    assert parse_config(data).config.context.num_instances == 1


def test_sections_inherit_every_key_that_is_not_the_proxys():
    data = {
        "model": "m",
        "cuda_graph_config": None,
        "max_retries": 3,
        "perf_metrics_max_requests": 5,
        "bounded_replay_on_generation": True,
        "context_servers": {"model": "m", "max_seq_len": 64, "urls": ["a:1"]},
    }
    before = copy.deepcopy(data)
    config = parse_config(data).config
    inherited = {"model": "m", "cuda_graph_config": None, "bounded_replay_on_generation": True}
    assert config.generation.worker_args == inherited
    assert config.context.worker_args == inherited | {"max_seq_len": 64}
    assert data == before


@pytest.mark.parametrize("key", [{"return_perf_metrics": True}, {"perf_metrics_output_dir": "d"}])
def test_perf_metrics_are_forced_on_in_the_sections(key):
    config = parse_config(key | {"context_servers": {"return_perf_metrics": False}}).config
    assert config.context.worker_args == {"return_perf_metrics": True}
    assert config.generation.worker_args == {"return_perf_metrics": True}


def test_quotes_do_not_make_an_inherited_number_differ():
    data = {"max_seq_len": 64, "moe": {"share": 0.5}}
    data["context_servers"] = {"max_seq_len": "64", "moe": {"share": "0.5"}}
    assert parse_config(data).config.generation.worker_args["max_seq_len"] == 64


@pytest.mark.parametrize("name", ["load_balancing", "LOAD_BALANCING", "Load-Balancing"])
def test_a_top_level_router_applies_to_both_sections(name):
    config = parse_config({"router": {"type": name, "use_tokens": "true"}}).config
    assert config.context.router == config.generation.router
    assert config.generation.router.type == "load_balancing"
    assert config.generation.router.args == {"use_tokens": True}
    assert config.generation.worker_args == {}
    assert context(router=name).router.type == "load_balancing"


def test_a_router_learns_its_workers_arguments():
    worker = {"model": "m", "max_batch_size": "8", "kv_cache_config": {"tokens_per_block": 128}}
    plain = context(router={"type": "kv_cache_aware"}, **worker).router
    assert plain.args == {"model_path": "m", "max_batch_size": 8, "tokens_per_block": 128}

    block = {"type": "kv_cache_aware", "tokens_per_block": 32, "max_batch_size": 64}
    own = context(router=block | {"model_path": "other"}, **worker).router
    assert own.args == {"model_path": "other", "max_batch_size": 8, "tokens_per_block": 32}


def test_tensorrt_llms_variables():
    on = {"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1", "TRTLLM_DISAGG_NO_RETRY": "1"}
    config = parse_config({"max_retries": 5}, on).config
    assert (config.gen_only, config.max_retries) == (True, 0)
    config = parse_config({"max_retries": 5}, dict.fromkeys(on, "0")).config
    assert (config.gen_only, config.max_retries) == (False, 5)


def test_variables_are_filled_in_except_in_worker_arguments():
    data = {
        "port": "${PORT}",
        "proxy": {"request_timeout": "${PORT}"},
        "context_servers": {"urls": ["${NODE}:8001"], "chat_template": "${KEEP}"},
    }
    config = parse_config(data, {"PORT": "81", "NODE": "gpu"}).config
    assert (config.port, config.proxy.request_timeout) == (81, 81)
    assert config.context.urls == ("http://gpu:8001",)
    assert config.context.worker_args == {"chat_template": "${KEEP}"}


@pytest.mark.parametrize(
    ("data", "key"),
    [
        ({"internal_request_auth_key": "${KEY}"}, "s3${cret}"),
        ({"internal_request_auth_key": "a$b$${c}"}, "a$b${c}"),
        ({"generation_servers": {"internal_request_auth_key": "${KEY}"}}, "s3${cret}"),
        ({}, "from-environ"),
    ],
)
def test_where_the_auth_key_comes_from(data, key):
    environ = {"KEY": "s3${cret}", "DISAGG_INTERNAL_REQUEST_AUTH_KEY": "from-environ"}
    config = parse_config(data, environ).config
    assert config.internal_request_auth_key.get_secret_value() == key
    assert config.generation.worker_args == {}
    assert key not in repr(config)


def test_flags_override_only_when_given_and_are_checked():
    config = parse_config({"port": 1, "max_retries": 4}).config
    changed = override(config, port=0, max_retries=None)
    assert (changed.port, changed.max_retries) == (0, 4)
    with pytest.raises(ConfigError, match="request_timeout"):
        override(config.proxy, request_timeout=float("nan"))
