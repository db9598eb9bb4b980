"""Reading a request's prompt into block keys."""

import asyncio
import json
import tracemalloc

import pytest

from disagg_server.common.core.request import CHAT, COMPLETIONS
from disagg_server.common.tokenizer.load import load_tokenizer
from disagg_server.proxy.pipeline import media
from disagg_server.proxy.pipeline.prompts import PromptReader
from disagg_server.proxy.routing import text_blocks
from disagg_server.proxy.routing.prompt import MAX_BLOCKS, Prompt, Scope, block_hashes
from disagg_server.proxy.routing.text_blocks import EDGES
from tests.support.parsing import parse_request
from tests.support.worker_process import reference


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


async def with_turns(coroutine):
    """Its result, and how many turns other tasks had meanwhile."""
    turns, task = 0, asyncio.ensure_future(coroutine)
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    return task.result(), turns


async def test_a_huge_prompt_is_indexed_in_part_and_gives_others_a_turn(reader):
    prompt, turns = await with_turns(read(reader, {"prompt": [12345] * 1_000_000}))
    assert (len(prompt.keys), prompt.tokens) == (MAX_BLOCKS, pytest.approx(1_000_000, rel=0.01))
    assert turns > 3
    assert len((await read(reader, {"prompt": "word " * 1_000_000})).keys) == len(EDGES) - 1


@pytest.mark.parametrize("prompt", [[1, "x"], [1, 2.5], [1, [2]], [2**70] * 40, ""])
async def test_a_prompt_that_a_worker_will_refuse_still_routes(reader, prompt):
    assert (await read(reader, {"prompt": prompt})).tokens > 0


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def text(words):
    return {"type": "text", "text": words}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


MEDIA = {
    "image": image,
    "sound": lambda data: {"type": "input_audio", "input_audio": {"format": "wav", "data": data}},
    "codec": lambda data: {"audio_url": {"url": f"data:audio/webm;codecs=opus;base64,{data}"}},
    "embeddings": lambda data: {"type": "image_embeds", "image_embeds": data},
    "file": lambda data: {"type": "file", "file": {"file_data": data}},
}
PLAIN = {"prompt": "word " * 800}


@pytest.mark.parametrize("part", MEDIA.values(), ids=MEDIA)
async def test_media_counts_as_itself_and_not_as_its_bytes(reader, part):
    def with_media(data):
        return read(reader, chat(part(data), part(data), text("What is this? " * 20)))

    first, other = await with_media("A" * 3_000_000), await with_media("A" * 2_999_999 + "B")
    assert first == await with_media("A" * 3_000_000)
    assert first.keys[2] != other.keys[2]
    assert first.tokens < 2000


async def test_media_is_found_wherever_it_starts(reader):
    for length in [*range(65_350, 65_550, 7), 2_000_000]:
        prompt = await read(reader, chat(text("x" * length), MEDIA["sound"]("A" * 100_000)))
        assert length + 2000 < prompt.text_bytes < length + 2300


async def test_a_follow_up_reads_as_it_would_have_alone_and_hashes_few_blocks(reader, monkeypatch):
    words = "".join(f"word {at} " for at in range(35_000))
    turns = chat(text(words)), chat(text(words), text("And? " * 900), image("A" * 90_000))
    alone = await read(PromptReader(32), turns[1])
    first = await read(reader, turns[0])
    hashed, real = [], text_blocks.xxh3_64_intdigest
    monkeypatch.setattr(text_blocks, "xxh3_64_intdigest", lambda *a: hashed.append(1) or real(*a))
    second = await read(reader, turns[1])
    assert second == alone
    assert second.keys[: len(first.keys)] == first.keys
    assert len(hashed) < len(second.keys) / 8


