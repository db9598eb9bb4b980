"""Guided decoding in the torch engine, whose sampler masks a whole batch at once."""

import asyncio
import re

import pytest

from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.worker.engine import Guide, RequestError
from disagg_server.worker.engines.guided import GrammarCompiler
from tests.support.tiny_models import PIECES, write_model
from tests.worker.engines.torch.harness import greedy, ids, needs_torch, running, split, whole

pytestmark = needs_torch

PROMPT = [1, 270, 271]
PATTERNS = ("[0-9]{5}", "(yes|no), [A-Z]{3}")


@pytest.fixture
async def engine_and_tokenizer(tmp_path):
    tokenizer = HubTokenizer(folder := write_model(tmp_path / "model", "f32-untied"))
    grammars = GrammarCompiler(tokenizer, len(PIECES), frozenset([PIECES.index("</s>")]))
    async with running(folder, grammars=grammars) as engine:
        yield engine, tokenizer


def guided(pattern, **sampling):
    return greedy(PROMPT, 30, guided_decoding=Guide("regex", pattern), **sampling)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_p": 0.9, "seed": 3}])
async def test_each_row_of_a_batch_has_its_own_grammar(engine_and_tokenizer, sampling):
    engine, tokenizer = engine_and_tokenizer
    free = greedy(PROMPT, 60, ignore_eos=True, **sampling)
    requests = [guided(pattern, **sampling) for pattern in PATTERNS]
    alone = ids(await whole(engine, free))
    beside, *answers = await asyncio.gather(*(whole(engine, each) for each in (free, *requests)))
    assert ids(beside) == alone
    for pattern, request, answer in zip(PATTERNS, requests, answers, strict=True):
        assert re.fullmatch(pattern, tokenizer.decode(ids(answer), skip_special_tokens=True))
        assert answer[-1].finish_reason == "stop"
        assert ids(await split(engine, engine, request)) == ids(answer)


@pytest.mark.parametrize("request_", [guided("("), guided("a", min_tokens=5)])
async def test_a_grammar_that_fails_ends_only_its_request(engine_and_tokenizer, request_):
    engine, _ = engine_and_tokenizer
    free = asyncio.create_task(whole(engine, greedy(PROMPT, 20, ignore_eos=True)))
    with pytest.raises(RequestError, match=r"guided decoding failed|every token"):
        await whole(engine, request_)
    assert len(await free) == 20
