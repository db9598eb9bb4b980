"""The torch engine behind each frontend, and in a cluster that `up` starts."""

import json
import os
import signal

import httpx
import pytest

from benchmarks.gpu.models import write_model
from tests.launcher.conftest import up  # noqa: F401
from tests.support.scrape import Scrape
from tests.support.waiting import until_sync
from tests.worker.engines.torch.harness import DEFAULTS, ON_GPU, TINY, needs_torch

pytestmark = needs_torch


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", TINY | {"max_position_embeddings": 100_000})


@pytest.mark.timeout(240)
def test_up_serves_split_and_a_stream_outlives_its_generation_worker(up, model, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(model.parent / "inductor"))  # not in TMPDIR
    roomy = {"kv_cache_config": {"max_tokens": 100_000}}
    sections = {"context_servers": DEFAULTS | roomy, "generation_servers": DEFAULTS | roomy}
    sections["generation_servers"]["num_instances"] = 2
    flags = "--engine", "torch", "--model", str(model), "--load_format", "dummy", "--demo"
    launcher = up({"hostname": "127.0.0.1", "port": 0, **sections}, *flags)
    until_sync(
        lambda: "Ctrl-C" in launcher.stdout or launcher.process.poll() is not None, within=180
    )
    url = f"{launcher.ready()}/v1/completions"
    assert "received the KV cache of 9 prompt tokens, computed 0 prompt tokens" in launcher.stdout
    assert ("on GPU" if ON_GPU else "on the CPU") in launcher.stderr
    workers = dict(launcher.find(f"generation-{index}") for index in range(2))
    body = {"model": "model", "prompt": "w1 w2 w3", "temperature": 0}

    with httpx.Client(trust_env=False, timeout=60) as http:

        def metric(worker, name):
            return Scrape(http.get(f"{worker}/metrics").text)(f"disagg_worker_{name}")

        with http.stream("POST", url, json=body | {"max_tokens": 90_000, "stream": True}) as reply:
            events = (json.loads(line[5:]) for line in reply.iter_lines() if line)
            words = [next(events)["choices"][0]["text"] for _ in range(5)]
            survivor, victim = sorted(workers, key=lambda each: metric(each, "requests_running"))
            before = metric(survivor, "prompt_tokens_received_total")
            os.kill(workers[victim], signal.SIGKILL)
            # The second worker's prompt is all that the first had said. Read on past that.
            resumed_at = 0
            while not resumed_at or len(words) < resumed_at + 10:
                words.append(next(events)["choices"][0]["text"])
                resumed_at = resumed_at or metric(survivor, "prompt_tokens_received_total") - before
        text = "".join(words)
        undisturbed = http.post(url, json=body | {"max_tokens": len(text.split())}).json()
        assert text == undisturbed["choices"][0]["text"]
        assert metric(survivor, f"kv_{'ipc' if ON_GPU else 'tcp'}_received_bytes_total") > 0
    launcher.process.terminate()
    assert launcher.finish() == 0


def test_grpc_with_a_model_that_is_only_a_config(model, tmp_path):
    from tests.support.worker_process import Spec, running
    from tests.worker.frontends.grpc.client import Client

    (model / "tokenizer.json").unlink()
    spec = Spec([str(model), "--engine", "torch", "--load_format", "dummy", "--grpc"], DEFAULTS)
    with running(tmp_path, spec) as (worker,), Client(worker) as client:
        first, second = (client.ask(list(range(40))) for _ in range(2))
        assert len(first.ids) == 8
        assert (second.ids, second.complete.cached_tokens) == (first.ids, 32)
        assert "guided_decoding" not in client.call("GetModelInfo").supported_features
