"""Each field of a request, from a real client to the calls that a strict fake of `LLM` receives."""

import io
import struct

import pytest
from PIL import Image

from tests.support.fake_trtllm import ALL_FEATURES, BEAM_SEARCH, EOS, VOCAB_SIZE, Fake
from tests.support.waiting import until_sync
from tests.support.worker_process import Spec, running
from tests.worker.frontends.grpc.client import PROMPT, Client


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trtllm")
    fake = Fake(folder)
    fake.script(vision=True, gpus=4)
    flags = ["m", "--engine", "trtllm", "--grpc", "--tp_size", "2", "--pp_size", "2"]
    specs = (Spec(flags, config, fake.env) for config in (ALL_FEATURES, BEAM_SEARCH))
    with running(folder, *specs) as (a, b), Client(a) as client, Client(b) as searching:
        yield fake, client, searching


@pytest.fixture
def fake(started):
    started[0].script()
    return started[0]


@pytest.fixture
def trtllm(started, fake):
    return started[1]


@pytest.fixture
def searching(started, fake):
    return started[2]


def last(fake):
    return fake.calls("generate")[-1]


def same(**values):
    return {"sampling": values}, values


def guided(type, guide, **wanted):
    unset = dict.fromkeys(["json", "regex", "grammar", "structural_tag"]) | {"json_object": False}
    return {"guided_decoding": {"guide_type": type, "guide": guide}}, {
        "guided_decoding": unset | wanted
    }


BIAS = [0.25 * (id % 3) for id in range(VOCAB_SIZE)]
BEAMS = {"length_penalty": 0.5, "early_stopping": 0, "beam_search_diversity_rate": 0.3}
ROWS = [
    (
        {"sampling_config": {}},
        {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "seed": None},
    ),
    ({"max_tokens": 3}, {"max_tokens": 3, "detokenize": False, "n": 1, "use_beam_search": False}),
    same(temperature=0, seed=0, top_k=0),
    same(temperature=0.7, top_p=0.9, top_k=40, min_p=0.05, seed=2**64 - 1, min_tokens=2),
    ({"sampling": {"top_p": 0, "top_k": 9}}, {"top_p": 1, "top_k": 1}),
    same(top_p_min=0.1, top_p_reset_ids=0, top_p_decay=0.8),
    same(repetition_penalty=1.1, presence_penalty=-0.2, frequency_penalty=0.3),
    same(prompt_ignore_length=2, no_repeat_ngram_size=3),
    ({"ignore_eos": True}, {"ignore_eos": True}),
    ({"stop_token_ids": [9, 0]}, {"stop_token_ids": [0, 9]}),
    ({"bad": ["no", "way"], "bad_token_ids": [0]}, {"bad": ["no", "way"], "bad_token_ids": [0]}),
    ({"embedding_bias": BIAS}, {"embedding_bias": BIAS}),
    ({"output": {"exclude_input_from_output": True}}, {"exclude_input_from_output": True}),
    guided("GUIDE_TYPE_JSON", "", json_object=True),
    guided("GUIDE_TYPE_JSON_SCHEMA", '{"type": "null"}', json='{"type": "null"}'),
    guided("GUIDE_TYPE_REGEX", "a+", regex="a+"),
    guided("GUIDE_TYPE_EBNF_GRAMMAR", 'root ::= "a"', grammar='root ::= "a"'),
    guided("GUIDE_TYPE_STRUCTURAL_TAG", "{}", structural_tag="{}"),
]


@pytest.mark.parametrize(("fields", "wanted"), ROWS, ids=[min(wanted) for _, wanted in ROWS])
def test_sampling_parameters(trtllm, fake, fields, wanted):
    trtllm.ask()
    unset = last(fake)["sampling_params"]
    assert trtllm.ask(**fields).ids[:2] == [100, 101]
    assert last(fake)["inputs"] == {"prompt_token_ids": PROMPT}
    assert {name: last(fake)["sampling_params"][name] for name in wanted} == wanted
    trtllm.ask()
    assert last(fake)["sampling_params"] == unset


def test_lora_and_salt(trtllm, fake):
    trtllm.ask(lora_config={"task_id": 1}, cache_salt_id=0)
    lora = last(fake)["lora_request"]
    assert (lora["lora_name"], lora["lora_int_id"], last(fake)["cache_salt"]) == ("lora_1", 1, "0")
    trtllm.ask(lora_config={"task_id": 0})
    assert last(fake)["lora_request"] is last(fake)["cache_salt"] is None


def test_images(trtllm, fake):
    Image.new("L", (3, 2)).save(png := io.BytesIO(), "PNG")
    trtllm.ask(multimodal_input={"image_data": [png.getvalue()]})
    assert last(fake)["inputs"]["multi_modal_data"] == {"image": [{"mode": "RGB", "size": [3, 2]}]}
    assert trtllm.refusal(multimodal_input={"image_data": [b"text"]})[0] == "INVALID_ARGUMENT"


def test_disaggregated_parameters(trtllm, fake):
    def sent(**params):
        answer = trtllm.ask(disaggregated_params=params)
        got = last(fake)["disaggregated_params"] or {}
        return answer.ids, {name: value for name, value in got.items() if value is not None}

    assert sent(request_type="REQUEST_TYPE_CONTEXT_AND_GENERATION")[1] == {}
    assert sent(request_type="REQUEST_TYPE_CONTEXT_ONLY", ctx_request_id="5") == (
        [100],
        {"request_type": "context_only", "ctx_request_id": 5},
    )
    ids, params = sent(
        request_type="REQUEST_TYPE_GENERATION_ONLY",
        ctx_request_id=str(2**63 - 1),
        context_phase_params={"first_gen_token_id": 0, "kv_cache_blocks": b"\x00\xff"},
    )
    assert ids[:2] == [0, 101]
    assert params == {
        "request_type": "generation_only",
        "ctx_request_id": 2**63 - 1,
        "first_gen_tokens": [0],
        "opaque_state": "00ff",
    }


