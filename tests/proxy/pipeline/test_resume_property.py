"""A resumed stream is right or ends in `resume_failed`, and it fails only where it must.

Each case is a seeded mix of features, cut after every one of its events in turn.
"""

import itertools
import logging
import random

import pytest

from tests.support.harness import STREAM, every_engine
from tests.support.scripted.reasoner import (
    ANSWER,
    END_THINK,
    PAD,
    THINK,
    WORD,
    Engine,
    answer_in,
    detokenize,
    tokenize,
    visible_text,
)
from tests.support.scripted.reasoner_fleet import ReasonerFleet

MIXES = 20  # for each engine and test, after every feature has run alone
ANY = ("stop", "stop met", "white space", "retokenised", "emoji", "logprobs", "limit", "bunches")
ANY += ("no usage", "second cut")
CHAT = ("reasoning", "forced reasoning", "counted reasoning", "tools", "tool call", "media")
CHAT += ("last is assistant", "new limit")
TEXT = ("token prompt", "echo")
DETERMINISTIC = ("seed", "penalty", "samples")
BY_ENGINE = {
    "vllm": ("ignores ids", "token ids", "stateless parser", "special token"),
    "trtllm": ("holds characters",),
    "sglang": (),
}
# Never resumed, or not a case that the toy engine has.
CLASHES = [{"echo", other} for other in ("logprobs", "token prompt", "token ids")]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
_users = itertools.count()


class Case:
    def __init__(self, dialect, features, *, chat, sampled=False):
        self.name = "trtllm" if dialect == "generation_first" else dialect
        self.features, self.chat = set(features), chat
        self.engine = Engine(
            self.name,
            self._outline(),
            sampled=sampled,
            tokens_per_event=2 if self.has("bunches") else 1,
            ignores_ids=self.has("ignores ids"),
            holds_characters=self.has("holds characters"),
            reasoning_parser=self._parser(),
            counts_reasoning=self.has("counted reasoning") or self.name == "sglang",
        )
        self.body = self._body()

    def __repr__(self):
        return f"{self.name} {'chat' if self.chat else 'completion'} with {sorted(self.features)}"

    def has(self, *features):
        return not self.features.isdisjoint(features)

    def _parser(self):
        if self.has("stateless parser"):
            return "content"
        if self.has("forced reasoning"):
            return "reasoning"
        return "prompt" if self.has("reasoning", "counted reasoning") else None

    def _outline(self):
        parts = {
            "white space": [".\n", "\n\n"],
            "retokenised": [WORD, WORD, " TO", "WER"],
            "emoji": [bytes([byte]) for byte in "塔".encode()],
            "special token": [PAD],
            "stop": [" ST", WORD],
            "tools": [" <", WORD],
        }
        outline = [WORD, WORD] + [
            piece for name, pieces in parts.items() if self.has(name) for piece in pieces
        ]
        if parser := self._parser():
            outline[:0] = [THINK] * (parser != "reasoning") + [WORD, WORD, WORD, END_THINK]
        outline += [WORD] + [" <", "TOOL>", WORD] * self.has("tool call")
        return outline + [" ST", "OP!", WORD] * self.has("stop met")

    def _body(self):
        limit = len(self.engine.outline) - 1 if self.has("limit", "new limit") else 40
        body = {"model": "m", **STREAM}
        body["max_completion_tokens" if self.has("new limit") else "max_tokens"] = limit
        if self.chat:
            body["messages"] = [{"role": "user", "content": IMAGE if self.has("media") else "HI"}]
            body["messages"] += [{"role": "assistant", "content": "SO"}] * self.has(
                "last is assistant"
            )
        else:
            body["prompt"] = tokenize("HI" + ANSWER) if self.has("token prompt") else "HI" + ANSWER
        fields = {
            "stop": {"stop": ["STOP!"]},
            "stop met": {"stop": ["STOP!"]},
            "logprobs": {"logprobs": True if self.chat else 1},
            "tools": {"tools": [{"type": "function"}]},
            "tool call": {"tools": [{"type": "function"}]},
            "echo": {"echo": True},
            "token ids": {"return_token_ids": True},
            "seed": {"seed": 7},
            "penalty": {"frequency_penalty": 0.5},
            "samples": {"n": 2},
        }
        for name in self.features & fields.keys():
            body |= fields[name]
        if self.has("no usage"):
            del body["stream_options"]
        return body


