"""What each backend needs beyond its sizes, and what its log says."""

import json
from pathlib import Path

import pytest

from disagg_server.planner.manifest import Manifest, ManifestError, Parallelism
from tests.planner.manifest.build import (
    args,
    deployment,
    one_worker,
    service,
    with_container,
    worker,
)

OVERRIDES = Manifest.load(Path(__file__).parent / "files/overrides.yaml")
OVERRIDE = "--override-engine-args"


@pytest.mark.parametrize(
    ("backend", "before", "size", "after"),
    [
        ("vllm", "-tp=2 -dcp 2 --nnodes 1", "tp 16", "-dcp 2 --nnodes 2 --tensor-parallel-size 16"),
        ("vllm", "-tp 8 -dcp 8", "tp 4", "-tp 4"),
        ("vllm", "-tp 1 -dp 16 -dpl 4 -ep --enable-eplb", "dep 1", "-tp 1 -dp 1 -ep"),
        ("vllm", "-tp 1 -dp 16 -dph -dpl 4 -dpr 0 -ep", "dep 8", "-tp 1 -dp 8 -ep"),
        (
            "sglang",
            "--tp 8 --moe-a2a-backend deepep --enable-eplb",
            "tp 4",
            "--tp 4 --moe-a2a-backend none",
        ),
        ("sglang", "--tp 8 --attn-dp-size 8 --ep 8", "dep 4", "--tp 4 --attn-dp-size 4 --ep 4"),
        ("sglang", "--tp 8 --attn-dp-size 8 --ep 8", "tep 4", "--tp 4 --attn-dp-size 1 --ep 4"),
        (
            "sglang",
            "--config x.yaml",
            "tp 2",
            "--config x.yaml --tp 2 --dp 1 --ep-size 1 --pp-size 1",
        ),
    ],
)
def test_flags_that_depend_on_the_size(backend, before, size, after):
    kind, gpus = size.split()
    source = one_worker(backend, *before.split())
    assert (
        args(source.with_parallelism(Parallelism(kind, int(gpus)), gpus_per_node=8))
        == after.split()
    )


def test_overrides_undo_what_a_config_map_sets_and_repeat_its_cache_section():
    result = OVERRIDES.for_profiling("prefill", Parallelism("tp", 2))
    script = service(result, "TRTLLMDecodeWorker")["extraPodSpec"]["mainContainer"]["args"][0]
    written = script.split(OVERRIDE)[1].splitlines()[0]
    assert json.loads(json.loads(written).replace("${BATCH}", '"batch"')) == {
        "max_batch_size": "batch",
        "tensor_parallel_size": 2,
        "moe_expert_parallel_size": 1,
        "moe_tensor_parallel_size": 2,
        "enable_attention_dp": False,
        "kv_cache_config": {
            "dtype": "fp8",
            "free_gpu_memory_fraction": 0.85,
            "enable_block_reuse": False,
        },
        "disable_overlap_scheduler": False,
        "cache_transceiver_config": None,
    }


def test_an_engine_file_from_elsewhere_is_unknown_until_every_size_is_overridden():
    source = one_worker("trtllm", "--tensor-parallel-size", "2", "--extra-engine-args", "x.yaml")
    assert source.info().workers[0].parallelism is None
    with pytest.raises(ManifestError, match="how many ranks w has"):
        source.kv_capacity("for max tokens in paged KV cache (10).")
    sized = source.with_parallelism(Parallelism("tep", 4))
    assert sized.info().workers[0].parallelism == Parallelism("tep", 4)


@pytest.mark.parametrize("key", ["tensor_parallel_size", "enable_attention_dp"])
def test_a_variable_from_elsewhere_in_the_overrides_is_unknown_until_replaced(key):
    source = one_worker("trtllm", OVERRIDE, f'{{"{key}": $(X), "max_batch_size": $(Y)}}')
    assert source.info().workers[0].parallelism is None
    sized = source.with_parallelism(Parallelism("dep", 4))
    assert sized.info().workers[0].parallelism == Parallelism("dep", 4)
    assert '"max_batch_size": $(Y)' in args(sized)[1]


def test_an_old_decode_only_module_is_replaced():
    source = one_worker("sglang.decode_worker", "--enable-hierarchical-cache")
    container = service(source.for_profiling("prefill"))["extraPodSpec"]["mainContainer"]
    assert container["command"][2] == "dynamo.sglang.worker"
    assert container["args"][2:] == ["--disable-radix-cache"]


