"""A dialect means the same from the file as from the command line."""

import asyncio

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.harness import COMPLETIONS, PROMPT, Fleet
from tests.support.scripted.model import expected_text

HANDOFF = {
    "trtllm": "disaggregated_params",
    "vllm": "kv_transfer_params",
    "sglang": "bootstrap_room",
}


@pytest.mark.parametrize("dialect", HANDOFF)
async def test_the_same_fields_go_out(tmp_path, dialect):
    def ask(*flags, **settings):
        with proxy(tmp_path, fleet.p.url, fleet.d.url, *flags, **settings) as url:
            reply = httpx.post(url + COMPLETIONS, json=PROMPT, trust_env=False)
        assert reply.json()["choices"][0]["text"] == expected_text(PROMPT)

    fleet = Fleet(dialect, 1, 1, {})
    try:
        for worker in fleet.workers:
            worker.pages.pop("/v1/models")
            if dialect == "sglang":
                worker.pages["/server_info"][1].pop("disaggregation_mode")
            await worker.start()
        await asyncio.to_thread(ask, proxy={"dialect": dialect})
        await asyncio.to_thread(ask, "--dialect", dialect.upper(), proxy={"dialect": "auto"})
    finally:
        for worker in fleet.workers:
            await worker.close()
    for by_file, by_flag in (fleet.p.bodies, fleet.d.bodies):
        assert by_file.keys() == by_flag.keys() >= {HANDOFF[dialect]}
