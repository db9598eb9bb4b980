"""Torch engines in this process. torch is imported late, so that collecting tests stays quick.

They run on the GPU where there is one, and in float32 unless a test says otherwise.
"""

import os
import random
import shutil
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import msgspec
import pytest

from benchmarks.gpu.models import write_model
from disagg_server.common.net.listener import listen
from disagg_server.worker.engine import Request, Sampling
from disagg_server.worker.engines.flags import overlay
from disagg_server.worker.engines.settings import Settings
from tests.support.waiting import until

ON_GPU = shutil.which("nvidia-smi") is not None
_MAY_SKIP = find_spec("torch") is None and not os.environ.get("DISAGG_REQUIRE_PROGRAMS")
needs_torch = [pytest.mark.slow, pytest.mark.skipif(_MAY_SKIP, reason="run `scripts/setup torch`")]
needs_gpu = [*needs_torch, pytest.mark.gpu, pytest.mark.skipif(not ON_GPU, reason="needs a GPU")]

VOCAB_SIZE = 300
TINY = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 20, "head_dim": 24},
    "qwen2": {
        "model_type": "qwen2",
        "hidden_size": 96,
        "num_attention_heads": 6,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rope_scaling": YARN},
}
DEFAULTS = {"dtype": "float32", "max_batch_size": 8, "kv_cache_config": {"max_tokens": 4096}}


def write_checkpoint(folder, seed=0, **changes):
    """Returns transformers' own model. Its norms and biases are random too, so they all count."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    write_model(folder, TINY | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    for weight in model.requires_grad_(False).parameters():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def settings_of(**settings):
    return msgspec.convert(overlay(DEFAULTS, settings), Settings)


@cache
def model_in(folder, dtype):
    from disagg_server.worker.engines.torch.model import load_model

    return load_model(folder, settings_of(dtype=dtype))


@asynccontextmanager
async def running(folder, runs_ahead=True, grammars=None, **settings):
    """An engine, which must have freed every block by the time that the block ends."""
    from disagg_server.worker.engines.torch.engine import TorchEngine
    from disagg_server.worker.engines.torch.runner import Runner

    settings = settings_of(**settings)
    sockets = listen("127.0.0.1", 0)
    endpoint = f"tcp://127.0.0.1:{sockets[0].getsockname()[1]}"
    runner = Runner(model_in(folder, settings.dtype), settings)
    runner.runs_ahead = runs_ahead  # as on a GPU, so that CI covers it
    engine = TorchEngine(runner, settings, endpoint, None, grammars)
    async with engine.running(sockets):
        yield engine
        await until(lambda: engine.fault() or not engine.load().kv_blocks_used)


def random_prompt(length, seed=0):
    return random.Random(seed * 100_000 + length).choices(range(VOCAB_SIZE), k=length)


def greedy(prompt, max_tokens=12, **sampling):
    options = {"temperature": 0, "logprobs": 0} | sampling
    return Request(prompt, Sampling(max_tokens=max_tokens, **options))


async def whole(engine, request):
    async with aclosing(engine.generate(request)) as deltas:
        return [delta async for delta in deltas]


async def prefilled(context, request):
    """Run the context leg, and return the request for the generation leg."""
    (delta,) = await whole(context, replace(request, type="context_only"))
    return replace(request, type="generation_only", handoff=delta.handoff)


async def split(context, generation, request):
    return await whole(generation, await prefilled(context, request))


def ids(deltas):
    return [delta.token.id for delta in deltas]
