"""Each target and each sizing of whole files: the edit is there, and nothing else changed."""

import re
from pathlib import Path

import pytest

from disagg_server.planner.manifest import Manifest, Parallelism
from tests.planner.manifest.oracle import Cluster, Reading, lost_lines, overrides
from tests.support.corpus import corpus_files

OWN = sorted((Path(__file__).parent / "files").glob("*.yaml"))
PER_NODE = 8
# Each kind, on one node and on several.
SIZES = {
    "prefill": [Parallelism("tp", 2), Parallelism("tep", 32), Parallelism("dep", 4)],
    "decode": [Parallelism("tp", 16), Parallelism("tep", 4), Parallelism("dep", 32)],
    None: [Parallelism("dep", 8)],
}
GONE, ON = None, []
ONE = (GONE, ["1"])  # either will do
# The only lines that a sizing may rewrite: flags, counts, and aliases that it has to write out.
ABOUT_SIZE = re.compile(r"--|-tp|\[@\]|gpu|rdma/ib|multinode|nodeCount|- .?\d|[*&]\w|^ *name:")
COMMENT = re.compile(r"# [\w ]*")


def flags_for_target(backend, phase):
    prefill = phase == "prefill"
    return {"--disaggregation-mode": GONE} | {
        "vllm": {
            "--is-prefill-worker": GONE,
            "--is-decode-worker": GONE,
            "--enable-prefix-caching": GONE if prefill else ON,
            "--no-enable-prefix-caching": ON if prefill else GONE,
        },
        "sglang": {
            "--disaggregation-transfer-backend": GONE,
            "--disaggregation-bootstrap-port": GONE,
            "--disable-radix-cache": ON if prefill else GONE,
        },
        "trtllm": {"--disaggregation-strategy": GONE},
    }[backend]


def flags_for_size(backend, size, before):
    n, kind = [str(size.gpus)], size.kind
    if backend == "trtllm":
        return {"--tensor-parallel-size": n if "--tensor-parallel-size" in before else GONE}
    if backend == "sglang":
        wanted = {"--tp": n, "--ep": ONE if kind == "tp" else n, "--pp-size": ONE}
        if kind == "dep":
            return wanted | {"--dp": n, "--enable-dp-attention": ON}
        return wanted | {"--dp": ONE, "--enable-dp-attention": GONE, "--enable-dp-lm-head": GONE}
    hybrid = kind == "dep" and size.gpus > PER_NODE and "--data-parallel-hybrid-lb" in before
    return {
        "--tensor-parallel-size": ["1"] if kind == "dep" else n,
        "--data-parallel-size": {"tp": ONE, "tep": ["1"], "dep": n}[kind],
        "--pipeline-parallel-size": ONE,
        "--enable-expert-parallel": GONE if kind == "tp" else ON,
        "--data-parallel-hybrid-lb": ON if hybrid else GONE,
        "--data-parallel-size-local": [str(PER_NODE)] if hybrid else GONE,
    } | ({"--enable-eplb": GONE, "--eplb-config": GONE} if kind == "tp" else {})


def check_overrides(before, after, phase, size):
    wanted = {}
    if phase:
        wanted = {
            "cache_transceiver_config": None,
            "kv_cache_config.enable_block_reuse": phase == "decode",
        } | ({"disable_overlap_scheduler": False} if phase == "prefill" else {})
        before = {key: before[key] for key in before if "cache_transceiver_config." not in key}
        after = {k: after[k] for k in after if k in before | wanted or "kv_cache_config." not in k}
    if size:
        spread = size.kind != "tp"
        sizes = {
            "tensor_parallel_size": size.gpus,
            "moe_expert_parallel_size": size.gpus if spread else 1,
            "enable_attention_dp": size.kind == "dep",
            "moe_tensor_parallel_size": 1 if spread else size.gpus,
            "pipeline_parallel_size": 1,
        }
        needed = list(sizes)[: 3 if spread else 1]
        wanted |= {key: sizes[key] for key in sizes if key in needed or key in after}
    assert after == before | wanted


def check_worker(before, old, after, new, phase, size):
    was, now = before.flags(old), after.flags(new)
    if before.backend == "trtllm":
        check_overrides(overrides(was), overrides(now), phase, size)
    wanted = flags_for_target(before.backend, phase) if phase else {}
    if size:
        wanted |= flags_for_size(before.backend, size, was)
        limit, request = after.gpus(new)
        assert int(limit) == min(size.gpus, PER_NODE)
        assert request is None if before.gpus(old)[1] is None else int(request) == int(limit)
        nodes = {"nodeCount": size.gpus // PER_NODE} if size.gpus > PER_NODE else None
        assert after.parts[new].get("multinode") == nodes
        if (before.backend, phase) == ("sglang", "decode") and size.kind != "tp":
            wanted["--load-balance-method"] = ["round_robin"]
    for flag, value in wanted.items():
        assert now.pop(flag, GONE) in (value if value is ONE else [value]), flag
    assert list(now.items()) == [(flag, was[flag]) for flag in was if flag not in wanted]
    scope = {"sized": bool(size), "converted": bool(phase)}
    assert after.untouched(new, **scope) == before.untouched(old, **scope)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    return Cluster(tmp_path_factory.mktemp("cluster"))


@pytest.fixture(params=OWN + corpus_files("manifests/*.yaml"), ids=lambda path: path.stem)
def source(request):
    return Manifest.load(request.param)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_target_at_each_size(source, cluster, phase):
    before = Reading(source.text, cluster)
    workers = before.workers()
    kept = workers["decode"]
    names = set()
    for size in [None, *SIZES[phase]]:
        result = source.for_profiling(phase, size, gpus_per_node=PER_NODE)
        after = Reading(result.text, cluster)
        check_worker(before, workers.get(phase, kept), after, kept, phase, size)
        worker = after.parts.pop(kept)
        assert worker["type" if after.is_beta else "subComponentType"] == "decode"
        assert worker["replicas"] == 1
        others = {
            name: part
            for name, part in before.parts.items()
            if name not in workers.values()
            and "planner" not in (part.get("type"), part.get("componentType"))
        }
        assert repr(after.parts) == repr(others).replace("'--enforce-disagg', ", "")
        assert after.rest == before.rest
        assert re.fullmatch(f"{before.backend}-agg-[0-9a-f]{{8}}", after.name)
        if size:
            names.add(after.name)
            assert result.with_parallelism(size, gpus_per_node=PER_NODE).text == result.text
    assert len(names) == len(SIZES[phase])
    assert result.for_profiling(phase, size, gpus_per_node=PER_NODE).text == result.text


@pytest.mark.parametrize("role", ["prefill", "decode", None])
def test_each_size_in_place(source, cluster, role):
    before = Reading(source.text, cluster)
    sized = [name for phase, name in before.workers().items() if role in (phase, None)]
    for size in SIZES[role] if sized else []:
        result = source.with_parallelism(size, role=role, gpus_per_node=PER_NODE)
        after = Reading(result.text, cluster)
        assert list(after.parts) == list(before.parts)
        for name in before.parts:
            if name in sized:
                check_worker(before, name, after, name, None, size)
            else:
                assert after.parts[name] == before.parts[name]
        assert (after.name, after.rest) == (before.name, before.rest)
        assert {w.parallelism for w in result.info().workers if w.name in sized} == {size}
        assert result.with_parallelism(size, role=role, gpus_per_node=PER_NODE).text == result.text
        lost = lost_lines(source.text, result.text)
        assert [line for line in lost if not ABOUT_SIZE.search(line)] == []
        assert set(COMMENT.findall(result.text)) >= set(COMMENT.findall(source.text))
