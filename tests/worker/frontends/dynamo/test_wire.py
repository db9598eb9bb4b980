import json
import re
from dataclasses import replace

import pytest

from disagg_server.worker.engine import Guide, Handoff, Request, RequestError, Sampling
from disagg_server.worker.frontends.dynamo.wire import read_request, write_context_request
from tests.worker.frontends.dynamo.standin import over_the_wire
from tests.worker.frontends.dynamo.workers import PROMPT, request


def read(**given):
    return read_request(request(**given), "context_and_generation").request


def test_nulls_leave_the_defaults():
    found = read(max_tokens=None, ignore_eos=True, disaggregated_params=None)
    assert found == Request(PROMPT, Sampling(ignore_eos=True))


def test_every_option_arrives_and_zero_counts():
    options = {
        "temperature": 0,
        "seed": 0,
        "top_p": 0.5,
        "top_k": 4,
        "min_p": 0.1,
        "logprobs": 0,
        "presence_penalty": 1.5,
        "frequency_penalty": -1,
        "repetition_penalty": 1.1,
        "max_tokens": 9,
        "min_tokens": 3,
        "length_penalty": 0,
    }
    found = read(**options, stop_token_ids=[7]).sampling
    assert found == Sampling(**options, stop_token_ids=frozenset([7, 256]))
    assert read(top_k=-1).sampling.top_k == 0
    assert read(use_beam_search=True, n=2, best_of=4).sampling.beam_width == 4


@pytest.mark.parametrize(
    "given", [{"routing": {"cache_salt": "s"}}, {"extra_args": {"nvext": {"cache_salt": "s"}}}]
)
def test_the_cache_salt_is_found_in_either_place(given):
    assert read(**given).cache_salt == "s"


@pytest.mark.parametrize(
    ("guided", "guide"),
    [
        ({"json": {"type": "object"}}, Guide("json_object")),
        ({"json": {"type": "array"}}, Guide("json_schema", json.dumps({"type": "array"}))),
        ({"regex": "a+", "backend": None}, Guide("regex", "a+")),
        ({"choice": ["a.b", "c"]}, Guide("regex", r"a\.b|c")),
        ({"grammar": 'root ::= "a"'}, Guide("grammar", 'root ::= "a"')),
        ({"structural_tag": {}}, Guide("structural_tag", "{}")),
        ({}, None),
    ],
)
def test_a_prefill_worker_reads_what_the_decode_worker_was_asked(guided, guide):
    options = {"temperature": 0, "seed": 0, "top_k": 3, "min_tokens": 2, "logprobs": 2}
    whole = read(**options, guided_decoding=guided, routing={"cache_salt": "s"})
    assert whole.sampling.guided_decoding == guide
    leg = replace(whole, type="context_only", handoff=Handoff(disagg_request_id=2**63 - 1))
    heard = read_request(over_the_wire(write_context_request(leg)), "context_only").request
    assert heard == replace(leg, sampling=replace(leg.sampling, max_tokens=1))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("hello", "Expected `object`, got `str`"),
        ({"messages": []}, "token_ids"),
        (request(temperature="hot"), "$.sampling_options.temperature"),
        (request(stop=["a"] * 1000), "$.stop_conditions.stop"),
        (request(best_of=2), "best_of"),
        (request(prompt_logprobs=0), "prompt_logprobs"),
        (request(max_thinking_tokens=5), "max_thinking_tokens"),
        (request(multi_modal_data={"image_url": [{}]}), "images"),
        (request(disaggregated_params={"request_type": "both"}), "disaggregated_params"),
    ],
)
def test_what_cannot_be_honoured_is_named(values, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        read_request(values, "context_and_generation")
