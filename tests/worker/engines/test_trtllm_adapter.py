"""The adapter to TensorRT-LLM's LLM API, against a strict fake of that API."""

import asyncio
import io
import struct
import sys
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import fields, replace

import pytest
import yaml

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored, CacheCreated
from disagg_server.worker.checks import FEATURES, check_request
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    BadWord,
    Guide,
    Handoff,
    Load,
    Logprobs,
    PerfMetrics,
    Request,
    RequestError,
    Sampling,
    Tensor,
    Token,
    Unavailable,
)
from disagg_server.worker.engines.load import EngineOptions, load_engine
from disagg_server.worker.kv.handoff import decode_handoff, encode_handoff
from tests.support.fake_trtllm import ALL_FEATURES, BEAM_SEARCH, EOS, SITE, VOCAB_SIZE, Fake
from tests.support.waiting import until

PROMPT = [10, 11, 12]


@pytest.fixture
def fake(tmp_path):
    with Fake(tmp_path).installed() as fake:
        yield fake


def load(fake, config=ALL_FEATURES, engine="trtllm", **flags):
    path = fake.folder / "worker.yaml"
    path.write_text(yaml.safe_dump(config))
    return load_engine(EngineOptions(engine, "org/m", "127.0.0.1", path, flags))


@asynccontextmanager
async def started(fake, config=ALL_FEATURES, **flags):
    async with load(fake, config, **flags).running() as engine:
        yield engine


@pytest.fixture
async def engine(fake):
    async with started(fake) as engine:
        yield engine


@pytest.fixture
async def searching(fake):
    async with started(fake, BEAM_SEARCH) as engine:
        yield engine


def ask(type="context_and_generation", handoff=None, **sampling):
    return Request(PROMPT, Sampling(**{"max_tokens": 3} | sampling), type, handoff or Handoff())


async def run(engine, request):
    check_request(request, engine.info)
    return [delta async for delta in engine.generate(request)]


def summary(deltas):
    return [(delta.token and delta.token.id, delta.finish_reason) for delta in deltas]


def test_the_defaults(fake):
    fake.script(gpus=4)
    load(fake, {}, engine=None)
    assert fake.calls("LLM") == [
        {
            "model": "org/m",
            "backend": "pytorch",
            "gpus_per_node": 4,
            "enable_iter_perf_stats": True,
            "kv_cache_config": {"free_gpu_memory_fraction": 0.9, "event_buffer_max_size": 1024},
            "scheduler_config": {
                "capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
                "dynamic_batch_config": {
                    "enable_batch_size_tuning": True,
                    "enable_max_num_tokens_tuning": False,
                    "dynamic_batch_moving_average_window": 128,
                },
            },
        }
    ]


def test_the_file_is_laid_over_the_flags_key_by_key(fake, caplog):
    config = {
        "model": "org/other",
        "max_batch_size": 8,
        "cuda_graph_config": None,
        "kv_cache_config": {"tokens_per_block": 64},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "cache_transceiver_config": {"backend": "UCX"},
        "internal_request_auth_key": "hush",
        "sim": {"decode_tokens_per_second": 1},
    }
    cache = {"free_gpu_memory_fraction": 0.5}
    flags = {"max_batch_size": 2, "gpus_per_node": 2, "reasoning_parser": "deepseek-r1"}
    loaded = load(fake, config, kv_cache_config=cache, **flags)
    (got,) = fake.calls("LLM")
    assert (got["max_batch_size"], got["gpus_per_node"], got["cuda_graph_config"]) == (8, 2, None)
    assert got["kv_cache_config"].items() >= {"tokens_per_block": 64, **cache}.items()
    assert got["scheduler_config"]["capacity_scheduler_policy"] == "MAX_UTILIZATION"
    assert got["scheduler_config"]["dynamic_batch_config"]["enable_batch_size_tuning"]
    assert got["cache_transceiver_config"] == {"backend": "UCX", "kv_transfer_timeout_ms": 60_000}
    assert loaded.settings.internal_request_auth_key == "hush"
    assert got["model"] == loaded.source == "org/m"
    assert caplog.messages[-1].endswith("ignores model, --reasoning_parser, sim")


