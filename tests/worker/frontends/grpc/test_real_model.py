"""The real model answers over gRPC as it does over HTTP, and as transformers did."""

import hashlib
import io
import zipfile

import pytest

from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from tests.support.tiny_models import write_model
from tests.support.worker_process import cpu, reference, running
from tests.worker.frontends.grpc.client import Client

CASE = reference()["cases"]["completion"]
PROMPT, TOKENS = CASE["prompt_token_ids"], 5
VOCABULARY = 49152


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with running(folder, cpu(), cpu("--grpc")) as (http, a):
        remote = "--remote-prefill-endpoint", http.url
        with (
            running(folder, cpu("--grpc", *remote)) as (b,),
            Client(a) as plain,
            Client(b) as split,
        ):
            yield http, plain, split


def test_greedy_text_is_the_same_over_http_and_grpc(real, tmp_path):
    http, plain, split = real
    pieces = plain.call("GetTokenizer")
    data = b"".join(piece.data for piece in pieces)
    assert [piece.sha256 for piece in pieces if piece.sha256] == [hashlib.sha256(data).hexdigest()]
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    tokenizer = HubTokenizer(tmp_path)

    wanted = http.ask(CASE["request"] | {"max_tokens": TOKENS, "temperature": 0})["choices"][0]
    for client in (plain, split):
        with http.counting() as change:
            answer = client.ask(PROMPT, max_tokens=TOKENS, output={"logprobs": 0})
        assert change["handoffs_claimed"] == (client is split)
        assert tokenizer.decode(answer.ids, skip_special_tokens=True) == wanted["text"]
        assert answer.ids == CASE["token_ids"][:TOKENS]
        logprobs = [entry.logprob for entry in answer.complete.logprobs]
        assert logprobs == pytest.approx(CASE["logprobs"][:TOKENS], abs=1e-3)


def test_a_seeded_sample_is_the_same_too(real):
    http, plain, split = real
    sampling = {"temperature": 1.3, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 3}
    sampling |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.1}
    body = {"prompt": PROMPT, "max_tokens": 3, "logprobs": 0, **sampling}
    wanted = http.ask(body)["choices"][0]["logprobs"]["token_logprobs"]
    assert wanted != pytest.approx(CASE["logprobs"][:3], abs=1e-3)
    for client in (plain, split):
        answer = client.ask(PROMPT, max_tokens=3, sampling=sampling, output={"logprobs": 0})
        assert [e.logprob for e in answer.complete.logprobs] == pytest.approx(wanted, abs=1e-3)


def test_a_bias_holds_from_the_first_token(real):
    *_, split = real
    bias = [100 * (id == 1234) for id in range(VOCABULARY)]
    assert split.ask(PROMPT, max_tokens=2, embedding_bias=bias).ids == [1234, 1234]
    assert "49152" in split.refusal(PROMPT, embedding_bias=bias[1:])[1]
    assert "NaN" in split.refusal(PROMPT, embedding_bias=[float("nan"), *bias[1:]])[1]
    only = [0 if value else float("-inf") for value in bias]
    assert "every token" in split.refusal(PROMPT, embedding_bias=only, bad_token_ids=[1234])[1]


def test_the_models_shape(real):
    info = real[1].call("GetModelInfo")
    shape = info.vocab_size, info.hidden_size, info.num_layers, info.num_heads
    assert shape == (VOCABULARY, 576, 30, 9)


def test_the_tokenizer_that_is_given_out_is_the_one_in_use(tmp_path):
    model = write_model(tmp_path / "model", "f32-untied")
    (apart := tmp_path / "apart").mkdir()
    (apart / "tokenizer.json").write_bytes((model / "tokenizer.json").read_bytes() + b"\n")
    with running(tmp_path, cpu(model, "--grpc", "--tokenizer", apart)) as (a,), Client(a) as client:
        (piece,) = client.call("GetTokenizer")
    files = zipfile.ZipFile(io.BytesIO(piece.data))
    assert files.read("tokenizer.json") == (apart / "tokenizer.json").read_bytes()
    assert files.read("config.json") == (model / "config.json").read_bytes()