def test_beams_and_samples(trtllm, searching, fake):
    given = {"beam_width_array": [2, 3], **BEAMS}
    sampling = {"beam_width": 3, "num_return_sequences": 2, **given}
    beams = searching.ask(max_tokens=2, sampling=sampling)
    wanted = {"use_beam_search": True, "best_of": 3, "n": 2, **given}
    assert {name: last(fake)["sampling_params"][name] for name in wanted} == wanted
    assert [complete.output_token_ids for complete in beams.completes] == [[100, 101], [101, 102]]
    samples = trtllm.ask(sampling={"num_return_sequences": 2, "seed": 2**64 - 1})
    assert len(samples.completes) == 2
    assert {call["sampling_params"]["seed"] for call in fake.calls("generate")[-2:]} == {
        2**64 - 1,
        0,
    }


def test_a_stop_string_cuts_only_the_beam_that_has_it(searching):
    sampling = {"beam_width": 3, "num_return_sequences": 2}
    cut, whole = searching.ask(max_tokens=4, sampling=sampling, stop=["de"]).completes
    assert (cut.output_token_ids, cut.matched_stop_str) == (list(b"de"), "de")
    assert (whole.output_token_ids, whole.finish_reason) == (list(b"efgh"), "length")


@pytest.mark.parametrize("omit_eos", [False, True])
@pytest.mark.parametrize("step", [1, 5])
def test_endings(trtllm, fake, omit_eos, step):
    fake.script(tokens=[5, 6, 7], omit_eos=omit_eos, step=step)
    answer = trtllm.ask()
    assert (answer.ids, answer.complete.finish_reason) == ([5, 6, 7], "stop")
    shown = trtllm.ask(include_stop_token_in_output=True).ids
    assert shown == [5, 6, 7] + [EOS] * (not omit_eos)
    answer = trtllm.ask(stop_token_ids=[6])
    assert (answer.ids, answer.complete.matched_token_id) == ([5], 6)


@pytest.mark.parametrize("ending", [{"max_tokens": 2}, {"stop": ["de"]}])
def test_all_that_can_be_reported(trtllm, fake, ending):
    fake.script(cached_tokens=2)
    switches = ("return_context_logits", "return_generation_logits", "return_perf_metrics")
    output = {"logprobs": 2, "prompt_logprobs": 1} | dict.fromkeys(switches, True)
    complete = trtllm.ask([10, 20, 30], output=output, **ending).complete
    top = [[(top.token_id, top.logprob) for top in e.top_logprobs] for e in complete.logprobs]
    assert top == [[(100, -0.5), (101, -1.5)], [(101, -0.5), (102, -1.5)]]
    assert [(e.token_id, e.logprob) for e in complete.prompt_logprobs] == [(20, -0.5), (30, -0.5)]
    rows = [struct.pack("<f", row) * VOCAB_SIZE for row in range(3)]
    assert complete.context_logits == b"".join(rows)
    assert complete.generation_logits == b"".join(rows[:2])
    perf = complete.perf_metrics
    assert (perf.first_token_time, perf.kv_cache_size, complete.cached_tokens) == (3, 4096, 2)
    assert (complete.spec_accepted_tokens, complete.spec_draft_tokens) == (2, 3)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"sampling": {"beam_width": 4}}, "max_beam_width (3)"),
        ({"sampling": {"beam_width": 3, "num_return_sequences": 4}}, "sequences"),
        ({"embedding_bias": [1]}, "embedding_bias"),
        ({"output": {"return_encoder_output": True}}, "return_encoder_output"),
        ({"lookahead_config": {"max_window_size": 2, "max_ngram_size": 2}}, "lookahead"),
    ],
)
def test_refusals(searching, fake, fields, named):
    before = len(fake.calls("generate"))
    status, details = searching.refusal(**fields)
    assert (status, named in details) == ("INVALID_ARGUMENT", True)
    assert len(fake.calls("generate")) == before


@pytest.mark.parametrize("how", ["abort", "cancel", "stop string"])
def test_the_engines_request_is_aborted(trtllm, fake, how):
    fake.script(hold_after=1)
    before = len(fake.calls("abort"))
    call = trtllm.start(request_id=how, stop=["d"] if how == "stop string" else [])
    next(call)
    if how == "abort":
        assert trtllm.call("Abort", request_id=how).success
    elif how == "cancel":
        call.cancel()
    until_sync(lambda: len(fake.calls("abort")) == before + 1)


def test_an_error_after_some_tokens(trtllm, fake):
    fake.script(error="é" * 20_000, error_after=2)
    status, details = trtllm.refusal()
    assert (status, "ééé" in details) == ("INVALID_ARGUMENT", True)


def test_facts_and_ill_health(trtllm, fake):
    model, server = trtllm.call("GetModelInfo"), trtllm.call("GetServerInfo")
    assert (model.model_id, model.vocab_size, model.num_layers) == ("m", VOCAB_SIZE, 3)
    assert {"lora", "guided_decoding", "images"} <= set(model.supported_features)
    assert (server.tensor_parallel_size, server.pipeline_parallel_size, server.world_size) == (
        2,
        2,
        4,
    )
    fake.script(healthy=False)
    assert "stopped" in trtllm.call("HealthCheck").status
    assert trtllm.refusal()[0] == "UNAVAILABLE"