def cases(dialect, *, sampled):
    name, chance = dialect.replace("generation_first", "trtllm"), random.Random(dialect)
    shared = [*ANY, *BY_ENGINE[name], *(() if sampled else DETERMINISTIC)]
    if sampled and name == "vllm":
        shared.remove("special token")
    of_chats = {"ignores ids", "stateless parser"}
    choices = {True: [*shared, *CHAT], False: [*(x for x in shared if x not in of_chats), *TEXT]}
    mixes = [(True, {feature}) for feature in choices[True]]
    mixes += [(False, {feature}) for feature in TEXT]
    for _ in range(MIXES):
        chat = chance.random() < 0.7
        mixes.append((chat, set(chance.sample(choices[chat], chance.randint(2, 5)))))
    for chat, features in mixes:
        if not any(clash <= features for clash in CLASHES):
            yield Case(dialect, features, chat=chat, sampled=sampled)


def answer_of(result):
    """All that a client has of each sample, however it was split into events."""
    samples = {}
    for choice in result.choices:
        sample = samples.setdefault(choice["index"], {})
        delta, logprobs = choice.get("delta", {}), choice.get("logprobs") or {}
        parts = {
            "roles": [delta["role"]] if "role" in delta else [],
            "reasoning": delta.get("reasoning") or delta.get("reasoning_content"),
            "content": delta.get("content") or choice.get("text"),
            "call": "".join(each["function"]["arguments"] for each in delta.get("tool_calls", ())),
            "finish": choice.get("finish_reason"),
            "stop": choice.get("stop_reason"),
            "ids": choice.get("token_ids"),
            "tokens": logprobs.get("tokens") or [e["token"] for e in logprobs.get("content", ())],
            "logprobs": logprobs.get("token_logprobs") or logprobs.get("content"),
        }
        for name, part in parts.items():
            if part:
                sample[name] = sample[name] + part if name in sample else part
        if delta.get("tool_calls"):
            sample["called"] = True
    return samples


class Bench:
    """A fleet that can be asked for one case after another, cut as told."""

    def __init__(self, fleet):
        self.fleet, self.workers = fleet, ReasonerFleet(fleet)

    async def ask(self, case, *cuts):
        workers = self.workers
        workers.engine, workers.cuts, workers.streams = case.engine, list(cuts), []
        result = await self.fleet.post(case.body | {"user": str(next(_users))})
        await self.fleet.settled()
        return result

    async def every_cut(self, case):
        """Each cut of the case, with its result."""
        chance = random.Random(repr(case))
        await self.ask(case)
        for cut in range(1, self.workers.streams[0].events):
            cuts = [cut, chance.randint(1, 4)] if case.has("second cut") else [cut]
            yield cuts, await self.ask(case, *cuts)


@pytest.fixture
async def bench(start, caplog, prompt_probes):
    async def bench(dialect):
        fleet = await start(dialect, max_retries=4, proxy={"retry_budget": 10})
        fleet.check_after = False  # `ask` does that
        for worker in fleet.workers:
            worker.health_seconds = 0  # SGLang's /health takes this long, after every cut
        return Bench(fleet)

    caplog.set_level(logging.ERROR)
    return bench


def assert_failed(result, where):
    assert result.error is not None, where
    assert (result.error["code"], "[DONE]" in result.data) == ("resume_failed", False), where


@pytest.mark.slow
@every_engine
async def test_a_deterministic_answer_is_the_undisturbed_one(bench, engine):
    bench = await bench(engine)
    for case in cases(engine, sampled=False):
        undisturbed = (await bench.ask(case)).ok()
        wanted = answer_of(undisturbed)
        async for cuts, result in bench.every_cut(case):
            where, got = f"{case}, cut after {cuts}", answer_of(result)
            assert (result.error, got, result.usage) == (None, wanted, undisturbed.usage), where
            result.ok()


