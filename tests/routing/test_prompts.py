"""Reading a request's prompt into block keys."""

import asyncio
import json

import pytest

from disagg_server.core.request import CHAT, COMPLETIONS, parse_request
from disagg_server.routing.prompt import MAX_BLOCKS, Prompt, block_hashes
from disagg_server.service.prompts import PromptReader
from disagg_server.tokenizer.load import load_tokenizer
from tests.worker.process import reference


@pytest.fixture
def reader():
    reader = PromptReader(32)
    yield reader
    reader.close()


def read(reader, body, **options):
    path = CHAT if "messages" in body else COMPLETIONS
    return reader.read(parse_request(path, json.dumps(body, **options).encode()))


@pytest.mark.parametrize("count", [1, 31, 32, 100_003])
@pytest.mark.parametrize("indent", [None, 1])
async def test_token_ids_are_counted_exactly_however_they_are_written(reader, count, indent):
    ids = [i * 7919 % 150_000 for i in range(count)]
    wanted = Prompt.of_blocks(block_hashes(ids, 32), 32, count)
    assert await read(reader, {"prompt": ids}, indent=indent) == wanted


async def test_a_huge_prompt_is_indexed_in_part_and_gives_others_a_turn(reader):
    turns = 0
    reading = asyncio.ensure_future(read(reader, {"prompt": [12345] * 1_000_000}))
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    prompt = reading.result()
    assert (len(prompt.keys), prompt.tokens) == (MAX_BLOCKS, pytest.approx(1_000_000, rel=0.01))
    assert turns > 3
    assert len((await read(reader, {"prompt": "word " * 1_000_000})).keys) == MAX_BLOCKS


@pytest.mark.parametrize("prompt", [[1, "x"], [1, 2.5], [1, [2]], [2**70] * 40, ""])
async def test_a_prompt_that_a_worker_will_refuse_still_routes(reader, prompt):
    assert (await read(reader, {"prompt": prompt})).tokens > 0


async def test_an_image_counts_as_itself_and_not_as_its_bytes(reader):
    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        parts = [image, image, {"type": "text", "text": "What is this? " * 20}]
        return read(reader, {"messages": [{"role": "user", "content": parts}]})

    first, other = await with_image("A" * 3_000_000), await with_image("A" * 2_999_999 + "B")
    assert first == await with_image("A" * 3_000_000)
    assert first.keys[1] != other.keys[1]
    assert first.tokens < 2000


@pytest.mark.parametrize("name", reference()["cases"])
async def test_a_tokenizer_gives_the_workers_own_tokens(reader, name):
    reader.tokenizer = load_tokenizer(reference()["model"])
    case = reference()["cases"][name]
    assert await read(reader, case["request"]) == await read(
        reader, {"prompt": case["prompt_token_ids"]}
    )