@pytest.mark.parametrize(
    ("script", "config", "message"),
    [
        ({"gpus": 0}, {}, "needs an NVIDIA GPU, and this process sees none"),
        ({}, {"max_batch": 1}, "TensorRT-LLM failed: LLM got invalid argument: max_batch"),
        ({}, {"kv_cache_config": {"size": 1}}, "kv_cache_config.size Extra inputs"),
        ({}, {"kv_cache_config": 3}, "worker.yaml: kv_cache_config"),
        ({}, {"backend": "trt"}, "must be pytorch"),
    ],
)
def test_what_cannot_start_gets_one_line(fake, script, config, message):
    fake.script(**script)
    with pytest.raises(StartupError, match=message) as raised:
        load(fake, config)
    assert "\n" not in str(raised.value)


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(StartupError, match=r"pip install '\.\[trtllm\]'"):
        load_engine(EngineOptions("trtllm", "m", "127.0.0.1", None))


def test_its_tokenizer(fake):
    tokenizer = load(fake).tokenizer
    assert tokenizer.encode("Hi", add_special_tokens=False) == [72, 105]
    assert tokenizer.decode((72, 105, EOS), skip_special_tokens=True) == "Hi"
    messages = [{"role": "user", "content": "Hi"}]
    chat = tokenizer.render_chat(messages, add_generation_prompt=True, template=None, variables={})
    assert chat == "user: Hi\nassistant:"


async def test_what_it_says_of_itself(fake):
    async with started(fake, {}, tensor_parallel_size=2) as engine:
        info = engine.info
    assert (info.vocab_size, info.max_seq_len, info.tokens_per_block) == (VOCAB_SIZE, 4096, 32)
    assert (info.tensor_parallel_size, info.num_layers, info.version) == (2, 3, "1.3.0")
    assert info.context_endpoint == "tcp://ctx:1"
    lacking = {"guided_decoding", "lora", "images", "lookahead", "return_encoder_output"}
    assert FEATURES - info.features == lacking
    assert len(fake.calls("shutdown")) == 1


@pytest.mark.parametrize(
    "name", ["presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size"]
)
@pytest.mark.parametrize("sampler", ["auto", "TRTLLMSampler"])
async def test_what_the_sampler_of_1_2_ignores_is_refused(fake, monkeypatch, name, sampler):
    monkeypatch.setattr("tensorrt_llm.__version__", "1.2.1")
    async with started(fake, {"sampler_type": sampler}) as engine:
        check_request(Request(PROMPT, Sampling()), engine.info)
        refused = pytest.raises(RequestError, match=f"does not support {name}")
        with refused if sampler == "auto" else nullcontext():
            check_request(Request(PROMPT, Sampling(**{name: 2})), engine.info)


SAME = {
    "max_tokens": 2,
    "min_tokens": 1,
    "temperature": 0.0,
    "top_p": 0.5,
    "top_k": 7,
    "min_p": 0.25,
    "seed": 0,
    "presence_penalty": 0.5,
    "frequency_penalty": -0.5,
    "repetition_penalty": 1.5,
    "ignore_eos": True,
    "logprobs": 2,
    "beam_search_diversity_rate": 0.5,
    "length_penalty": 0.0,
    "early_stopping": 0,
    "top_p_min": 0.125,
    "top_p_reset_ids": 0,
    "top_p_decay": 0.75,
    "prompt_ignore_length": 2,
    "no_repeat_ngram_size": 3,
    "prompt_logprobs": 1,
    "return_context_logits": True,
    "return_generation_logits": True,
    "return_perf_metrics": True,
}
RENAMED = {
    "stop_token_ids": (frozenset([9, 8]), {"stop_token_ids": [8, 9]}),
    "bad_token_ids": (frozenset([0]), {"bad_token_ids": [0]}),
    "bad_words": ((BadWord("no", (110, 111)),), {"bad": ["no"]}),
    "embedding_bias": ((0.5,) * VOCAB_SIZE, {"embedding_bias": [0.5] * VOCAB_SIZE}),
    "beam_width": (3, {"use_beam_search": True, "best_of": 3}),
    "num_beams_returned": (2, {"n": 2}),
    "beam_width_array": ((2, 3), {"beam_width_array": [2, 3]}),
}


