"""The test plays the proxy, honest or not, and the ledger must tell which."""

import json

import httpx
import pytest

from benchmarks import workloads
from benchmarks.failures import Failed
from benchmarks.scripted.workers import Workers

CHAT = workloads.chat(1024)


class Legs:
    def __init__(self, dialect, workers, client):
        self.dialect, self.workers, self.client = dialect, workers, client

    async def post(self, url, workload, serial, fields):
        body = json.loads(workload.body(serial)) | fields
        content = json.dumps(body, separators=(",", ":"))
        return await self.client.post(url + workload.path.decode(), content=content)

    async def context(self, serial, workload=CHAT):
        """Returns the fields that the generation leg adds."""
        fields = {"stream": False, "stream_options": None}
        if self.dialect == "vllm":
            fields |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        else:
            fields |= {"disaggregated_params": {"request_type": "context_only"}}
        reply = (await self.post(self.workers.context_urls[0], workload, serial, fields)).json()
        if self.dialect == "vllm":
            return {"kv_transfer_params": reply["kv_transfer_params"]}
        params = reply["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
        ids_field = "prompt_token_ids" if b"chat" in workload.path else "prompt"
        return {"disaggregated_params": params, ids_field: reply["prompt_token_ids"]}

    async def generation(self, serial, handoff, workload=CHAT):
        reply = await self.post(self.workers.generation_urls[0], workload, serial, handoff)
        workload.check(serial, reply.status_code, reply.content)


@pytest.fixture
async def legs(dialect):
    async with Workers(dialect).serving() as workers, httpx.AsyncClient(trust_env=False) as client:
        yield Legs(dialect, workers, client)


@pytest.fixture(params=["vllm", "trtllm"])
def dialect(request):
    return request.param


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("make", [workloads.chat, workloads.token_ids])
async def test_an_honest_exchange_passes_the_audit_once(legs, make, stream):
    workload = make(500, stream=stream)
    for serial in (7, 8):
        await legs.generation(serial, await legs.context(serial, workload), workload)
    legs.workers.ledger.audit(2)
    with pytest.raises(Failed, match="2 requests: none"):
        legs.workers.ledger.audit(2)


async def test_a_skipped_handoff_is_caught(legs):
    await legs.generation(7, {})
    with pytest.raises(Failed, match="1 skipped"):
        legs.workers.ledger.audit(1)


async def test_a_reused_handoff_is_caught(legs):
    handoff = await legs.context(7)
    await legs.generation(7, handoff)
    await legs.generation(7, handoff)
    with pytest.raises(Failed, match="1 reused"):
        legs.workers.ledger.audit(2)


async def test_a_second_prefill_for_one_request_is_caught(legs):
    await legs.context(7)
    await legs.generation(7, await legs.context(7))
    with pytest.raises(Failed, match="2 issued, 1 claimed"):
        legs.workers.ledger.audit(1)


async def test_swapped_handoffs_are_caught(legs):
    first, second = await legs.context(7), await legs.context(8)
    await legs.generation(7, second)
    await legs.generation(8, first)
    with pytest.raises(Failed, match="2 used for another prompt"):
        legs.workers.ledger.audit(2)


async def test_a_bad_context_leg_is_the_proxys_failure_and_not_a_refusal(legs):
    reply = await legs.post(legs.workers.context_urls[0], CHAT, 7, {})
    with pytest.raises(Failed, match="status 400") as caught:
        CHAT.check(7, reply.status_code, reply.content)
    assert caught.value.verdict == "failed"


@pytest.mark.parametrize("dialect", ["trtllm"])
async def test_token_ids_are_as_long_as_the_prompt_and_must_be_forwarded(legs):
    workload = workloads.chat(128 * 1024)
    handoff = await legs.context(7, workload)
    assert 30_000 < len(handoff.pop("prompt_token_ids")) < 36_000
    await legs.generation(7, handoff, workload)
    with pytest.raises(Failed, match="1 used for another prompt"):
        legs.workers.ledger.audit(1)
