"""Generate, with and without remote prefill, against what the HTTP frontend answers."""

import base64

import pytest

from disagg_server.common.core.signing import SIGNATURE_HEADER, sign_handoff
from disagg_server.worker.engines.sim.model import ANSWER_WORDS, EOS, FIRST_WORD, SimTokenizer
from tests.support.worker_legs import context_request
from tests.worker.frontends.grpc.client import PROMPT
from tests.worker.frontends.grpc.conftest import KEY

FINISHED = [FIRST_WORD] * ANSWER_WORDS  # EOS comes next


def text(ids):
    return SimTokenizer().decode(ids, skip_special_tokens=True)


def over_http(worker, **body):
    return worker.ask({"prompt": PROMPT, "max_tokens": 8, "temperature": 0} | body)["choices"]


@pytest.mark.parametrize("max_tokens", [1, 2, 8])
def test_chunks_and_then_the_whole(client, context, max_tokens):
    answer = client.ask(max_tokens=max_tokens, request_id="a")
    assert text(answer.ids) == over_http(context, max_tokens=max_tokens)[0]["text"]
    complete = answer.complete
    assert (complete.finish_reason, complete.WhichOneof("matched_stop")) == ("length", None)
    assert (complete.prompt_tokens, complete.completion_tokens) == (len(PROMPT), max_tokens)
    assert not complete.logprobs
    assert not complete.HasField("perf_metrics")
    unstreamed = client.ask(max_tokens=max_tokens, request_id="a", streaming=False)
    assert (unstreamed.chunks, unstreamed.completes) == ([], answer.completes)


def test_samples_are_those_of_http_with_the_same_seed(client, context):
    sampling = {"temperature": 0.7, "seed": 0}
    answer = client.ask(sampling=sampling | {"num_return_sequences": 3})
    texts = [text(complete.output_token_ids) for complete in answer.completes]
    assert texts == [choice["text"] for choice in over_http(context, n=3, **sampling)]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_token(client, position, include):
    ids = client.ask().ids
    answer = client.ask(stop_token_ids=[ids[position]], include_stop_token_in_output=include)
    assert answer.ids == ids[: position + include]
    complete = answer.complete
    assert (complete.finish_reason, complete.matched_token_id) == ("stop", ids[position])


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_stop_string_ends_with_the_token_that_completes_it(client, tokens):
    ids = client.ask().ids
    stop = text(ids[:tokens])[-9:-1]
    answer = client.ask(stop=["never", stop])
    assert answer.ids == ids[:tokens]
    assert (answer.complete.finish_reason, answer.complete.matched_stop_str) == ("stop", stop)


def test_eos(client):
    ended = client.ask(FINISHED).complete
    assert (ended.output_token_ids, ended.finish_reason) == ([], "stop")
    assert ended.WhichOneof("matched_stop") is None
    assert client.ask(FINISHED, include_stop_token_in_output=True).ids == [EOS]
    assert len(client.ask(FINISHED, sampling={"min_tokens": 3}).ids) == 3
    assert len(client.ask(FINISHED, ignore_eos=True).ids) == 8


def test_bad_tokens_words_and_repeats_are_never_drawn(client):
    ids = client.ask(max_tokens=40).ids
    assert not set(client.ask(bad_token_ids=ids[:3]).ids) & set(ids[:3])
    assert client.ask(bad=[text(ids[:1])]).ids[0] != ids[0]
    avoiding = client.ask(bad=[text(ids[1:3])]).ids
    assert avoiding[:2] == ids[:2]
    assert avoiding[2] != ids[2]
    assert len(set(ids)) < 40
    assert len(set(client.ask(max_tokens=40, sampling={"no_repeat_ngram_size": 1}).ids)) == 40


@pytest.mark.parametrize(("top", "max_tokens"), [(0, 3), (2, 3), (0, 1), (2, 1)])
def test_logprobs(client, context, top, max_tokens):
    answer = client.ask(output={"logprobs": top}, max_tokens=max_tokens)
    (choice,) = over_http(context, logprobs=top, max_tokens=max_tokens)
    entries = answer.complete.logprobs
    assert [entry.token_id for entry in entries] == answer.ids
    assert [e.logprob for e in entries] == pytest.approx(choice["logprobs"]["token_logprobs"])
    assert {len(entry.top_logprobs) for entry in entries} == {top}


@pytest.mark.parametrize("ending", [{}, {"max_tokens": 1}, {"stop": [" "]}])
def test_perf_metrics(client, ending):
    perf = client.ask(output={"return_perf_metrics": True}, **ending).complete.perf_metrics
    assert 0 < perf.arrival_time <= perf.first_token_time <= perf.last_token_time


def test_cached_tokens_are_kept_apart_by_salt(client):
    prompt = list(client.worker.address.encode() * 10)[:70]
    cached = [client.ask(prompt, cache_salt_id=salt).complete.cached_tokens for salt in (0, 0, 1)]
    assert cached == [0, 64, 0]
    assert client.ask(prompt).complete.cached_tokens == 0


def test_only_remote_prefill_asks_the_context_worker(client, context, workers):
    with context.counting() as change:
        perf = client.ask(output={"return_perf_metrics": True}).complete.perf_metrics
    split = client.worker is workers["split"]
    assert change["handoffs_claimed"] == change["tokens_generated"] == split
    assert perf.kv_cache_size == split * 4 * len(PROMPT)


def test_a_signed_handoff_is_decoded_once(plain, context):
    reply = context.ask(context_request({"prompt": PROMPT, "temperature": 0}))
    made = reply["choices"][0]["disaggregated_params"]
    params = {
        "request_type": "REQUEST_TYPE_GENERATION_ONLY",
        "ctx_request_id": str(made["ctx_request_id"]),
        "context_phase_params": {
            "first_gen_token_id": made["first_gen_tokens"][0],
            "kv_cache_blocks": base64.b64decode(made["encoded_opaque_state"]),
        },
    }
    status, details = plain.refusal(disaggregated_params=params)
    assert (status, SIGNATURE_HEADER in details) == ("INVALID_ARGUMENT", True)
    signed = {
        "disaggregated_params": params,
        "metadata": [(SIGNATURE_HEADER, sign_handoff(KEY, made))],
    }
    assert plain.ask(**signed).ids == plain.ask().ids
    assert context.stats()["handoffs_held"] == 0
    status, details = plain.refusal(**signed)
    assert (status, "already used" in details) == ("FAILED_PRECONDITION", True)


def test_a_context_request_gives_one_token_and_holds_nothing(plain):
    params = {"request_type": "REQUEST_TYPE_CONTEXT_ONLY", "ctx_request_id": "7"}
    assert plain.ask(disaggregated_params=params).ids == plain.ask().ids[:1]
    # Together more than may be held, so a leak would block the second.
    for _ in range(2):
        assert len(plain.ask([1] * 26_000, disaggregated_params=params).ids) == 1