async def test_every_field_of_sampling_is_mapped_or_refused(fake, engine, searching):
    elsewhere = {"guided_decoding", "lookahead", "return_encoder_output"}
    assert {field.name for field in fields(Sampling)} == {*SAME, *RENAMED, *elsewhere}
    await run(searching, ask(**SAME, **{name: value for name, (value, _) in RENAMED.items()}))
    await run(engine, ask(max_tokens=None, seed=-1, top_p_min=0, stop_token_ids=frozenset([101])))
    full, plain = (call["sampling_params"] for call in fake.calls("generate"))
    for expected in (SAME, *(sent for _, sent in RENAMED.values()), {"detokenize": False}):
        assert {name: full[name] for name in expected} == expected
    # Nothing is left over from the first request, and an unset temperature would be greedy.
    assert (plain["temperature"], plain["max_tokens"], plain["seed"]) == (1.0, None, 2**64 - 1)
    assert (plain["bad"], plain["logprobs"], plain["top_p_min"], plain["n"]) == (
        None,
        None,
        None,
        1,
    )
    with pytest.raises(RequestError, match="does not support return_encoder_output"):
        await run(engine, ask(return_encoder_output=True))


@pytest.mark.parametrize(
    ("guide", "sent"),
    [
        (Guide("json_object"), {"json_object": True}),
        (Guide("json_schema", "{}"), {"json": "{}"}),
        (Guide("regex", "a+"), {"regex": "a+"}),
        (Guide("grammar", "g"), {"grammar": "g"}),
        (Guide("structural_tag", "t"), {"structural_tag": "t"}),
    ],
)
async def test_guides(fake, engine, guide, sent):
    await run(engine, ask(guided_decoding=guide))
    got = fake.calls("generate")[0]["sampling_params"]["guided_decoding"]
    assert {name: value for name, value in got.items() if value} == sent


async def test_lora_salt_and_images(fake):
    image = pytest.importorskip("PIL.Image")
    image.new("L", (3, 2)).save(png := io.BytesIO(), "PNG")
    fake.script(vision=True)
    async with started(fake) as engine:
        await run(engine, replace(ask(), lora_id=1, cache_salt="s", images=(png.getvalue(),)))
        with pytest.raises(RequestError, match="an image cannot be read"):
            await run(engine, replace(ask(), images=(png.getvalue()[:40],)))
        with pytest.raises(RequestError, match="no LoRA adapter 2"):
            await run(engine, replace(ask(), lora_id=2))
    (call,) = fake.calls("generate")
    assert call["inputs"]["multi_modal_data"] == {"image": [{"mode": "RGB", "size": [3, 2]}]}
    assert call["lora_request"] == {"lora_name": "lora_1", "lora_int_id": 1, "lora_path": str(SITE)}
    assert call["cache_salt"] == "s"


STOP = {"stop_token_ids": frozenset([6])}


@pytest.mark.parametrize(
    ("script", "sampling", "expected", "aborts"),
    [
        ({}, {}, [(100, None), (101, None), (102, "length")], 0),
        ({"step": 2}, {}, [(100, None), (101, None), (102, "length")], 0),
        ({"tokens": [5, EOS]}, {}, [(5, None), (EOS, "stop")], 0),
        ({"tokens": [5, EOS], "omit_eos": True, "step": 2}, {}, [(5, None), (None, "stop")], 0),
        ({"tokens": [5, 6, 7]}, STOP, [(5, None), (6, "stop")], 0),
        ({"tokens": [EOS, 6, 7]}, STOP | {"ignore_eos": True}, [(EOS, None), (6, "stop")], 1),
        (
            {"tokens": [6, 6, 7]},
            STOP | {"ignore_eos": True, "min_tokens": 1},
            [(6, None), (6, "stop")],
            1,
        ),
    ],
)
async def test_how_an_answer_ends(fake, engine, script, sampling, expected, aborts):
    fake.script(**script)
    assert summary(await run(engine, ask(**sampling))) == expected
    assert fake.calls("generate")[0]["streaming"] is True
    assert len(fake.calls("abort")) == aborts


async def test_beams_are_sent_once_the_search_is_over(fake, searching):
    deltas = await run(searching, ask(max_tokens=2, beam_width=3, num_beams_returned=2))
    assert [delta.index for delta in deltas] == [0, 0, 1, 1]
    assert summary(deltas) == [(100, None), (101, "length"), (101, None), (102, "length")]
    assert fake.calls("generate")[0]["streaming"] is False
    with pytest.raises(RequestError, match="beam width 1 differs"):
        await run(searching, ask())


