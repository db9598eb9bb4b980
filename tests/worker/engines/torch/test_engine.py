"""The torch engine in this process, against transformers and against the cpu engine's sampler."""

import asyncio
import gc
import json
import math
import random
from contextlib import aclosing
from dataclasses import replace

import httpx
import numpy as np
import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    BadWord,
    EngineInfo,
    Handoff,
    Request,
    RequestError,
    Sampling,
    Unavailable,
)
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.sim.model import SimTokenizer
from disagg_server.worker.engines.torch.config import FAMILIES as SERVED
from disagg_server.worker.engines.torch.config import fetch_model
from disagg_server.worker.engines.torch.sequence import Sequence
from disagg_server.worker.frontends.http.app import create_app
from disagg_server.worker.model import Draw
from tests.support.waiting import until
from tests.support.worker_process import reference
from tests.worker.engines.torch.harness import (
    DEFAULTS,
    FAMILIES,
    ON_GPU,
    TINY,
    VOCAB_SIZE,
    greedy,
    ids,
    model_in,
    needs_torch,
    prefilled,
    random_prompt,
    running,
    settings_of,
    split,
    whole,
    write_checkpoint,
)
from tests.worker.frontends.dynamo import workers as dynamo
from tests.worker.frontends.dynamo.conftest import runtime, start  # noqa: F401

pytestmark = needs_torch


@pytest.fixture(scope="module", autouse=True)
def frozen_afterwards():
    """A full collection over all that torch imports would stall a later test's proxy."""
    yield
    model_in.cache_clear()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder)
    return folder


async def check_every_path(folder, requests, expected, *, small_cache, chunk):
    """`expected` has the tokens and logprobs of each request. The first is the longest prompt."""

    def check(answers):
        for deltas, (tokens, logprobs) in zip(answers, expected, strict=True):
            assert ids(deltas) == tokens
            assert [d.token.logprobs.logprob for d in deltas] == pytest.approx(logprobs, abs=1e-3)
        return answers

    def together(answer, *engines):
        return asyncio.gather(*(answer(*engines, request) for request in requests))

    prompt_tokens = sum(len(request.prompt) for request in requests)
    async with (
        running(folder, runs_ahead=False, max_num_tokens=2048) as context,
        running(folder, kv_cache_config={"tokens_per_block": 5}) as generation,
    ):
        check(await together(whole, context))
        assert context.stats()["steps"] == max(len(tokens) for tokens, _ in expected)

        again = check(await together(whole, context))
        assert again[0][0].cached_tokens == (len(requests[0].prompt) - 1) // 32 * 32 > 0

        check(await together(split, context, generation))
        assert generation.stats()["prompt_tokens_computed"] == 0
        assert generation.stats()["prompt_tokens_received"] == prompt_tokens

    cache = {"max_tokens": small_cache, "tokens_per_block": 4}
    async with running(folder, max_num_tokens=chunk, kv_cache_config=cache) as cramped:
        check(await together(whole, cramped))
        assert len(requests[0].prompt) > 2 * chunk
        assert cramped.stats()["preemptions"] > 0


@pytest.mark.timeout(400)  # it takes 40 s on an idle core
async def test_smollm2_answers_as_transformers_does():
    cases = sorted(reference()["cases"].values(), key=lambda case: -len(case["prompt_token_ids"]))
    cases[1:] = reversed(cases[1:])  # short ones next, which fit beside the long one at first
    requests = [greedy(case["prompt_token_ids"], case["request"]["max_tokens"]) for case in cases]
    expected = [(case["token_ids"], case["logprobs"]) for case in cases]
    folder = fetch_model(DEFAULT_MODEL, needs_tokenizer=True, dummy=False)
    room = len(requests[0].prompt) + 24
    try:
        await check_every_path(folder, requests, expected, small_cache=room, chunk=100)
    finally:
        model_in.cache_clear()


@pytest.mark.parametrize("family", SERVED)
async def test_each_family_answers_as_transformers_does(tmp_path, family):
    import torch

    model = write_checkpoint(tmp_path, **FAMILIES[family])
    model_in(tmp_path, "float32")  # first, to show that ours leaves other models as they were
    requests = [greedy(random_prompt(length), 24) for length in (300, 1, 2, 33, 64)]
    expected = []
    for request in requests:
        prompt = torch.tensor([request.prompt])
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=24,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        expected.append((output.sequences[0, prompt.shape[1] :].tolist(), best.values.tolist()))
    await check_every_path(tmp_path, requests, expected, small_cache=340, chunk=37)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2', only llama, mistral, qwen2, qwen3"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({}, "has no tokenizer.json, model.safetensors"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_by_name(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(StartupError, match=message):
        fetch_model(str(tmp_path), needs_tokenizer=True, dummy=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_hidden_layers": 3}, "no tensor model.layers.2"), ({"vocab_size": 9}, "cannot load")],
)
def test_weights_that_do_not_match_their_config_are_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(StartupError, match=message):
        model_in(tmp_path, "float32")


