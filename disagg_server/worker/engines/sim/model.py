"""A simulated model: no weights and no numpy, filler text at set speeds.

Its KV cache is the token ids themselves, and the next token is a checksum of that cache. So the
text depends on every earlier token, and a corrupted hand-off changes the answer.
"""

import asyncio
import math
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from disagg_server.worker.engine import Logprobs, RequestError, Token
from disagg_server.worker.engines.sim.speeds import SimSpeeds
from disagg_server.worker.model import Draw, ModelInfo, pack_tokens

# Ids below 256 are bytes. Each word has exactly one space, at its start, so generated text encodes
# back to the same tokens, whatever precedes it.
EOS = 256
FIRST_WORD = 257
WORDS = tuple(
    f" {word}".encode()
    for word in re.findall(
        r"\S+",
        "lorem ipsum dolor amet aqua terra ignis ventus luna stella nubes silva flumen mons "
        "campus hortus navis pons turris porta liber verbum carmen tempus hora annus umbra lumen "
        "aurum ferrum vitrum lapis avis piscis lupus ursus equus cervus magnus parvus novus "
        "clarus altus longus celer tardus semper saepe nunc olim currit volat cantat scribit "
        "legit videt audit manet crescit lucet cælum poëta λόγος 世界",
    )
)
ANSWER_WORDS = 256  # an unbroken run of this many words is followed by EOS
MAX_CATCH_UP = 0.01  # seconds of lateness that faster decoding makes up for


class SimTokenizer:
    """A byte-level tokenizer, with one extra token for each filler word."""

    def __init__(self) -> None:
        self._ids = {word: FIRST_WORD + index for index, word in enumerate(WORDS)}
        self._pieces = {byte: bytes([byte]) for byte in range(256)}
        self._pieces |= {id: word for word, id in self._ids.items()} | {EOS: b"<|eos|>"}
        longest_first = sorted((word[1:] for word in WORDS), key=len, reverse=True)
        self._word = re.compile(b"( (?:%b))" % b"|".join(longest_first))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        parts = self._word.split(text.encode())
        ids = list(parts[0])
        for word, between in zip(parts[1::2], parts[2::2], strict=True):
            ids.append(self._ids[word])
            ids.extend(between)
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        kept = (id for id in ids if id != EOS or not skip_special_tokens)
        data = b"".join([self._pieces.get(id) or b"<|%d|>" % id for id in kept])
        return data.decode(errors="replace")

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        template: str | None,
        variables: Mapping[str, Any],
    ) -> str:
        if template is not None:
            raise RequestError(
                "the sim engine does not support chat_template", param="chat_template"
            )
        text = "".join(f"<|{message['role']}|>{message['content']}" for message in messages)
        return text + "<|assistant|>" if add_generation_prompt else text


@dataclass(slots=True)
class _Batch:
    """The sequences that are in a decode step now."""

    size: int = 0
    tokens: int = 0


class SimModel:
    """A `Model` that sleeps in place of computing, for as long as `SimSpeeds` says."""

    def __init__(self, speeds: SimSpeeds, max_seq_len: int | None) -> None:
        self._speeds = speeds
        self._batch = _Batch()
        self.info = ModelInfo(
            engine="sim",
            simulated=True,
            fingerprint="sim",
            vocab_size=2**31,  # so that a trace can use any ids it likes
            eos_token_ids=frozenset([EOS]),
            kv_bytes_per_token=4,
            prefill_chunk=2048,
            max_seq_len=max_seq_len or 2**20,
            default_batch_size=2048,
            default_cache_tokens=2**20,
        )

    def open(self, kv: Sequence[bytes]) -> "SimSequence":
        return SimSequence(self._speeds, self._batch, b"".join(kv))


class SimSequence:
    """A `ModelSequence` of the simulated model."""

    def __init__(self, speeds: SimSpeeds, batch: _Batch, kv: bytes) -> None:
        self._speeds = speeds
        self._batch = batch
        self._kv = bytearray(kv)
        self._checksum = zlib.crc32(kv)
        self._due = time.monotonic()

    async def prefill(self, tokens: Sequence[int]) -> None:
        await self._compute(tokens, self._speeds.prefill_seconds(len(tokens), len(self._kv) // 4))

    async def sample(self, tokens: Sequence[int], draw: Draw) -> Token:
        if len(draw.tokens) == draw.prompt_length:
            await self.prefill(tokens)
        else:
            await self._decode(tokens)
        return self._choose(draw)

    def export(self, start: int, end: int) -> bytes:
        return bytes(self._kv[4 * start : 4 * end])

    def _choose(self, draw: Draw) -> Token:
        sampling = draw.sampling
        state = self._checksum
        if sampling.seed is not None and sampling.temperature > 0:
            state = zlib.crc32(b"%d" % sampling.seed, state)
        # A CRC is linear; multiplying keeps related sequences from choosing related words.
        start = (state * 0x9E3779B1 >> 24) % len(WORDS)
        ranked = [FIRST_WORD + start]
        if draw.banned or sampling.logprobs:
            ranked = [FIRST_WORD + (start + step) % len(WORDS) for step in range(len(WORDS))]
        if not sampling.ignore_eos and _is_complete(draw.tokens):
            ranked.insert(0, EOS)
        index = next((at for at, id in enumerate(ranked) if id not in draw.banned), 0)
        if sampling.logprobs is None:
            return Token(ranked[index])
        # Each candidate is half as likely as the one before it.
        scored = [(id, -rank * math.log(2)) for rank, id in enumerate(ranked, 1)]
        top = tuple(scored[: sampling.logprobs])
        return Token(ranked[index], Logprobs(scored[index][1], index + 1, top))

    async def _decode(self, tokens: Sequence[int]) -> None:
        batch, context = self._batch, len(self._kv) // 4
        batch.size += 1
        batch.tokens += context
        try:
            await self._compute(tokens, self._speeds.step_seconds(batch.size, batch.tokens))
        finally:
            batch.size -= 1
            batch.tokens -= context

    async def _compute(self, tokens: Sequence[int], seconds: float) -> None:
        # Sleep until a running deadline, because timer errors would otherwise accumulate.
        now = time.monotonic()
        self._due = max(self._due, now - MAX_CATCH_UP) + seconds
        await asyncio.sleep(self._due - now)
        packed = pack_tokens(tokens)
        self._kv += packed
        self._checksum = zlib.crc32(packed, self._checksum)


def _is_complete(tokens: Sequence[int]) -> bool:
    words = range(FIRST_WORD, FIRST_WORD + len(WORDS))
    if len(tokens) < ANSWER_WORDS or tokens[-ANSWER_WORDS] not in words:
        return False
    last = tokens[-ANSWER_WORDS:]
    return min(last) in words and max(last) in words
