"""What only a GPU can show: `pytest -m gpu`. The other tests here also use a GPU if they can."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.gpu.models import LLAMA_8B, write_model
from disagg_server.common.core.errors import StartupError
from tests.support import worker_process as process
from tests.support.waiting import until_sync
from tests.support.worker_legs import prefilled
from tests.worker.engines.torch.harness import (
    DEFAULTS,
    TINY,
    greedy,
    ids,
    model_in,
    needs_gpu,
    random_prompt,
    running,
    settings_of,
    whole,
    write_checkpoint,
)

pytestmark = needs_gpu

# The layers of Llama-3.1-8B and of Qwen3-8B, but only two of them.
WIDE = {
    "hidden_size": 4096,
    "intermediate_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
async def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(tmp_path, family):
    import torch

    reference = write_checkpoint(tmp_path, model_type=family, **WIDE).cuda()
    rough = type(reference).from_pretrained(tmp_path, dtype=torch.bfloat16).cuda()
    settings = {"max_num_tokens": 2048, "kv_cache_config": {"max_tokens": 16_384}}
    requests = [greedy(random_prompt(length), 8, logprobs=20) for length in (5000, 700, 130, 1)]
    async with running(tmp_path, dtype="bfloat16", **settings) as engine:
        answers = await asyncio.gather(*(whole(engine, request) for request in requests))
    ours, theirs = [], []
    for request, deltas in zip(requests, answers, strict=True):
        tokens = torch.tensor([request.prompt + ids(deltas)[:-1]]).cuda()
        top = torch.tensor([delta.token.logprobs.top for delta in deltas]).cuda()
        with torch.no_grad():
            exact, rounded = (
                model(tokens).logits[0, -8:].float().log_softmax(-1).gather(1, top[..., 0].long())
                for model in (reference, rough)
            )
        ours.append(top[..., 1] - exact)
        theirs.append(rounded - exact)
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"{family}: logprob error {ours.std():.4f} rms, {ours.abs().max():.4f} at most")
    print(f"transformers in bfloat16: {theirs.std():.4f} rms, {theirs.abs().max():.4f} at most")
    assert ours.norm() < 1.25 * theirs.norm()
    assert ours.abs().max() < 0.2
    model_in.cache_clear()


async def test_a_step_never_makes_the_event_loop_wait_for_the_gpu(tmp_path):
    import torch

    write_checkpoint(tmp_path)
    options = {"temperature": 1, "top_p": 0.9, "top_k": 9, "min_p": 0.1, "seed": 1, "logprobs": 2}
    options |= {"repetition_penalty": 2, "presence_penalty": 1, "embedding_bias": (0.1,) * 300}
    async with running(tmp_path) as engine:
        request = greedy([1, 2], bad_token_ids=frozenset([3]), **options)
        torch.cuda.set_sync_debug_mode("error")  # which allows waiting for an event
        try:
            assert len(await whole(engine, request)) == 12
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_model_that_does_not_fit_is_told_the_sizes(tmp_path):
    from disagg_server.worker.engines.torch.model import load_model

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with pytest.raises(StartupError, match=r"weights take 15\.0 GiB.* share of 10\.0 GiB"):
        load_model(tmp_path, settings_of(dtype="auto", gpu_memory_limit_gib=10))


def test_a_handoff_by_ipc_and_a_context_worker_that_dies_in_one(tmp_path):
    import torch

    model = write_model(tmp_path / "model", TINY)
    flags = [str(model), "--engine", "torch", "--load_format", "dummy"]
    large = {"kv_cache_config": {"max_tokens": 16 << 20}}  # 8 GiB
    small = {"kv_cache_config": {"max_tokens": 160, "tokens_per_block": 5}}
    specs = (process.Spec(flags, DEFAULTS | sizes) for sizes in (large, small))
    body = {"prompt": random_prompt(100), "max_tokens": 12, "temperature": 0}
    with process.running(tmp_path, *specs) as (context, generation), ThreadPoolExecutor() as pool:
        expected = context.ask(body)["choices"]
        assert generation.ask(prefilled(context, body))["choices"] == expected
        assert generation.stats()["kv_ipc_received_bytes"] == 100 * 512

        # With its cache full, the generation worker stops between the offer and the copy.
        other = body | {"prompt": random_prompt(100, seed=1)}
        hog = prefilled(generation, other)
        orphan = pool.submit(generation.post, prefilled(context, body | {"cache_salt": "new"}))
        context.wait_for(handoffs_claimed=2)
        free = torch.cuda.mem_get_info()[0]
        context.process.kill()
        context.process.wait()
        generation.ask(hog)
        assert orphan.result().json()["code"] == "kv_transfer_failed"
        assert generation.ask(body)["choices"] == expected
        until_sync(lambda: torch.cuda.mem_get_info()[0] > free + (7 << 30))


def test_a_mapped_cache_can_still_be_read_once_its_owner_is_dead(tmp_path):
    """So a copy that is under way cannot fault."""
    import subprocess
    import sys

    import torch

    from disagg_server.worker.engines.torch import gpu_ops, ipc

    script = """
import sys, torch
from disagg_server.worker.engines.torch import ipc
cache = torch.full((8, 2, 65536, 8, 128), 7.0, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
print(ipc.export_handle(cache.data_ptr()).hex(), flush=True)
sys.stdin.read()
"""
    cache = torch.zeros((8, 2, 65536, 8, 128), device="cuda", dtype=torch.bfloat16)
    slots = torch.arange(65536, device="cuda", dtype=torch.int32)[:, None].repeat(1, 2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        start = ipc.open_handle(bytes.fromhex(owner.stdout.readline()))
        source = ipc.DevicePointer(start, cache.dtype)
        for _ in range(200):
            gpu_ops.copy_slots(source, 65536, cache, slots)
        owner.kill()
    gpu_ops.copy_slots(source, 65536, cache.zero_(), slots)
    assert cache.min() == cache.max() == 7
    ipc.close_handle(start)
