"""Roles, GPUs and nodes, and the API as a value."""

from pathlib import Path

import pytest
import yaml

from disagg_server.planner.manifest import Info, Manifest, ManifestError, Parallelism, Worker
from tests.planner.manifest.build import HEAD, args, deployment, one_worker, service, worker

FILES = Path(__file__).parent / "files"
TP4 = Parallelism("tp", 4)


def test_info():
    assert Manifest.load(FILES / "scripts.yaml").info() == Info(
        name="scripts",
        api_version="nvidia.com/v1beta1",
        backend="sglang",
        model="acme/tiny-moe",
        port=8080,
        workers=(
            Worker(
                name="context",
                role="prefill",
                replicas=3,
                nodes=2,
                gpus_per_node=8,
                parallelism=Parallelism("dep", 16),
            ),
            Worker(
                name="generation",
                role="decode",
                replicas=None,
                nodes=1,
                gpus_per_node=None,
                parallelism=TP4,
            ),
        ),
    )


def test_what_the_file_does_not_say_is_none():
    info = one_worker("vllm", "--served-model-name", "$(SECRET)", "-tp", "$(N)").info()
    assert (info.model, info.port, info.workers[0].parallelism) == (None, None, None)
    assert one_worker("vllm", "-tp", "2", "-pp", "2").info().workers[0].parallelism is None


def test_an_edit_leaves_its_input_alone():
    source = Manifest.load(FILES / "anchors.yaml")
    result = source.with_replicas(5, role="prefill")
    assert [each.replicas for each in result.info().workers] == [5, 2]
    assert service(result, "cache")["replicas"] == 2
    assert source == Manifest((FILES / "anchors.yaml").read_text()) != result
    with pytest.raises(AttributeError):
        source.text = ""


def spanning(gpus):
    return {"multinode": {"nodeCount": 2}, "resources": {"limits": {"gpu": gpus}}}


@pytest.mark.parametrize(
    ("keys", "gpus", "per_node", "expected"),
    [
        ({}, 8, None, (1, 8)),
        ({"multinode": None, "resources": None}, 8, 4, (2, 4)),
        ({}, 12, 8, (2, 6)),
        (spanning("4"), 16, None, (4, 4)),
        (spanning("4"), 8, 8, (1, 8)),
        (spanning(4), 2, None, (1, 2)),
        ({}, 16, None, "Give the GPUs per node"),
        (spanning("64"), 16, None, "Give the GPUs per node"),
        ({}, 9, 8, "do not split evenly over 2 nodes"),
        ({}, 2, 0, "from 1 up"),
    ],
)
def test_nodes_and_gpus(keys, gpus, per_node, expected):
    source, size = one_worker("vllm", **keys), Parallelism("tp", gpus)
    if isinstance(expected, str):
        with pytest.raises(ManifestError, match=expected):
            source.with_parallelism(size, gpus_per_node=per_node)
        return
    result = source.with_parallelism(size, gpus_per_node=per_node)
    (sized,) = result.info().workers
    assert (sized.nodes, sized.gpus_per_node) == expected
    assert result.with_parallelism(size) == result


def test_a_conversion_takes_the_node_size_from_the_worker_that_it_drops():
    source = Manifest(deployment(prefill=worker("vllm"), decode=worker("vllm", **spanning("4"))))
    sized = [source.for_profiling("prefill", size) for size in source.candidates(4, 16)]
    shapes = [(w.nodes, w.gpus_per_node) for each in sized for w in each.info().workers]
    assert shapes == [(1, 4), (2, 4), (4, 4)]


def test_network_cards_follow_the_gpus_only_if_there_was_one_for_each():
    def cards(count):
        limits = {"gpu": "8", "custom": {"rdma/ib": count}}
        result = one_worker("vllm", resources={"limits": limits}).with_parallelism(TP4)
        return service(result)["resources"]["limits"]["custom"]["rdma/ib"]

    assert (cards("8"), cards("1")) == ("4", "1")


