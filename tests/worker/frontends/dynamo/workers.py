"""A worker on the stand-in runtime, and requests as Dynamo's frontend writes them."""

import asyncio
from dataclasses import dataclass

from disagg_server.worker.engines.sim.model import EOS
from tests.support.waiting import until
from tests.worker.frontends.dynamo.standin import Context, Endpoint

PROMPT = list(b"A prompt that is longer than one block of the KV cache.")
_STOPS = ("max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids", "max_thinking_tokens")
_OUTPUT = ("logprobs", "prompt_logprobs", "skip_special_tokens")
_SAMPLING = (
    *("n", "best_of", "presence_penalty", "frequency_penalty", "repetition_penalty", "temperature"),
    *("top_p", "top_k", "min_p", "use_beam_search", "length_penalty", "seed", "guided_decoding"),
)


def request(token_ids=PROMPT, **given):
    """Options that are unset are there, as null."""
    given = {"max_tokens": 8, **given}

    def block(names):
        return {name: given.pop(name, None) for name in names}

    stops = block(_STOPS)
    return {
        "model": "sim",
        "token_ids": token_ids,
        "eos_token_ids": [EOS],
        "annotations": [],
        "routing": None,
        "stop_conditions": stops | {"stop_token_ids_hidden": [] if stops["ignore_eos"] else [EOS]},
        "sampling_options": block(_SAMPLING),
        "output_options": block(_OUTPUT),
        **given,
    }


def tokens(chunks, index=0):
    return [id for chunk in chunks if chunk["index"] == index for id in chunk["token_ids"]]


def endings(chunks):
    return [chunk["finish_reason"] for chunk in chunks if "finish_reason" in chunk]


@dataclass
class Worker:
    endpoint: Endpoint
    serving: asyncio.Task
    stopping: asyncio.Event

    async def ask(self, *args, context=None, **given):
        chunks = self.endpoint.call(request(*args, **given), context or Context())
        return [chunk async for chunk in chunks]

    async def stats(self):
        return await self.endpoint.runtime.routes["stats"]({})

    async def until(self, **expected):
        async def reached():
            return expected.items() <= (await self.stats()).items()

        await until(reached)

    async def stop(self):
        self.stopping.set()
        await self.serving
