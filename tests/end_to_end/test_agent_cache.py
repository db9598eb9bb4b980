"""An agent's every turn finds the turn before it in the prefix cache, by the worker's own count."""

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.worker_process import running, sim

TURNS = 20
RULES = "Work carefully, and read before you write. " * 30


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent-cache")
    with (
        running(folder, sim(), sim()) as (context, generation),
        proxy(folder, context.url, generation.url) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield context, http


def claude_code(post):
    """A new billing line, a late system message and a moved `cache_control` in every turn."""
    history = []
    for turn in range(TURNS):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"
        question = {"type": "text", "text": f"Step {turn}", "cache_control": {"type": "ephemeral"}}
        late = {"role": "system", "content": f"{TURNS - turn} steps are left."}
        answer = post(
            "/v1/messages",
            system=[{"type": "text", "text": text} for text in (billing, RULES)],
            messages=[*history, {"role": "user", "content": [question]}, late],
            max_tokens=8,
        )
        history += [{"role": "user", "content": question["text"]}, late]
        history.append({"role": "assistant", "content": answer["content"]})


def codex(post):
    history = []
    for turn in range(TURNS):
        history += [{"role": role, "content": f"Step {turn}"} for role in ("developer", "user")]
        fields = {"instructions": RULES, "store": False, "max_output_tokens": 8}
        history += post("/v1/responses", input=history, **fields)["output"]


def chained(post):
    id = None
    for turn in range(TURNS):
        fields = {"instructions": RULES, "previous_response_id": id, "max_output_tokens": 8}
        id = post("/v1/responses", input=f"Step {turn}", **fields)["id"]


@pytest.mark.parametrize("agent", [claude_code, codex, chained])
def test_each_turn_hits_the_previous_prompt(cluster, agent):
    context, http = cluster
    prompts, hits = [], []

    def post(path, **fields):
        with context.counting() as counted:
            reply = http.post(path, json={"model": "m", "cache_salt": agent.__name__, **fields})
        hits.append(counted["prompt_tokens_cached"])
        prompts.append(hits[-1] + counted["prompt_tokens_computed"])
        return reply.raise_for_status().json()

    agent(post)
    assert (len(prompts), hits[0]) == (TURNS, 0)
    assert prompts == sorted(set(prompts))
    assert min(hit / previous for hit, previous in zip(hits[1:], prompts, strict=False)) >= 0.95
