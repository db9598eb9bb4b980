"""Asks a worker for its model, engine, GPUs and limits."""

import json
import re
from collections.abc import Mapping
from typing import Any

from disagg_server.common.config.errors import validate
from disagg_server.common.core.engines import ENGINE_BY_OWNER
from disagg_server.common.core.errors import StartupError
from disagg_server.planner.profile.client import WorkerClient
from disagg_server.planner.profile.model import EMBEDDED_ENGINES, WorkerFacts


async def discover(client: WorkerClient, given: Mapping[str, Any]) -> WorkerFacts:
    """`given` holds fields of `WorkerFacts`. Those that are not None win over the server's."""
    card = await _model_card(client, given.get("model"))
    owner = str(card.get("owned_by"))
    reported: dict[str, Any] = {
        "model": card["id"],
        "engine": ENGINE_BY_OWNER.get(owner),
        "simulated": card.get("simulated") is True,
        "parallelism": "tp",
        "context_limit": _count(card.get("max_model_len")),
    }
    # Asked only of the engine that is known to have them: TensorRT-LLM's /metrics is a queue.
    if owner == "vllm":
        reported["kv_tokens"] = _vllm_kv_tokens(await client.get("/metrics") or b"")
    elif owner == "sglang":
        info = await _object(client, "/server_info") or await _object(client, "/get_server_info")
        reported |= _sglang_facts(info)
    elif owner == "disagg-server":
        reported |= _own_facts(await _object(client, "/server_info"))
    facts = reported | {key: value for key, value in given.items() if value is not None}
    if not facts.get("gpus"):
        raise StartupError(f"{client.url} does not tell how many GPUs it uses. Give --gpus.")
    return validate(WorkerFacts, facts)


async def _model_card(client: WorkerClient, model: str | None) -> dict[str, Any]:
    listed = (await _object(client, "/v1/models")).get("data")
    cards = [
        card
        for card in (listed if isinstance(listed, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    ]
    if model:
        named = [card for card in cards if card["id"] == model]
        return (named or cards or [{}])[0] | {"id": model}
    if not cards:
        raise StartupError(f"{client.url} names no model at /v1/models. Give --model.")
    return cards[0]


async def _object(client: WorkerClient, path: str) -> dict[str, Any]:
    try:
        data = json.loads(await client.get(path) or b"{}")
    except ValueError:
        return {}
    return data if isinstance(data, dict) else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def _vllm_kv_tokens(metrics: bytes) -> int | None:
    """There is a line for each data-parallel rank."""
    lines = re.findall(rb"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
    ranks = [{k: int(v) for k, v in re.findall(rb'(\w+)="(\d{1,12})"', line)} for line in lines]
    if tokens := sum(rank.get(b"kv_cache_size_tokens", 0) for rank in ranks):
        return tokens
    # Older versions have only the blocks, already summed over the ranks.
    blocks = (rank.get(b"num_gpu_blocks", 0) * rank.get(b"block_size", 0) for rank in ranks)
    return max(blocks, default=0) or None


def _sglang_facts(info: Mapping[str, Any]) -> dict[str, Any]:
    tp = _count(info.get("tp_size"))
    pp, dp, ep = (_count(info.get(f"{kind}_size")) or 1 for kind in ("pp", "dp", "ep"))
    facts: dict[str, Any] = {}
    if tokens := _count(info.get("max_total_num_tokens")):
        facts["kv_tokens"] = tokens * dp
    if tp and info.get("enable_dp_attention"):
        facts |= {"gpus": tp * pp, "parallelism": "dep" if (pp, dp) == (1, tp) else "mixed"}
    elif tp:
        kind = {tp: "tep", 1: "tp"}.get(ep, "mixed") if pp == dp == 1 else "mixed"
        facts |= {"gpus": tp * pp * dp, "parallelism": kind}
    return facts


def _own_facts(info: Mapping[str, Any]) -> dict[str, Any]:
    engine = info.get("engine")
    return {
        "engine": engine if isinstance(engine, str) else None,
        "gpus": 1 if engine in EMBEDDED_ENGINES else None,
        "context_limit": _count(info.get("max_seq_len")),
        "kv_tokens": _count(info.get("kv_tokens")),
        "max_batch_size": _count(info.get("max_batch_size")),
    }
