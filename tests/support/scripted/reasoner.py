"""A toy model with the parts of an engine that make a stream hard to resume.

It has a tokeniser that does not round-trip, a chat template, media placeholders, stop strings, and
parsers for reasoning and tool calls. `Engine` says how one engine puts these together.
"""

import codecs
import re
import zlib
from dataclasses import dataclass
from string import ascii_lowercase

THINK, END_THINK, TOOL, EOS, PAD = "<think>", "</think>", " <TOOL>", "<|EOS|>", "<|PAD|>"
IMAGE, ANSWER = "<|IMAGE|>", "<|ANSWER|>"
WORD = None  # in an outline, a word that depends on every token before it
_WORDS = [f" {letter * 3}" for letter in ascii_lowercase]
_PIECES = [*_WORDS, THINK, END_THINK, EOS, PAD, IMAGE, ANSWER, " <", "TOOL>", ".\n", "\n\n"]
_PIECES += [" TO", "WER", " TOWER", " ST", "OP!", "Compare", " both", " towers", "The", " left"]
_VOCABULARY = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in _PIECES]
_IDS = {piece: id for id, piece in enumerate(_VOCABULARY)}
_longest_first = re.compile(b"|".join(map(re.escape, sorted(_IDS, key=len, reverse=True))))
_IMAGE_TOKENS = 4


def token(piece):
    return _IDS[piece if isinstance(piece, bytes) else piece.encode()]


def tokenize(text):
    return [_IDS[piece] for piece in _longest_first.findall(text.encode())]


def detokenize(ids):
    return b"".join(_VOCABULARY[id] for id in ids).decode(errors="replace")


def visible_text(ids):
    """Without special tokens, or a character that is not complete yet."""
    data = b"".join(_VOCABULARY[id] for id in ids if id not in (token(EOS), token(PAD)))
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def answer_in(ids):
    return ids[ids.index(token(ANSWER)) + 1 :] if token(ANSWER) in ids else ids


def _without_start_of(text, strings):
    """`text`, less an end that may grow into one of `strings`."""
    starts = (
        size for each in strings for size in range(1, len(each)) if text.endswith(each[:size])
    )
    return text[: len(text) - max(starts, default=0)]


@dataclass
class Step:
    """What the client is told of some new tokens."""

    ids: list
    logprobs: list
    reasoning: str
    content: str
    arguments: str | None  # of a tool call
    finish: str | None
    stop: str | None


@dataclass
class Engine:
    name: str
    outline: list  # the answer's tokens
    sampled: bool = False
    tokens_per_event: int = 1
    ignores_ids: bool = False  # as an older vLLM does with a chat's
    holds_characters: bool = False  # that may begin a stop string, as our own worker does
    reasoning_parser: str | None = None  # it starts in "content", "reasoning", or as the "prompt"
    counts_reasoning: bool = False

    def prompt_ids(self, body):
        if "messages" not in body:
            prompt = body["prompt"]
            return tokenize(prompt) if isinstance(prompt, str) else prompt
        media = any(isinstance(message["content"], list) for message in body["messages"])
        if self.name == "vllm":
            ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
            ids = None if media or self.ignores_ids else ids
        else:
            ids = body.get("prompt_token_ids") or body.get("input_ids")
        if ids and body.get("disaggregated_params", {}).get("request_type") == "generation_only":
            return ids
        ids = ids or tokenize(self._template(body))
        return [id for id in ids for _ in range(_IMAGE_TOKENS if id == token(IMAGE) else 1)]

    def _template(self, body):
        messages, start = list(body["messages"]), ""
        if body.get("continue_final_message"):
            start = messages.pop()["content"]
            start = start if self.name == "sglang" else start.strip()
        elif self.name == "sglang":
            messages[-1] = messages[-1] | {"role": "user"}
        turns = (
            f"[{each['role']}]{IMAGE if isinstance(each['content'], list) else each['content']}"
            for each in messages
        )
        opening = THINK if self.reasoning_parser == "reasoning" else ""
        return "".join(turns) + opening + ANSWER + start

    def generate(self, body, prompt, draw):
        """The answer's steps. If the engine samples, each `draw` has other words."""
        default = 16 if "prompt" in body and self.name != "trtllm" else 99
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or default
        stops = body.get("stop") or []
        ids, logprobs, steps, told, sent = [], [], [], ("", "", None), 0
        while True:
            # A seed's generator and a penalty know only of the tokens that this request made.
            stateful = body.get("seed") is not None or body.get("frequency_penalty")
            state = zlib.crc32(repr((prompt + ids, stateful and (body.get("seed"), ids))).encode())
            piece = [*self.outline, EOS][min(len(answer_in(prompt + ids)), len(self.outline))]
            ids.append(token(piece or _WORDS[(state + draw * self.sampled) % len(_WORDS)]))
            logprobs.append(-(state % 1000) / 100)
            text = visible_text(ids)
            stop = next((stop for stop in stops if stop in text), None)
            finish = "stop" if stop or piece == EOS else "length" if len(ids) == limit else None
            if finish:
                text = text.partition(stop)[0] if stop else text
            elif len(ids) - sent < self.tokens_per_event:
                continue
            elif stops and self.name == "vllm":
                text = text[: max(len(text) - max(map(len, stops)) + 1, 0)]
            elif self.holds_characters:
                text = _without_start_of(text, stops)
            elif self.name == "sglang" and _without_start_of(text, stops) != text:
                continue
            now = self.parse(body, prompt, text, finish)
            reasoning, content = now[0][len(told[0]) :], now[1][len(told[1]) :]
            arguments = None if now[2] == told[2] else now[2][len(told[2] or "") :]
            finish = "tool_calls" if finish == "stop" and now[2] is not None else finish
            steps.append(
                Step(ids[sent:], logprobs[sent:], reasoning, content, arguments, finish, stop)
            )
            told, sent = now, len(ids)
            if finish:
                return steps

    def parse(self, body, prompt, text, finished):
        """The reasoning, the content, and a tool call's arguments if there is one."""
        if "messages" not in body:
            return "", text, None
        markers = [THINK, END_THINK] * bool(self.reasoning_parser) + [TOOL] * ("tools" in body)
        text, reasoning = text if finished else _without_start_of(text, markers), ""
        if self._starts_in_reasoning(prompt) or (self.reasoning_parser and text.startswith(THINK)):
            reasoning, _, text = text.removeprefix(THINK).partition(END_THINK)
        content, call, arguments = text.partition(TOOL) if "tools" in body else (text, "", "")
        return reasoning, content, arguments if call else None

    def reasoning_tokens(self, prompt, ids):
        if not (self._starts_in_reasoning(prompt) or token(THINK) in ids):
            return 0
        ids = [id for id in ids if id != token(THINK)]
        return ids.index(token(END_THINK)) if token(END_THINK) in ids else len(ids)

    def _starts_in_reasoning(self, prompt):
        is_open = token(THINK) in prompt and token(END_THINK) not in prompt
        if self.name != "vllm":
            return self.reasoning_parser == "reasoning"
        return self.reasoning_parser in ("prompt", "reasoning") and is_open