@pytest.mark.skipif(ON_GPU, reason="test_gpu.py covers a GPU's memory")
def test_a_model_or_cache_that_does_not_fit_on_the_cpu_is_told_the_sizes(tmp_path):
    from disagg_server.worker.engines.torch.model import load_model
    from disagg_server.worker.engines.torch.runner import Runner

    settings = settings_of(load_format="dummy", kv_cache_config={"max_tokens": 1 << 40})
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"vocab_size": 1 << 40}))
    with pytest.raises(StartupError, match=r"does not fit.* \d{6}\.0 GiB for the weights\."):
        load_model(tmp_path, settings)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    with pytest.raises(StartupError, match=r"524288\.0 GiB for the KV cache\. Lower kv_cache"):
        Runner(load_model(tmp_path, settings), settings)


def sample(logits, sequences):
    import torch

    from disagg_server.worker.engines.torch.sampling import Sampler

    device = torch.device("cuda" if ON_GPU else "cpu")
    tokens = Sampler(device, len(sequences)).sample(torch.tensor(logits, device=device), sequences)
    if ON_GPU:
        torch.cuda.synchronize()
    return tokens()


def sequence_of(sampling, prompt=(0,), output=()):
    info = EngineInfo("test", False, 1000, 1000, 1, 1, "")
    sequence = Sequence(Request(prompt, sampling), info, frozenset())
    sequence.tokens += output
    return sequence


def test_greedy_sampling_equals_the_cpu_engines_under_every_option():
    from disagg_server.worker.engines.cpu.sampling import sample as cpu_sample

    rng = random.Random(0)
    options = {
        "repetition_penalty": [0.5, 3],
        "presence_penalty": [-1, 2],
        "frequency_penalty": [-0.5, 1],
        "prompt_ignore_length": [2, 99],
        "bad_token_ids": [frozenset([1, 2, 3])],
        "embedding_bias": [(-math.inf, *(rng.gauss() for _ in range(11))), (*[0] * 11, 1e300)],
        "logprobs": [0, 3, 20],
        "min_p": [0.5],
    }
    sequences = []
    for _ in range(300):
        chosen = {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.4}
        history = rng.choices(range(12), k=4), rng.choices(range(12), k=rng.randrange(6))
        sequences.append(sequence_of(Sampling(temperature=0, **chosen), *history))
    sequences.append(sequence_of(Sampling(top_k=1)))  # so that the batch is not all greedy
    logits = np.random.default_rng(0).normal(size=(len(sequences), 12)).astype(np.float32)
    for row, each, token in zip(logits, sequences, sample(logits, sequences), strict=True):
        draw = Draw(each.request.sampling, each.tokens, len(each.request.prompt), each.banned_next)
        expected = cpu_sample(row, draw)
        assert (token.id, bool(token.logprobs)) == (expected.id, bool(expected.logprobs))
        if got := token.logprobs:
            want = expected.logprobs
            numbers = [[x.logprob, x.rank, *np.ravel(x.top)] for x in (got, want)]
            assert numbers[0] == pytest.approx(numbers[1], abs=1e-5)


def test_tokens_are_drawn_from_the_right_distribution():
    cases = [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e308, "bad_token_ids": frozenset([0])}, [0, 1, 1, 1]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 10**30}, [1, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"min_p": 0.45}, [0, 4, 2, 3]),
    ]
    batch = [sequence_of(Sampling(seed=seed, **o)) for seed in range(2000) for o, _ in cases]
    logits = np.tile(np.log(np.float32([0.1, 0.4, 0.2, 0.3])) + 5, (len(batch), 1))
    drawn = np.array([token.id for token in sample(logits, batch)]).reshape(-1, len(cases))
    for column, (options, weights) in zip(drawn.T, cases, strict=True):
        shares = np.bincount(column, minlength=4) / 2000
        assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.035), options
        assert list(shares == 0) == [weight == 0 for weight in weights], options