async def test_logprobs_and_the_report(fake, engine):
    fake.script(cached_tokens=2)
    extras = {name: True for name in SAME if name.startswith("return_")}
    first, last = await run(engine, ask(max_tokens=2, logprobs=0, prompt_logprobs=2, **extras))
    assert (first.token, first.cached_tokens) == (Token(100, Logprobs(-0.5, 1, ())), 2)
    report = last.report()
    assert report.prompt_logprobs == [
        Token(id, Logprobs(-0.5, 1, ((id, -0.5), (id + 1, -1.5)))) for id in PROMPT[1:]
    ]
    rows = [struct.pack("<f", row) * VOCAB_SIZE for row in range(3)]
    assert (report.context_logits, report.generation_logits) == (b"".join(rows), b"".join(rows[:2]))
    assert report.perf_metrics == PerfMetrics(1, 2, 3, 4, 5, 6, 4096)
    assert (report.spec_accepted_tokens, report.spec_draft_tokens) == (2, 3)


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_leaving_aborts_the_request(fake, engine, how):
    fake.script(hold_after=1)
    async with aclosing(engine.generate(ask())) as deltas:
        await anext(deltas)
        assert engine.load().requests_running == 1
        if how == "cancel":
            waiting = asyncio.ensure_future(anext(deltas))
            await asyncio.sleep(0)
            waiting.cancel()
            await asyncio.wait([waiting])
    assert fake.calls("abort") == [{"request_id": 1}]
    assert engine.stats()["requests_active"] == 0


@pytest.mark.parametrize("ending", ["length", "not_finished"])
async def test_a_handoff_crosses_the_wire_whole(fake, engine, ending):
    asked = {"logprobs": 2, "return_generation_logits": True}
    fake.script(finish_reason=ending)
    (delta,) = await run(engine, ask("context_only", Handoff(disagg_request_id=2**62), **asked))
    assert summary([delta]) == [(100, "length")]
    wire = encode_handoff(delta.handoff, "generation_only")
    newer = {"remote_tail_start": 0, "multimodal_embedding_handles": [{}], "unheard_of": 1}
    handoff, _ = decode_handoff(wire | newer)

    fake.script()
    deltas = await run(engine, ask("generation_only", handoff, **asked))
    assert [each.token.logprobs.top[0][0] for each in deltas] == [100, 101, 102]
    context, generation = fake.calls("generate")
    assert context["streaming"] is False
    assert {k: v for k, v in generation["disaggregated_params"].items() if v is not None} == {
        "request_type": "generation_only",
        "first_gen_tokens": [100],
        "ctx_request_id": 1,
        "opaque_state": b"\x00\xffstate".hex(),
        "draft_tokens": [7, 8],
        "first_gen_log_probs": [
            {"100": {"logprob": -0.5, "rank": 1}, "101": {"logprob": -1.5, "rank": 2}}
        ],
        "first_gen_logits": [[[0.0] * VOCAB_SIZE]],
        "disagg_request_id": 2**62,
        "ctx_dp_rank": 0,
        "ctx_info_endpoint": "tcp://ctx:1",
        "remote_tail_start": 0,
    }


async def test_a_first_token_that_ends_the_answer_leaves_no_handoff(fake, engine):
    fake.script(tokens=[EOS])
    (delta,) = await run(engine, ask("context_only"))
    assert (delta.finish_reason, delta.handoff) == ("stop", None)
    together = Handoff(disagg_request_id=9, generation_first=True)
    (delta,) = await run(engine, ask("context_only", together))
    assert delta.handoff.shared_id == 9
    assert fake.calls("generate")[-1]["disaggregated_params"]["schedule_style"] == 1