def cannot_go_in_a_prompt(case, sample):
    """Whether the engine cannot be asked to go on from what the client has of a sampled answer."""
    takes_ids = case.name == "vllm" and not case.has("media", "ignores ids")
    if case.name == "vllm" and "finish" in sample and not case.has("echo"):
        return False  # its ids are counted
    if case.name == "vllm" and case.chat and case.has("stop", "stop met"):
        # The client has tokens, as logprobs or ids, whose text was held back with a marker.
        tokens = "".join(sample.get("tokens", ())) or detokenize(sample.get("ids", ()))
        last = sample.get("content") or sample.get("reasoning") or ""
        if tokens and (not takes_ids or not last or "<" in tokens.rpartition(last)[2]):
            return True
    if "reasoning" in sample:
        return not takes_ids or (case.has("stateless parser") and "content" not in sample)
    if case.name == "vllm":
        return False
    return case.has("media") if case.name == "trtllm" else case.has("last is assistant")


@pytest.mark.slow
@every_engine
async def test_a_sampled_answer_goes_on_from_what_the_client_has(bench, engine):
    bench = await bench(engine)
    for case in cases(engine, sampled=True):
        async for cuts, result in bench.every_cut(case):
            where, got = f"{case}, cut after {cuts}", answer_of(result)[0]
            if result.error is not None:
                assert_failed(result, where)
                assert cannot_go_in_a_prompt(case, got), f"{where}: {result.error}"
                continue
            result.ok()
            # What the client has is what the worker that ended the answer had before it.
            assert "finish" in got, where
            last, sent = bench.workers.streams[-1], bench.fleet.d.bodies[-1]
            if 1 in (sent.get("max_tokens"), sent.get("max_completion_tokens")):
                continue  # that leg may have run only for the usage
            ids = answer_in(last.prompt + last.generated)
            text = visible_text(ids).partition("STOP!")[0]
            opening = last.prompt[: len(last.prompt) + len(last.generated) - len(ids)]
            reasoning, content, _ = case.engine.parse(case.body, opening, text, True)
            content = case.body["prompt"] + content if case.has("echo") else content
            assert got.get("reasoning", "") == reasoning, where
            # Trailing white space is left out of a message, and TensorRT-LLM sends a stop's start.
            assert got.get("content", "").removesuffix("ST").split() == (
                content.removesuffix("ST").split()
            ), where
            if result.usage:
                assert result.usage["completion_tokens"] == len(ids), where


TOWERS = [THINK, "Compare", " both", " towers", ".", END_THINK, "The", " left", WORD, WORD]


@pytest.mark.parametrize("features", [(), ("media",), ("ignores ids",)], ids=str)
@pytest.mark.parametrize("stop", [None, ["Observation:"]], ids=["no stop", "stop"])
async def test_reasoning_is_neither_repeated_nor_taken_for_the_answer(bench, features, stop):
    bench, case = await bench("vllm"), Case("vllm", {"reasoning", *features}, chat=True)
    case.engine.outline, case.body = TOWERS, case.body | {"stop": stop, "max_tokens": 9}
    async for cuts, result in bench.every_cut(case):
        got = answer_of(result.ok())[0]
        assert (got["reasoning"], got["content"][:-4]) == ("Compare both towers.", "The left"), cuts
        assert (result.finish, result.usage["completion_tokens"]) == ("length", 9), cuts


@every_engine
@pytest.mark.parametrize("feature", ["logprobs", "limit", "reasoning"])
async def test_no_token_is_generated_twice_where_a_continuation_is_exact(bench, engine, feature):
    bench, case = await bench(engine), Case(engine, {feature}, chat=True)
    (await bench.ask(case, 3 + (feature == "reasoning") - (feature == "limit"))).ok()
    first, *later = bench.workers.streams
    replays = [stream for stream in later if stream.prompt == first.prompt]
    assert bool(replays) == (feature == "reasoning" and engine != "vllm")


async def test_a_decode_worker_that_ignores_the_ids_is_noticed(bench):
    """Its prefill worker is newer, and took them."""
    bench, case = await bench("vllm"), Case("vllm", {"reasoning"}, chat=True)
    wanted, decode = answer_of(await bench.ask(case)), bench.fleet.d.serve

    async def older(call):
        call.body.get("kv_transfer_params", {}).pop("prompt_token_ids", None)
        await decode(call)
        bench.fleet.kv.misuses.clear()

    bench.fleet.d.serve = older
    assert answer_of((await bench.ask(case, 3)).ok()) == wanted
