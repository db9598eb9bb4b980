"""Llama variants are run as transformers runs them, or refused by name."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.worker.engines.cpu.download import fetch_model
from disagg_server.worker.engines.cpu.runner import CpuModel
from tests.support.tiny_models import VARIANTS, write_model
from tests.support.worker_legs import context_request, generation_request, logprobs_of, prefilled
from tests.support.worker_process import cpu, reference, running

RECORDED = reference()["tiny_models"]
PLAIN = "f32-untied"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
THIRD_TOKEN = RECORDED[PLAIN]["completion"]["token_ids"][2]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    specs = {variant: cpu(write_model(folder / variant, variant)) for variant in VARIANTS}
    specs["retrained"] = cpu(write_model(folder / "retrained", PLAIN, seed=1), max_seq_len=9999)
    two_eos = write_model(folder / "two-eos", PLAIN)
    (two_eos / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, THIRD_TOKEN]}))
    specs["two-eos"] = cpu(two_eos, allow_request_chat_template=True)
    with running(folder, *specs.values()) as started:
        yield dict(zip(specs, started, strict=True))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["completion", "chat", "penalty"])
def test_a_variant_matches_transformers(workers, variant, name):
    worker, case = workers[variant], RECORDED[variant][name]
    body = case["request"] | {"temperature": 0, "logprobs": True if name == "chat" else 0}
    handoff = worker.ask(context_request(body))
    assert handoff["prompt_token_ids"] == case["prompt_token_ids"]
    for reply in (worker.ask(generation_request(body, handoff)), worker.ask(body)):
        assert reply["model"] == variant
        assert logprobs_of(reply["choices"][0]) == pytest.approx(case["logprobs"], abs=1e-3)


def test_any_of_several_eos_ids_ends_an_answer(workers):
    body = RECORDED[PLAIN]["completion"]["request"] | {"temperature": 0}
    reply = workers["two-eos"].ask(body)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        3,
    )
    assert workers["two-eos"].ask(body | {"ignore_eos": True})["usage"]["completion_tokens"] == 12
    assert workers["two-eos"].ask(body | {"min_tokens": 5})["usage"]["completion_tokens"] > 5


def test_kv_cache_of_the_same_shape_from_other_weights_is_refused(workers):
    response = workers["retrained"].post(prefilled(workers[PLAIN], HELLO))
    assert response.status_code == 400
    assert "another model" in response.json()["message"]


def test_max_seq_len_cannot_exceed_the_models(workers):
    assert workers["retrained"].http.get("/server_info").json()["max_seq_len"] == 512
    assert "max_seq_len is cut" in workers["retrained"].log()


def test_a_split_echo_does_not_show_the_bos(workers):
    worker, body = workers[PLAIN], {"prompt": "a dog", "echo": True, "temperature": 0}
    assert worker.ask(prefilled(worker, body))["choices"] == worker.ask(body)["choices"]


def test_templates_can_refuse_and_are_sandboxed(workers):
    worker = workers["two-eos"]
    narrated = worker.post({"messages": [{"role": "narrator", "content": "x"}]})
    assert "no narrators" in narrated.json()["message"]
    own = HELLO | {"chat_template": "{{ word }}", "chat_template_kwargs": {"word": "abc"}}
    assert worker.ask(own)["usage"]["prompt_tokens"] == 3
    unsafe = worker.post(HELLO | {"chat_template": "{{ messages.__class__.__mro__ }}"})
    assert unsafe.status_code == 400
    assert "unsafe" in unsafe.json()["message"]


def test_the_default_among_named_templates_is_used(tmp_path):
    folder = write_model(tmp_path / "model", PLAIN)
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    options = {"add_generation_prompt": True, "template": None, "variables": {}}
    assert HubTokenizer(folder).render_chat([], **options) == "yes"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen2"}, "qwen2"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"intermediate_size": 48}, "gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_run(tmp_path, change, named):
    folder = write_model(tmp_path / "model", PLAIN, **change)
    with pytest.raises(StartupError, match=named):
        CpuModel(fetch_model(str(folder)))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_missing(tmp_path, name):
    folder = write_model(tmp_path / "model", PLAIN)
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(StartupError, match="cannot read"):
        (HubTokenizer if name == "tokenizer.json" else CpuModel)(folder)
    (folder / name).unlink()
    with pytest.raises(StartupError, match=f"has no {name}"):
        fetch_model(str(folder))


def test_weights_that_exceed_the_machines_memory_are_refused(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", PLAIN)
    size = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    memory = {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": size}
    monkeypatch.setattr("os.sysconf", memory.get)
    CpuModel(folder)
    memory["SC_PHYS_PAGES"] -= 1
    with pytest.raises(StartupError, match=r"does not fit.* GiB for the weights"):
        CpuModel(folder)


def test_integer_weights_are_refused(tmp_path):
    path = write_model(tmp_path / "model", PLAIN) / "model.safetensors"
    save_file({name: value.astype(np.int8) for name, value in load_file(path).items()}, path)
    with pytest.raises(StartupError, match="I8"):
        CpuModel(path.parent)