def test_an_engine_file_that_the_script_writes_is_read():
    text = with_container("""\
        args:
          - |
            cat > /e.yaml <<'YAML'
            tensor_parallel_size: 8
            moe_expert_parallel_size: 8
            enable_attention_dp: True
            YAML
            python3 -m dynamo.trtllm --extra-engine-args /e.yaml
        """)
    assert Manifest(text).info().workers[0].parallelism == Parallelism("dep", 8)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            [f'{OVERRIDE}={{"a":[1],  "tensor_parallel_size":1}}'],
            [f'{OVERRIDE}={{"a":[1],  "tensor_parallel_size":2}}'],
        ),
        ([OVERRIDE, "$(JSON)"], [OVERRIDE, '{"a": 1, "tensor_parallel_size": 2}']),
        ([OVERRIDE], [OVERRIDE, '{"tensor_parallel_size": 2}']),
    ],
)
def test_override_json_is_merged_as_written(given, expected):
    source = one_worker("trtllm", *given, env={"JSON": '{"a": 1}'})
    assert args(source.with_parallelism(Parallelism("tp", 2))) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [("{a: 1}", "not valid JSON"), ("[1]", "must be a JSON object"), ("$(X)", "does not set")],
)
def test_unusable_override_json_is_an_error(value, message):
    with pytest.raises(ManifestError, match=f"w: {OVERRIDE} .*{message}"):
        one_worker("trtllm", OVERRIDE, value).with_parallelism(Parallelism("tp", 2))


def sglang_with_config(*names):
    def mounting():
        part = worker("sglang", "--config", "/c/e.yaml")
        part["extraPodSpec"]["mainContainer"]["volumeMounts"] = [{"name": "v", "mountPath": "/c"}]
        part["extraPodSpec"]["volumes"] = [{"name": "v", "configMap": {"name": "engine"}}]
        return part

    config_map = """\
kind: ConfigMap
metadata: {name: engine}
data:
  e.yaml: |-
    served-model-name: nice
    tp-size: 8
    dp_size: 8
    ep-size: 8
    enable-dp-attention: true  # wide
"""
    return config_map + "---\n" + deployment(**{name: mounting() for name in names})


def test_sglang_config_is_overridden_by_flags_and_edited_only_for_a_switch():
    text = sglang_with_config("w")
    info = Manifest(text).info()
    assert (info.model, info.workers[0].parallelism) == ("nice", Parallelism("dep", 8))
    result = Manifest(text).with_parallelism(Parallelism("tep", 4))
    assert args(result)[2:] == ["--tp", "4", "--dp", "1", "--ep-size", "4"]
    assert result.text.split("---")[0] == text.split("---")[0].replace("true  #", "false  #")


def test_a_shared_config_is_not_edited_for_one_worker():
    source = Manifest(sglang_with_config("prefill", "decode"))
    with pytest.raises(ManifestError, match="would change decode too"):
        source.with_parallelism(Parallelism("tp", 4), role="prefill")


def test_a_mode_from_the_environment_is_read_and_overridden():
    mode = {"DYN_VLLM_DISAGGREGATION_MODE": "prefill"}
    source = Manifest(deployment(a=worker("vllm", env=mode), b=worker("vllm")))
    assert [each.role for each in source.info().workers] == ["prefill", "decode"]
    assert args(source.for_profiling("prefill"), "b")[:2] == ["--disaggregation-mode", "agg"]


ROUNDED = "Maximum concurrency for 4,096 tokens per request: 30.14x\n"
POOL = "KV Cache is allocated. dtype: torch.bfloat16, #tokens: 236751, K size: 1.0 GB\n"
PAGED = "[MemUsageChange] Allocated 4.87 GiB for max tokens in paged KV cache ({}).\n"


@pytest.mark.parametrize(
    ("backend", "log", "tokens"),
    [
        ("vllm", ROUNDED + "GPU KV cache size: \x1b[1m123,456\x1b[0m tokens\n", 123456),
        ("vllm", ROUNDED.replace(" ", "\xa0"), 123453),
        ("sglang", POOL, 236751),
        ("sglang", POOL + "max_total_num_tokens=200000, chunked_prefill_size=8192", 200000),
        ("trtllm", PAGED.format(8192) + PAGED.format(229984), 229984),
    ],
)
def test_kv_capacity_counts_every_attention_dp_rank(backend, log, tokens):
    source = one_worker(backend)
    assert source.with_parallelism(Parallelism("tep", 4)).kv_capacity(log) == tokens
    assert source.with_parallelism(Parallelism("dep", 4)).kv_capacity(log) == 4 * tokens


def test_kv_capacity_is_never_made_up():
    with pytest.raises(ManifestError, match="no line with trtllm's KV cache size"):
        OVERRIDES.kv_capacity("Loading weights")
    with pytest.raises(ManifestError, match="It is from sglang"):
        OVERRIDES.kv_capacity(POOL)
    mixed = OVERRIDES.with_parallelism(Parallelism("tp", 2), role="prefill")
    with pytest.raises(ManifestError, match="Give the role"):
        mixed.kv_capacity(PAGED.format(10))
    assert [mixed.kv_capacity(PAGED.format(10), role=r) for r in ("prefill", "decode")] == [10, 40]