async def test_a_seeded_answer_is_the_same_alone_in_a_batch_or_split(tiny):
    seeded = [Request(random_prompt(9), Sampling(max_tokens=16, seed=seed)) for seed in (-1, 2)]
    unseeded = Request(random_prompt(9), Sampling(max_tokens=16))
    async with running(tiny) as context, running(tiny) as generation:
        alone = ids(await whole(context, seeded[0]))
        batch = await asyncio.gather(*(whole(context, r) for r in [unseeded] * 2 + seeded))
        assert ids(batch[2]) == alone == ids(await split(context, generation, seeded[0]))
        assert len({tuple(ids(deltas)) for deltas in batch}) == 4


async def test_running_ahead_changes_no_answer_that_depends_on_its_own_tokens(tiny):
    options = {"repetition_penalty": 1.5, "frequency_penalty": 1, "no_repeat_ngram_size": 1}
    requests = [
        greedy(random_prompt(n), 3 * n, seed=n, temperature=1, **options) for n in (1, 5, 9)
    ]
    answers = []
    for runs_ahead in (False, True):
        async with running(tiny, runs_ahead) as engine:
            together = await asyncio.gather(*(whole(engine, request) for request in requests))
            answers.append([ids(deltas) for deltas in together])
        assert engine.stats()["steps"] == 27 + runs_ahead
        assert engine.stats()["tokens_generated"] == 45
    assert answers[0] == answers[1]


async def test_stop_tokens_and_banned_tokens(tiny):
    prompt = random_prompt(9)
    async with running(tiny) as engine:
        plain = ids(await whole(engine, greedy(prompt)))
        stop = frozenset(plain[3:4])
        stopped = await whole(engine, greedy(prompt, stop_token_ids=stop))
        assert (ids(stopped), stopped[-1].finish_reason) == (plain[:4], "stop")
        for options in (
            {"stop_token_ids": stop, "min_tokens": 6},
            {"bad_words": (BadWord("", tuple(plain[2:4])),)},
        ):
            other = ids(await whole(engine, greedy(prompt, **options)))
            assert (other[:3], other[3] == plain[3]) == (plain[:3], False)

        # It runs out of tokens in its third step, and the rest of its batch goes on.
        few = frozenset(range(VOCAB_SIZE)) - {0, 1}
        doomed = greedy([5], bad_token_ids=few, no_repeat_ngram_size=1)
        failure, answer = await asyncio.gather(
            whole(engine, doomed), whole(engine, greedy(prompt)), return_exceptions=True
        )
        assert (str(failure), ids(answer)) == ("the request rules out every token", plain)


async def test_a_prefix_is_shared_within_a_step_but_not_across_salts(tiny):
    request = greedy(random_prompt(70))
    async with running(tiny, runs_ahead=False) as engine:
        requests = request, request, replace(request, cache_salt="other")
        answers = await asyncio.gather(*(whole(engine, each) for each in requests))
        assert [deltas[0].cached_tokens for deltas in answers] == [0, 64, 0]
        assert ids(answers[0]) == ids(answers[1]) == ids(answers[2])
        assert engine.stats()["steps"] == 12


async def test_a_generation_worker_pulls_only_what_it_lacks(tiny):
    request = greedy(random_prompt(70), return_perf_metrics=True)
    per_token = model_in(tiny, "float32").kv_bytes_per_token
    async with running(tiny) as context, running(tiny) as generation:
        answers = [await split(context, generation, request) for _ in range(2)]
        assert ids(answers[0]) == ids(answers[1])
        sizes = [deltas[-1].report().perf_metrics.kv_cache_size for deltas in answers]
        assert sizes == [70 * per_token, 6 * per_token]
        assert generation.stats()["kv_tcp_received_bytes"] == sum(sizes)


async def test_legs_that_start_together_and_a_worker_that_claims_its_own_handoff(tiny):
    request = greedy(random_prompt(90), 4)
    async with running(tiny, kv_cache_config={"max_tokens": 128}) as engine:
        handoff = Handoff(7, generation_first=True, context_endpoint=engine.info.context_endpoint)
        legs = [
            replace(request, type=t, handoff=handoff) for t in ("generation_only", "context_only")
        ]
        answer, _ = await asyncio.gather(*(whole(engine, leg) for leg in legs))
        assert ids(answer) == ids(await whole(engine, request))