def test_gpus_that_are_claimed():
    part = worker("vllm", resources={"claims": [{"name": "gpu"}]})
    part["extraPodSpec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "t"}]
    template = """\
kind: ResourceClaimTemplate
metadata: {name: t}
spec: {spec: {devices: {requests: [{exactly: {deviceClassName: gpu.intel.com, count: 1}}]}}}
---
"""
    source = Manifest(template + deployment(prefill=part, decode=part))
    result = source.with_parallelism(TP4)
    assert result.text.startswith(template.replace("count: 1", "count: 4"))
    assert "limits" not in result.text
    with pytest.raises(ManifestError, match="shares its ResourceClaimTemplate with decode"):
        source.with_parallelism(TP4, role="prefill")


def test_an_engine_beside_a_sidecar():
    engine = {"name": "engine", "command": ["python3", "-m", "sglang.launch_server"]}
    pod = {"mainContainer": {"command": ["sidecar"]}, "containers": [engine]}
    source = Manifest(deployment(w={"componentType": "worker", "extraPodSpec": pod}))
    engine["command"] += ["--tp", "4"]
    engine["resources"] = {"limits": {"nvidia.com/gpu": "4"}}
    assert service(source.with_parallelism(TP4)) == {"componentType": "worker", "extraPodSpec": pod}


def test_a_sole_worker_serves_either_target():
    encoder = worker("vllm", "--disaggregation-mode", "encode")
    source = Manifest(deployment(w=worker("vllm"), images=encoder))
    assert [(each.name, each.role) for each in source.info().workers] == [("w", "aggregated")]
    assert args(source.for_profiling("prefill")) == ["--no-enable-prefix-caching"]
    assert service(source.for_profiling("decode"), "images") == encoder
    with pytest.raises(ManifestError, match=r"no prefill worker, only w \(aggregated\)"):
        source.with_parallelism(TP4, role="prefill")


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_only_the_language_model_of_a_multimodal_deployment_is_a_worker(backend):
    flags = {"a": "--multimodal-processor", "b": "--multimodal-encode-worker"}
    helpers = {name: worker(backend, flag) for name, flag in flags.items()}
    source = Manifest(deployment(**helpers, c=worker(backend, "--multimodal-worker")))
    result = source.for_profiling("decode", TP4)
    assert [(each.name, each.parallelism) for each in result.info().workers] == [("c", TP4)]
    assert {name: service(result, name) for name in helpers} == helpers


def test_a_multimodal_decode_worker_is_converted_to_do_both_phases():
    prefill = worker("vllm", "--multimodal-worker", "--is-prefill-worker")
    source = Manifest(deployment(p=prefill, w=worker("vllm", "--multimodal-decode-worker")))
    assert args(source.for_profiling("decode")) == [
        "--multimodal-worker",
        "--enable-prefix-caching",
    ]


def test_after_a_conversion_no_variable_demands_a_prefill_worker():
    envs = [{"name": name, "value": "true"} for name in ("OTHER", "DYN_ENFORCE_DISAGG")]
    picker = {"componentType": "epp", "envs": envs}
    source = Manifest(deployment(picker=picker, prefill=worker("vllm"), decode=worker("vllm")))
    result = service(source.for_profiling("prefill"), "picker")
    assert [each["value"] for each in result["envs"]] == ["true", "false"]


@pytest.mark.parametrize(
    ("words", "model"),
    [("acme/m -tp 2", "acme/m"), ("/m --served-model-name named", "named"), ("-tp 2", None)],
)
def test_the_model_of_vllm_serve(words, model):
    pod = {"mainContainer": {"command": ["vllm", "serve"], "args": words.split()}}
    assert Manifest(deployment(w={"extraPodSpec": pod})).info().model == model


def test_several_workers_of_a_role():
    part = worker("sglang")
    source = Manifest(deployment(prefill=part, decode_a=part, decode_b=part))
    assert [each.name for each in source.for_profiling("prefill").info().workers] == ["decode_a"]
    sized = source.with_parallelism(TP4, role="decode").info().workers
    assert [each.parallelism.gpus for each in sized] == [1, 4, 4]
    with pytest.raises(ManifestError, match="decode_a and decode_b are all decode workers"):
        source.with_replicas(2, role="decode")


def test_several_deployments():
    first = deployment(w=worker("vllm"))
    text = first + "---\n" + deployment(w=worker("sglang")).replace("small", "other")
    with pytest.raises(ManifestError, match="several deployments: small, other"):
        Manifest(text)
    result = Manifest(text, deployment="other").for_profiling("decode").with_parallelism(TP4)
    assert result.text.startswith(first)
    assert result.info().backend == "sglang"


def test_the_backend_can_be_given():
    text = deployment(w=worker("custom"))
    with pytest.raises(ManifestError, match="backend cannot be told"):
        Manifest(text)
    assert args(Manifest(text, backend="sglang").with_parallelism(TP4)) == ["--tp", "4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no document with `kind: DynamoGraphDeployment`"),
        ("- 1\n---\nplain", "no document with"),
        ("a: 1\nb: [", "Line 3 is not valid YAML"),
        ("a:\n\tb: 1", "indented with a tab"),
        ("a: &x [*x]", "alias with no anchor"),
        ("[" * 500, "nested too deeply"),
        ("a: \0", "control characters"),
        (HEAD.replace("  name: small\n", ""), "no metadata.name"),
        (HEAD.replace("v1alpha1", "v2"), "apiVersion is 'nvidia.com/v2'"),
        (HEAD + "spec: 3", "no spec.services"),
        (deployment(Frontend=None), "has no worker"),
        (deployment(w=worker("mocker")) + "  backendFramework: mocker", "'mocker' is none of"),
    ],
    ids=lambda each: each[:20],
)
def test_bad_input_is_named(text, message):
    with pytest.raises(ManifestError, match=message):
        Manifest(text)


def test_any_value_of_the_wrong_type_gives_an_edit_or_a_manifest_error():
    def damaged(value):
        keys = range(len(value)) if isinstance(value, list) else value
        for key in keys if isinstance(value, list | dict) else ():
            for wrong in (
                *([[7]] if isinstance(value[key], dict | str) else ["x"]),
                *damaged(value[key]),
            ):
                copy = value.copy()
                copy[key] = wrong
                yield copy

    part = worker("trtllm", env={"A": "b"}, **spanning("4"))
    outcomes = set()
    for document in damaged(yaml.safe_load(deployment(w=part))):
        try:
            Manifest(yaml.safe_dump(document)).for_profiling("decode", TP4).info()
            outcomes.add("edited")
        except ManifestError:
            outcomes.add("refused")
    assert outcomes == {"edited", "refused"}