async def test_an_older_version_does_without_what_it_lacks(fake):
    fake.script(old=True)
    async with started(fake) as engine:
        (delta,) = await run(engine, ask("context_only", Handoff(disagg_request_id=9)))
        assert delta.handoff == Handoff(1, (100,), b"\x00\xffstate", draft_tokens=(7, 8))
        handoff = replace(delta.handoff, first_logprobs=(-3.0,))
        deltas = await run(engine, ask("generation_only", handoff, logprobs=1))
        assert [each.token.logprobs.logprob for each in deltas] == [-3.0, -0.5, -0.5]
        with pytest.raises(RequestError, match="generation_first"):
            await run(engine, ask("context_only", Handoff(generation_first=True)))
        with pytest.raises(RequestError, match="does not support prompt_ignore_length"):
            await run(engine, ask(prompt_ignore_length=1))


PULL = ask("generation_only", Handoff(1, (5,)))
BAD_LOGITS = Handoff(1, (5,), first_logits=(Tensor(b"abc", (1,), "float32"),))


@pytest.mark.parametrize(
    ("script", "request_", "kind", "message", "code"),
    [
        ({"error": "no such adapter"}, ask(), RequestError, "no such adapter", None),
        ({"error": "transfer timed out"}, PULL, RequestError, "timed out", KV_TRANSFER_FAILED),
        ({"error": "late", "error_after": 1}, PULL, RequestError, "late", None),
        ({}, ask("generation_only"), RequestError, "needs ctx_request_id", None),
        ({}, ask("generation_only", BAD_LOGITS), RequestError, "first_gen_logits", None),
        ({"finish_reason": "cancelled"}, ask(), Unavailable, "cancelled", None),
        ({"healthy": False}, ask(), Unavailable, "executor has stopped", None),
    ],
)
async def test_failures(fake, engine, script, request_, kind, message, code):
    fake.script(**script)
    with pytest.raises(kind, match=message) as raised:
        await run(engine, request_)
    assert getattr(raised.value, "code", None) == code
    assert (engine.fault() is None) == script.get("healthy", True)
    assert engine.stats()["requests_active"] == 0


async def test_a_handoff_without_a_transceiver_is_refused_in_the_engines_words(fake):
    async with started(fake, {}) as engine:
        with pytest.raises(RequestError, match="kv_cache_transceiver is disabled"):
            await run(engine, ask("context_only"))


async def test_the_load_is_that_of_the_latest_step(fake, engine):
    def step(used):
        return {
            "numQueuedRequests": 3,
            "inflightBatchingStats": {"numPausedRequests": 0},
            "kvCacheStats": {"usedNumBlocks": used, "maxNumBlocks": 90},
        }

    fake.script(stats=[step(4), step(7)])
    async with aclosing(engine.generate(ask())) as deltas:
        await anext(deltas)
        await until(lambda: engine.load().kv_blocks_total)
        assert engine.load() == Load(7, 90, 0, 1)
    assert engine.load() == Load(7, 90, 0, 0)


async def test_kv_events(fake, caplog):
    def block(hash, *ids, **more):
        tokens = [{"type": "unique_token", "token_id": id, "token_extra_id": 0} for id in ids]
        return {"type": "stored_block", "block_hash": hash, "tokens": tokens, **more}

    def event(id, type, window=4096, **data):
        return {"event_id": id, "window_size": window, "data": {"type": type, **data}}

    salted = [block(2**64 - 1, 1, 2, cache_salt="s"), block(6, 3, 4), block(7, 5)]
    events = [
        event(0, "created", num_blocks_per_cache_level=[90, 10]),
        event(1, "stored", parent_hash=None, blocks=salted),
        event(2, "stored", window=128, parent_hash=None, blocks=[block(8, 1, 2)]),
        event(3, "stored", parent_hash=None, blocks=[block(9, 1, 2, lora_id=1)]),
        event(4, "updated", block_hash=6),
        event(5, "stored", parent_hash=6, blocks=[block(10, 5, 6)]),
        event(9, "removed", block_hashes=[-1]),
    ]
    fake.script(events=events)
    async with started(fake, {"kv_cache_config": {"tokens_per_block": 2}}) as engine:
        await run(engine, ask())
        taken = await until(engine.take_events)
    assert [(event.id, event.change) for event in taken] == [
        (0, CacheCreated(100)),
        (1, BlocksStored(None, [2**64 - 1, 6], [1, 2, 3, 4], "s")),
        (2, BlocksStored(6, [10], [5, 6], None)),
        (4, BlocksRemoved([2**64 - 1])),
    ]
    assert "Cannot read" not in caplog.text
