"""Profiles made from formulas, so that a plan can be worked out on paper."""

import json
from pathlib import Path

from disagg_server.planner.profile.model import Profile
from disagg_server.planner.simulator.curves import Curves

MANIFEST = """\
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata: {name: demo}  # stays
spec:
  services:
""" + "".join(
    f"""\
    {role}:
      componentType: worker
      subComponentType: {role}
      replicas: 1
      resources:
        limits:
          gpu: "1"
      extraPodSpec:
        mainContainer:
          command: [python3, -m, dynamo.vllm]
          args: [--model, m]
"""
    for role in ("prefill", "decode")
)


def profile(
    first=lambda tokens: tokens / 1000,
    step=lambda size, context: 0.01 * size,
    lanes=1,
    lengths=(100, 1000, 10_000),
    sizes=(1, 2, 4, 8, 16, 32, 64),
    complete=True,
    **worker,
):
    """By default a token takes 1 ms to prefill, and a step 10 ms for each sequence."""
    facts = {"model": "m", "simulated": False, "gpus": 1, "parallelism": "tp", "kv_tokens": 10**6}
    prefill = [
        {
            "prompt_tokens": n,
            "first_token_seconds": first(n),
            "tokens_per_second": lanes * n / first(n),
        }
        for n in (lengths if first else ())
    ]
    decode = [
        {
            "prompt_tokens": n,
            "context_tokens": n,
            "concurrency": size,
            "inter_token_seconds": step(size, n),
            "tokens_per_second": size / step(size, n),
        }
        for n in (lengths if step else ())
        for size in sizes
    ]
    return Profile(complete=complete, worker=facts | worker, prefill=prefill, decode=decode)


def curves(name="p", **how):
    return Curves(name, profile(**how))


def saved(name="p.json", **how):
    Path(name).write_text(profile(**how).model_dump_json())
    return name


def saved_trace(rows, name="trace.jsonl"):
    """Each row is seconds, prompt and output tokens, and perhaps ids for blocks of 512."""
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    lines = (dict(zip(keys, (1000 * at, *rest), strict=False)) for at, *rest in rows)
    Path(name).write_text("\n".join(map(json.dumps, lines)))
    return name
