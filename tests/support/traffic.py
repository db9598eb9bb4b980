"""Settings and small helpers that the tests of several parts of the proxy share."""

from tests.support.harness import PROMPT
from tests.support.scripted.model import expected_text

QUICK = {"health_interval": 0.05, "health_timeout": 0.2, "readmission_time": 0.1}
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
KV = {"type": "kv_cache_aware"}


def conditional(limit=100):
    return {"router": KV, "conditional_disagg_config": {"max_local_prefill_length": limit}}


def stored(event_id, tokens, size):
    blocks = [
        {
            "block_hash": 2**63 + i,
            "tokens": [{"token_id": t, "token_extra_id": 0} for t in tokens[i : i + size]],
        }
        for i in range(0, len(tokens), size)
    ]
    return {"event_id": event_id, "data": {"type": "stored", "parent_hash": None, "blocks": blocks}}


async def served(fleet, count, body=PROMPT):
    for _ in range(count):
        assert (await fleet.post(body)).ok().text == expected_text(body)


def sent(fleet, name="x-request-id"):
    return [call.headers.get(name) for worker in fleet.workers for call in worker.calls]