async def test_a_handoff_frees_its_blocks_however_it_ends(tiny, tmp_path):
    request = greedy(random_prompt(40))
    write_checkpoint(tmp_path, seed=1)
    async with running(tiny) as context, running(tmp_path) as stranger:
        leg = await prefilled(context, request)
        assert context.load().kv_blocks_used == 2
        context.release(leg.handoff)
        assert context.load().kv_blocks_used == 0
        with pytest.raises(RequestError, match="runs another model"):
            await split(context, stranger, request)
    async with running(tiny, cache_transceiver_config={"kv_transfer_timeout_ms": 1}) as hasty:
        await prefilled(hasty, request)
        await until(lambda: hasty.stats()["handoffs_expired"] == 1)


async def test_a_full_generation_worker_makes_handoffs_wait_and_outlives_their_sender(tiny):
    request = greedy(random_prompt(100))
    async with running(tiny, kv_cache_config={"max_tokens": 160}) as generation:
        hog = await prefilled(generation, greedy(random_prompt(100, seed=1)))
        async with running(tiny) as context:
            legs = [await prefilled(context, request) for _ in range(3)]
            aborted, served, orphaned = (
                asyncio.create_task(whole(generation, leg)) for leg in legs
            )
            await until(lambda: context.stats()["handoffs_claimed"] == 3)
            orphaned.cancel()
            aborted.cancel()
            assert len(await whole(generation, hog)) == 12  # though it is last in the queue
            assert ids(await served) == ids(await whole(context, request))
            await until(lambda: not context.load().kv_blocks_used)

            hog = await prefilled(generation, greedy(random_prompt(100, seed=2)))
            orphaned = asyncio.create_task(whole(generation, await prefilled(context, request)))
            await until(lambda: context.stats()["handoffs_claimed"] == 4)
            await context._transceiver.aclose()  # as if its process had died
        generation.release(hog.handoff)
        with pytest.raises(RequestError, match="broke off") as failure:
            await orphaned
        assert failure.value.code == KV_TRANSFER_FAILED
        assert len(await whole(generation, request)) == 12


async def test_aborts_at_any_moment_leak_nothing_and_harm_no_other_answer(tiny):
    rng = random.Random(0)
    requests = [greedy(random_prompt(20) + random_prompt(rng.randrange(60))) for _ in range(12)]
    small = {"max_tokens": 240, "tokens_per_block": 4}
    async with (
        running(tiny, max_num_tokens=32, kv_cache_config=small) as context,
        running(tiny, max_batch_size=3, kv_cache_config=small) as generation,
    ):
        expected = await asyncio.gather(*(whole(context, request) for request in requests))

        async def ask(request, is_split, turns):
            leg = await prefilled(context, request) if is_split else request
            task = asyncio.create_task(whole(generation, leg))
            if turns is None:
                return ids(await task)
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            return None

        for _ in range(3):
            fates = [
                (rng.random() < 0.7, rng.choice([None, rng.randrange(1, 60)])) for _ in requests
            ]
            answers = await asyncio.gather(
                *(ask(r, *f) for r, f in zip(requests, fates, strict=True))
            )
            assert any(answers)
            for answer, deltas in zip(answers, expected, strict=True):
                assert answer in (None, ids(deltas))


async def test_a_failed_step_ends_every_request_and_marks_the_engine(tiny, monkeypatch):
    async with running(tiny) as engine, aclosing(engine.generate(greedy([1], 2000))) as deltas:
        await anext(deltas)
        monkeypatch.setattr(engine._runner, "_forward", lambda *_: 1 / 0)
        with pytest.raises(Unavailable, match="ZeroDivisionError"):
            _ = [delta async for delta in deltas]
        app = create_app(engine, SimTokenizer(), settings_of(), "tiny", None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            health = await http.get("http://worker/health")
        assert (health.status_code, "ZeroDivisionError" in health.text) == (503, True)
        with pytest.raises(Unavailable):
            await whole(engine, greedy([1]))


async def test_behind_dynamo_with_remote_prefill(start, runtime, tiny):  # noqa: F811
    options = {"flags": {"engine": "torch", "model_path": str(tiny)}, **DEFAULTS}
    await start("prefill", **options)
    decode = await start("decode", **options)
    async with running(tiny) as engine:
        expected = ids(await whole(engine, greedy(dynamo.PROMPT, 8)))
    assert dynamo.tokens(await decode.ask(temperature=0, ignore_eos=True)) == expected
    assert (await decode.stats())["prompt_tokens_received"] == len(dynamo.PROMPT)