@pytest.mark.parametrize("shared", [100, 1000, 5000, 32_768, 40_000, 400_000])
async def test_a_common_start_is_found_nearly_whole(reader, shared):
    one, other = [await read(reader, {"prompt": "x" * shared + end * 9000}) for end in "ab"]
    blocks = sum(a == b for a, b in zip(one.keys, other.keys, strict=True))
    assert 0 <= 1 + shared - EDGES[blocks] < min(max(64, shared / 16), 2048)


async def test_text_that_quotes_media_is_still_text(reader):
    prompt = await read(reader, chat(text(json.dumps(image("A" * 40_000)))))
    assert prompt.tokens > 10_000


async def test_many_images_are_neither_copied_nor_hashed_whole(reader, monkeypatch):
    class Counting:
        def __init__(self, seed):
            state = real(seed=seed)
            self.digest = state.digest
            self.update = lambda data: (hashed.append(len(data)), state.update(data))

    real, hashed = media.xxh3_64, []
    monkeypatch.setattr(media, "xxh3_64", Counting)
    reading = read(reader, chat(*[image("A" * 40_000)] * 600, image("A" * 10_000_000)))
    tracemalloc.start()
    try:
        prompt = await reading
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000
    assert 0 < sum(hashed) < 10_000_000
    assert prompt.tokens == pytest.approx(601 * 530, rel=0.05)


@pytest.mark.parametrize(
    "parts",
    [
        [image("A" * 10_000)] * 500,
        [image("A" * 10_000_000)],
        [text("".join('"' * 1000 + str(at) for at in range(1000)))],
    ],
    ids=["many images", "one image", "quotes"],
)
async def test_searching_a_long_chat_gives_others_a_turn(reader, parts):
    _, turns = await with_turns(read(reader, chat(*parts)))
    assert turns > 8


@pytest.mark.parametrize(
    "body",
    [
        *(chat(part("A" * 400_000)) for part in MEDIA.values()),
        chat({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        chat(text("word " * 1_000_000), image("A" * 100)),
        {"prompt_embeds": "A" * 1000},
        {"prompt": "What is this?", "multi_modal_data": {"image": "a.png"}},
        {"prompt": [[1, 2], [3]]},
    ],
)
async def test_only_text_teaches_the_tokens_in_a_byte(reader, body):
    before = await read(reader, PLAIN)
    reader.calibrate(await read(reader, body), 5000)
    assert await read(reader, PLAIN) == before


@pytest.mark.parametrize(
    ("odd", "tokens"), [(" " * 3_000_000, 100), ("hi", 10**9)], ids=["few", "many"]
)
async def test_no_one_prompt_decides_the_tokens_in_a_byte(reader, odd, tokens):
    for _ in range(20):
        reader.calibrate(await read(reader, PLAIN), 800)
    reader.calibrate(await read(reader, {"prompt": odd}), tokens)
    assert (await read(reader, PLAIN)).tokens == pytest.approx(800, rel=0.1)


async def test_a_prompt_keeps_its_salt_and_adapter_as_events_name_them(reader):
    lora = {"lora_name": "sql", "lora_int_id": 7}
    scope = (await read(reader, PLAIN | {"cache_salt": "a", "lora_request": lora})).scope
    named = Scope.of("7", "a")
    assert (scope.salt, scope.adapter) == (named.salt, named.model)


@pytest.mark.parametrize("name", ["cache_salt", "lora_request"])
async def test_a_huge_salt_or_adapter_keeps_prompts_apart_without_being_parsed(reader, name):
    readings = [read(reader, PLAIN | {name: [[last]] * 100_000}) for last in (1, 1, 2)]
    tracemalloc.start()
    try:
        first, same, other = [await reading for reading in readings]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert first.keys == same.keys != other.keys
    assert peak < 100_000


@pytest.mark.parametrize("name", reference()["cases"])
async def test_a_tokenizer_gives_the_workers_own_tokens(reader, name):
    reader.tokenizer = load_tokenizer(reference()["model"])
    case = reference()["cases"][name]
    assert await read(reader, case["request"]) == await read(
        reader, {"prompt": case["prompt_token_ids"]}
    )
