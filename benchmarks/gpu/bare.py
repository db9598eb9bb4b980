"""Measurements with no server, each in a process of its own so that it gives its memory back.

python -m benchmarks.gpu.bare engine|transformers MODEL_FOLDER RESULT_FILE
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
import uvloop
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.generation.continuous_batching.utils import WorkloadHints

from benchmarks.gpu.workloads import DECODE_CONTEXT, STREAM_OUTPUT, STREAM_PROMPT, STREAMS, Prompts
from disagg_server.worker.engine import Engine, Request, Sampling
from disagg_server.worker.engines.load import EngineOptions, load_engine

DECODE_STEPS, DECODE_BATCHES = 96, (1, 64, 256)
PREFILL_LENGTHS = (128, 2048, 8192)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The mean of several runs on the GPU, after three to warm up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):
        work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def ceilings() -> dict[str, float]:
    """The best of five rounds, on random data: zeros take less power and so run faster."""
    source = torch.randn(1 << 30, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    a, b = source[: 2 * 8192**2].view(2, 8192, 8192)
    copy = min(_seconds(lambda: target.copy_(source), 10) for _ in range(5))
    matmul = min(_seconds(lambda: a @ b, 10) for _ in range(5))
    return {
        "copy_bytes_per_second": 2 * source.nbytes / copy,
        "matmul_flops": 2 * 8192**3 / matmul,
        # For as long as a series of prefills, by when the card has reached its power limit.
        "sustained_matmul_flops": 2 * 8192**3 / _seconds(lambda: a @ b, 700),
    }


async def _token_times(engine: Engine, prompt: list[int], max_tokens: int) -> list[float]:
    request = Request(prompt, Sampling(max_tokens=max_tokens, temperature=0))
    return [time.perf_counter() async for _ in engine.generate(request)]


async def decode_step(engine: Engine, prompts: Prompts, batch: int) -> float:
    """The median time between tokens while all sequences run: a whole turn of the step loop."""
    length = DECODE_CONTEXT - DECODE_STEPS // 2
    answers = await asyncio.gather(
        *[_token_times(engine, prompts(length), DECODE_STEPS) for _ in range(batch)]
    )
    first_end = min(times[-1] for times in answers)
    latest = max(answers, key=lambda times: times[0])
    return statistics.median(b - a for a, b in pairwise(latest) if b <= first_end)


async def prefill(engine: Engine, prompts: Prompts, length: int) -> float:
    seconds = []
    for prompt in [prompts(length) for _ in range(6)]:
        began = time.perf_counter()
        seconds.append((await _token_times(engine, prompt, 1))[0] - began)
    return statistics.median(seconds[1:])


async def throughput(engine: Engine, prompts: Prompts) -> float:
    batch = [prompts(STREAM_PROMPT) for _ in range(STREAMS)]
    began = time.perf_counter()
    answers = await asyncio.gather(*(_token_times(engine, each, STREAM_OUTPUT) for each in batch))
    return sum(map(len, answers)) / (time.perf_counter() - began)


def measure_engine(folder: str) -> dict[str, Any]:
    result: dict[str, Any] = {}
    before = ceilings()
    torch.cuda.empty_cache()
    options = EngineOptions("torch", folder, "127.0.0.1", None, {"load_format": "dummy"})
    loaded = load_engine(options)

    async def measure() -> None:
        async with loaded.running() as engine:
            prompts = Prompts(engine.info.vocab_size)
            result["prefill"] = {n: await prefill(engine, prompts, n) for n in PREFILL_LENGTHS}
            result["decode"] = {n: await decode_step(engine, prompts, n) for n in DECODE_BATCHES}
            result["tokens_per_second"] = await throughput(engine, prompts)

    uvloop.run(measure())
    torch.cuda.empty_cache()
    # The higher of two, so that a slow moment cannot flatter the engine.
    return result | {name: max(rate, before[name]) for name, rate in ceilings().items()}


def measure_transformers(folder: str) -> dict[str, Any]:
    """Output tokens a second, with its default attention and settings."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompts = Prompts(config.vocab_size)
    batch = [prompts(STREAM_PROMPT) for _ in range(STREAMS)]

    def generate(max_tokens: int) -> int:
        ids = torch.tensor(batch, device="cuda")
        options = {"max_new_tokens": max_tokens, "do_sample": False, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[:, STREAM_PROMPT:].cpu().numel()

    def rate() -> float:
        generate(4)
        began = time.perf_counter()
        return generate(STREAM_OUTPUT) / (time.perf_counter() - began)

    default = rate()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        tuned = rate()  # cuDNN, which torch may choose, makes a new plan for each length
    torch.cuda.empty_cache()
    batched = _generate_batch(model, batch, STREAMS * STREAM_OUTPUT / default)
    return {"generate": default, "generate_without_cudnn": tuned, "generate_batch": batched}


def _generate_batch(model: Any, batch: list[list[int]], most_seconds: float) -> float | None:
    """Through the manager behind `generate_batch`, so that its set-up is not counted.

    None if it takes longer than `generate` did: it is then not the better one, and is stopped.
    """
    with model.continuous_batching_context_manager(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        timeout=5,
        workload_hints=WorkloadHints(STREAM_PROMPT, STREAM_OUTPUT, len(batch)),
    ) as manager:
        manager.add_request(batch[0][:8], max_new_tokens=2)
        if manager.get_result(timeout=120) is None:
            raise RuntimeError("generate_batch gave no answer")
        began, tokens = time.perf_counter(), 0
        unfinished = {manager.add_request(each, max_new_tokens=STREAM_OUTPUT) for each in batch}
        while unfinished and time.perf_counter() - began < most_seconds:
            if output := manager.get_result(timeout=0.1):
                if output.error:
                    raise RuntimeError(f"generate_batch failed: {output.error}")
                unfinished.remove(output.request_id)
                tokens += len(output.generated_tokens)
        for id in unfinished:
            manager.cancel_request(id)
        return None if unfinished else tokens / (time.perf_counter() - began)


if __name__ == "__main__":
    name, folder, file = sys.argv[1:]
    result = {"engine": measure_engine, "transformers": measure_transformers}[name](folder)
    Path(file).write_text(json.dumps(result))
