"""A toy model, and OpenAI's shapes for its answers. A token is one of its words, or else a byte."""

import itertools
import re
import zlib
from array import array

_ids = itertools.count(1)
_FIRST_WORD = 256


def tokenize(text):
    ids = []
    for i, piece in enumerate(re.split(r" w(\d{1,4})", text)):
        ids += [_FIRST_WORD + int(piece)] if i % 2 else piece.encode()
    return ids


def detokenize(ids):
    return "".join(f" w{id - _FIRST_WORD}" if id >= _FIRST_WORD else chr(id) for id in ids)


def prompt_ids(body):
    if "messages" not in body:
        prompt = body["prompt"]
        return tokenize(prompt) if isinstance(prompt, str) else prompt
    if ids := body.get("prompt_token_ids"):
        return ids
    text = "".join(f"<{m['role']}>{m['content']}" for m in body["messages"])
    return tokenize(text if body.get("continue_final_message") else text + "<assistant>")


def limit(body):
    return body.get("max_completion_tokens") or body.get("max_tokens") or 4


def words(ids, count, seed=None):
    """Each depends on the seed and on every token before it, so an answer can be continued."""
    state, said = zlib.crc32(array("q", ids or ()), zlib.crc32(repr(seed).encode())), []
    for _ in range(count):
        said.append(f" w{state % 9973}")
        state = zlib.crc32(array("q", tokenize(said[-1])), state)
    return said


def expected_text(body):
    return "".join(words(prompt_ids(body), limit(body), body.get("seed")))


def usage(prompt, completion, cached=0):
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class Answer:
    def __init__(self, body, tokens, *, prompt_tokens=None, cached=0, finish="length"):
        self.body, self.tokens, self.finish = body, tokens, finish
        self.chat = "messages" in body
        self.id = body.get("rid") or f"{'chatcmpl' if self.chat else 'cmpl'}-{next(_ids)}"
        self.usage = usage(prompt_tokens or len(prompt_ids(body)), len(tokens), cached)

    def whole(self):
        text = "".join(self.tokens)
        content = (
            {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        )
        choice = {
            "index": 0,
            **content,
            **self._logprobs(self.tokens),
            "finish_reason": self.finish,
        }
        return self._envelope("chat.completion", [choice]) | {"usage": self.usage}

    def chunks(self):
        chunks = [self.role()] if self.chat else []
        for i, token in enumerate(self.tokens, 1):
            chunks.append(self.token(token, self.finish if i == len(self.tokens) else None))
        if self.body.get("return_token_ids"):
            holder = chunks[0] if self.chat else chunks[0]["choices"][0]
            holder["prompt_token_ids"] = prompt_ids(self.body)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            chunks.append(self._envelope("chat.completion.chunk", []) | {"usage": self.usage})
        return chunks

    def role(self):
        choice = {"index": 0, "delta": {"role": "assistant"}, "finish_reason": None}
        return self._envelope("chat.completion.chunk", [choice])

    def token(self, token, finish=None):
        content = {"delta": {"content": token}} if self.chat else {"text": token}
        choice = {"index": 0, **content, **self._logprobs([token]), "finish_reason": finish}
        if self.body.get("return_token_ids"):
            choice["token_ids"] = tokenize(token)
        return self._envelope("chat.completion.chunk", [choice])

    async def send(self, call, gap=0):
        if self.body.get("stream"):
            await call.stream(self.chunks(), gap)
        else:
            await call.reply(self.whole())

    def _logprobs(self, tokens):
        if not self.body.get("logprobs"):
            return {"logprobs": None}
        if self.chat:
            entries = [{"token": token, "logprob": -0.5, "top_logprobs": []} for token in tokens]
            return {"logprobs": {"content": entries}}
        return {"logprobs": {"tokens": tokens, "token_logprobs": [-0.5] * len(tokens)}}

    def _envelope(self, chat_object, choices):
        return {
            "id": self.id,
            "object": chat_object if self.chat else "text_completion",
            "created": 1,
            "model": "m",
            "choices": choices,
        }
