"""The real TensorRT-LLM, on real GPUs: `pytest -m gpu`. DISAGG_GPU_MODEL names another model."""

import os
import shutil
import subprocess
import sys
from contextlib import aclosing
from dataclasses import replace
from importlib.util import find_spec

import pytest

from disagg_server.worker.engine import Request, Sampling
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.load import EngineOptions, load_engine
from disagg_server.worker.kv.handoff import decode_handoff, encode_handoff

MODEL = os.environ.get("DISAGG_GPU_MODEL", DEFAULT_MODEL)
SMALL = {"max_seq_len": 512, "max_batch_size": 4, "disable_overlap_scheduler": True}


def count_gpus():
    if not (find_spec("tensorrt_llm") and shutil.which("nvidia-smi")):
        return 0
    import torch

    return torch.cuda.device_count()


GPUS = count_gpus()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not GPUS, reason="needs TensorRT-LLM and an NVIDIA GPU"),
]


def load():
    args = SMALL | {
        "kv_cache_config": {"free_gpu_memory_fraction": 0.2},
        "cache_transceiver_config": {"backend": "DEFAULT"},
    }
    return load_engine(EngineOptions("trtllm", MODEL, "127.0.0.1", None, args))


async def test_a_handoff_between_two_engines_gives_the_same_answer():
    first, second = load(), load()
    prompt = first.tokenizer.encode("The capital of France is", add_special_tokens=True)
    request = Request(prompt, Sampling(max_tokens=8, temperature=0, ignore_eos=True, logprobs=1))
    async with first.running() as context, second.running() as generation:
        whole = [delta async for delta in generation.generate(request)]
        ids = [delta.token.id for delta in whole]
        assert "Paris" in first.tokenizer.decode(ids, skip_special_tokens=True)
        assert (len(ids), whole[-1].finish_reason) == (8, "length")
        assert all(delta.token.logprobs.logprob <= 0 for delta in whole)

        (leg,) = [delta async for delta in context.generate(replace(request, type="context_only"))]
        handoff, type = decode_handoff(encode_handoff(leg.handoff, "generation_only"))
        rest = generation.generate(replace(request, type=type, handoff=handoff))
        assert [delta.token.id async for delta in rest] == ids

        endless = replace(request, sampling=Sampling(ignore_eos=True))
        async with aclosing(generation.generate(endless)) as deltas:
            await anext(deltas)
        assert [delta.token.id async for delta in generation.generate(request)] == ids
        assert generation.fault() is None


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_up_answers_through_two_of_its_servers(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"model: {MODEL}\nmax_seq_len: 512\nproxy: {{server_start_timeout: 1500}}")
    command = [sys.executable, "-m", "disagg_server", "up", "-c", config, "--engine", "trtllm"]
    result = subprocess.run([*command, "--port", "0", "--once"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "First token after" in result.stdout
