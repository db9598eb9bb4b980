"""The Dynamo frontend over the trtllm engine, with the fake."""

import pytest

from disagg_server.common.core.errors import StartupError
from tests.support.fake_trtllm import Fake
from tests.worker.frontends.dynamo.workers import endings, tokens


async def test_flags_reach_the_engine_and_a_handoff_crosses_between_two(start, tmp_path):
    flags = {"engine": "trtllm", "tensor_parallel_size": 2, "kv_block_size": 16}
    with Fake(tmp_path).installed() as fake:
        prefill = await start("prefill", flags=flags)
        decode = await start("decode", flags=flags | {"publish_events_and_metrics": True})
        chunks = await decode.ask(list(range(10, 20)), max_tokens=3, temperature=0, ignore_eos=True)
        await decode.stop()
        await prefill.stop()

    assert (tokens(chunks), endings(chunks)) == ([100, 101, 102], ["length"])
    there, here = fake.calls("LLM")
    for args in (there, here):
        assert (args["tensor_parallel_size"], args["kv_cache_config"]["tokens_per_block"]) == (
            2,
            16,
        )
        assert args["cache_transceiver_config"]["backend"] == "DEFAULT"
    assert (there["disable_overlap_scheduler"], here.get("disable_overlap_scheduler")) == (
        True,
        None,
    )
    assert here["kv_cache_config"]["event_buffer_max_size"] == 1024
    assert decode.endpoint.model.kv_cache_block_size == 16

    context, generation = (call["disaggregated_params"] for call in fake.calls("generate"))
    assert (context["request_type"], generation["request_type"]) == (
        "context_only",
        "generation_only",
    )
    assert generation["first_gen_tokens"] == [100]
    assert generation["opaque_state"]
    assert generation["disagg_request_id"] == context["disagg_request_id"]
    assert len(fake.calls("shutdown")) == 2


async def test_the_frontend_is_given_the_tokenizer_that_the_engine_uses(start, tmp_path):
    flags = {"engine": "trtllm", "model_path": "org/model"}
    with Fake(tmp_path).installed() as fake:
        with pytest.raises(StartupError, match=r"needs a config\.json in"):
            await start(flags=flags, tokenizer=str(tmp_path))
        assert not fake.calls("LLM")
        worker = await start(flags=flags, tokenizer="org/other")
        await worker.stop()
    model = worker.endpoint.model
    assert (model.model_path, model.model_name) == ("org/other", "org/model")
