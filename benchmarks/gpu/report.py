"""The figures beside their floors and targets. Each function takes the results so far, by step."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from benchmarks.gpu import serving
from benchmarks.gpu.clusters import CHUNK
from benchmarks.gpu.models import LLAMA_8B
from benchmarks.gpu.workloads import DECODE_CONTEXT, STREAM_OUTPUT, STREAM_PROMPT, STREAMS
from benchmarks.scorecard import Line
from benchmarks.verdict import Verdict

Results = dict[str, Any]

_LAYERS, _HIDDEN = LLAMA_8B["num_hidden_layers"], LLAMA_8B["hidden_size"]
_KV_WIDTH = _HIDDEN // LLAMA_8B["num_attention_heads"] * LLAMA_8B["num_key_value_heads"]
_LAYER_WEIGHTS = (
    _LAYERS * _HIDDEN * (2 * _HIDDEN + 2 * _KV_WIDTH + 3 * LLAMA_8B["intermediate_size"])
)
_HEAD_WEIGHTS = _HIDDEN * LLAMA_8B["vocab_size"]


def decode_bytes(batch: int) -> int:
    """Every weight but the embedding table, and the KV cache, at two bytes a value."""
    return 2 * (_LAYER_WEIGHTS + _HEAD_WEIGHTS + batch * DECODE_CONTEXT * _LAYERS * 2 * _KV_WIDTH)


def prefill_flops(length: int) -> int:
    """The layers for each token, the head for the last, and the causal half of attention."""
    return 2 * (_LAYER_WEIGHTS * length + _HEAD_WEIGHTS + _LAYERS * _HIDDEN * length**2)


def floors(results: Results) -> Iterator[Line]:
    engine = results["engine"]
    bandwidth, rate = engine["copy_bytes_per_second"], engine["matmul_flops"]
    yield (
        f"A copy moves {bandwidth / 1e12:.2f} TB/s. A matmul runs at {rate / 1e12:.0f} TFLOP/s, "
        f"and at {engine['sustained_matmul_flops'] / 1e12:.0f} when kept up for a second."
    )
    for batch, seconds in engine["decode"].items():
        what = f"decode step, {batch} x {DECODE_CONTEXT:,} tokens"
        target = 1.35 if batch == "64" else None
        yield _against_floor(what, seconds, decode_bytes(int(batch)) / bandwidth, target)
    for length, seconds in engine["prefill"].items():
        floor = max(prefill_flops(int(length)) / rate, decode_bytes(0) / bandwidth)
        target = 1.4 if length == "8192" else None
        yield _against_floor(f"prefill of {int(length):,} tokens", seconds, floor, target)


def _against_floor(what: str, seconds: float, floor: float, target: float | None) -> Line:
    figure = f"{_ms(seconds)} ms, {seconds / floor:.2f}x its floor of {_ms(floor)} ms"
    if target is None:
        return f"       {what}: {figure}"
    return Verdict(what, figure, f"{target}x", seconds <= target * floor)


def handoff(results: Results) -> Iterator[Line]:
    times = results["handoff"]
    way = "TCP" if times["bytes_by_tcp"] else "CUDA IPC"
    figure = f"{_ms(times['median'])} ms by {way}; the first took {_ms(times['first'])} ms"
    what = f"hand-off of {serving.HANDOFF_TOKENS:,} tokens"
    yield Verdict(what, figure, "5 ms", times["median"] <= 0.005)


def throughput(results: Results) -> Iterator[Line]:
    bare = results["engine"]["tokens_per_second"]
    yield (
        f"{STREAMS} streams of {STREAM_PROMPT} prompt and {STREAM_OUTPUT} output tokens. "
        f"The bare engine gives {bare:,.0f} tokens/s."
    )
    for name, workers in (("disaggregated", "two workers"), ("aggregated", "one in both roles")):
        rate = results[f"throughput, {name}"]
        figure = f"{rate:,.0f} tokens/s, {rate / bare:.2f}x the bare engine"
        yield Verdict(f"through the proxy, {workers}", figure, "0.85x", rate >= 0.85 * bare)


def baselines(results: Results) -> Iterator[Line]:
    theirs, ours = results["transformers"], results["throughput, disaggregated"]
    plain, batched = theirs["generate"], theirs["generate_batch"]
    other = f"gives {batched:,.0f}" if batched else "was stopped once it had taken longer"
    yield f"generate gives {plain:,.0f} tokens/s, and generate_batch {other}."
    ratio = ours / max(plain, batched or 0)
    yield Verdict("disaggregated, through the proxy", f"{ratio:.2f}x the better", "3x", ratio >= 3)
    tuned = theirs["generate_without_cudnn"]
    yield f"Without cuDNN's attention, generate gives {tuned:,.0f}, and we {ours / tuned:.2f}x."


def mixed(results: Results) -> Iterator[Line]:
    yield (
        f"{serving.MIXED_STREAMS} streams, beside {serving.LONG_RATE} prompts of "
        f"{serving.LONG_PROMPT:,} tokens a second. Chunks are of {CHUNK} tokens. Times are in ms."
    )
    columns = {
        "long_ttft_p50": "long TTFT",
        "stream_ttft_p50": "stream TTFT",
        "itl_p50": "ITL p50",
        "itl_p99": "ITL p99",
    }
    yield " " * 14 + "".join(f"{title:>13}" for title in (*columns.values(), "tokens/s"))
    for name in ("disaggregated", "aggregated", "chunked"):
        row = results[f"mixed, {name}"]
        times = "".join(f"{_ms(row[key]):>13}" for key in columns)
        yield f"{name:<14}{times}{row['tokens_per_second']:>13,.0f}"


def routing(results: Results) -> Iterator[Line]:
    for clients, rates in results["routing"].items():
        ours, plain = fmean(rates["kv_cache_aware"]), fmean(rates["load_balancing"])
        what = f"kv_cache_aware, {clients} clients with prompts of {serving.SHORT_PROMPT} tokens"
        figure = f"{ours:.0f} prompts/s, {ours / plain:.1%} of load_balancing's {plain:.0f}"
        figure += f", whose trials span {min(rates['load_balancing']):.0f}"
        figure += f" to {max(rates['load_balancing']):.0f}"
        yield Verdict(what, figure, "97%", ours >= 0.97 * plain)


def latency(results: Results) -> Iterator[Line]:
    for load in results["latency, context"] + results["latency, generation"]:
        figures = ", ".join(f"{name} {_ms(value)} ms" for name, value in load["measured"].items())
        yield f"{load['role']} worker, {load['rate']} requests/s: {figures}"


def profile(results: Results) -> Iterator[Line]:
    yield f"The profile is in {results['profile']}"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f}"
