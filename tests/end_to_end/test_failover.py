"""The real model: a generation worker is killed mid-answer, and the client cannot tell."""

import openai
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.worker_process import cpu, reference, running

PROMPTS = [
    {"prompt": "Once upon a time there was"},
    {"messages": [{"role": "user", "content": "Explain what a lighthouse is for."}]},
]


def answer(client, prompt, midway=lambda: None):
    create = client.chat.completions.create if "messages" in prompt else client.completions.create
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    chunks = []
    for chunk in create(model=reference()["model"], max_tokens=40, **prompt, **options):
        chunks.append(chunk)
        if len(chunks) == 10:
            midway()
    *choices, usage = [chunk.choices[0] if chunk.choices else chunk.usage for chunk in chunks]
    pieces = [choice.delta.content if "messages" in prompt else choice.text for choice in choices]
    return {
        "text": "".join(filter(None, pieces)),
        "finishes": [choice.finish_reason for choice in choices if choice.finish_reason],
        "usage": (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
        "ids": len({chunk.id for chunk in chunks}),
    }


@pytest.mark.timeout(240)
def test_the_greedy_text_is_that_of_an_undisturbed_run(tmp_path):
    with running(tmp_path, *[cpu()] * 4) as (context, *alive):
        sections = {"generation_servers": {"urls": [worker.url for worker in alive]}}

        def kill():
            [busy] = [worker for worker in alive if worker.stats()["requests_active"]]
            alive.remove(busy)
            busy.process.kill()

        with (
            proxy(tmp_path, context.url, None, **sections) as url,
            openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client,
        ):
            for prompt in PROMPTS:
                assert answer(client, prompt, kill) == answer(client, prompt)
            assert context.http.get(url + "/cluster_info").json()["resumed_streams"] == 2
        context.wait_for(handoffs_held=0)
