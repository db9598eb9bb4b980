"""What the load asks and the workers answer.

A prompt begins with its request's serial number, and so does the answer. That ties both legs and
the reply to one request without relying on any header or field that a proxy might drop.
"""

import random
import re
from functools import cache
from itertools import cycle, islice

MODEL = "bench/scripted-8b-instruct"
BYTES_PER_TOKEN = 4
REFUSAL = "the scripted worker refused"

# What else a stream's chunks can carry. A request names one of these as its `user`.
CHUNKS = {
    "logprobs": "with logprobs",
    "tokens": "of three tokens",
    "reasoning": "of reasoning",
    "tools": "of a tool's arguments",
}

_ANSWER = [" The", " cache", " moves", " once", ",", " and", " decoding", " carries", " on", "."]
_PARAGRAPH = (
    'The keeper wrote "wind rising" in the log, trimmed the lamp and went down to the café for '
    "bread. By noon the harbour was full of boats that had no business being there, and nobody "
    "could say who had called them in.\n\n"
)
_NUMBER = re.compile(rb"\d+")


def prose(size: int) -> str:
    """About `size` bytes of text, with a usual share of JSON escapes and of non-ASCII."""
    return (_PARAGRAPH * (size // len(_PARAGRAPH) + 1))[:size]


def words(size: int) -> str:
    """`size` bytes of text that JSON takes as it is."""
    line = " ".join(re.findall("[a-z]+", _PARAGRAPH)) + " "
    return (line * (size // len(line) + 1))[:size]


@cache
def _filler_ids(count: int) -> bytes:
    ids = random.Random(0)
    return b"".join(b",%d" % ids.randrange(128_000) for _ in range(count))


def token_ids(serial: int, count: int) -> bytes:
    """A JSON list of `count` token ids."""
    return b"[%d%b]" % (serial, _filler_ids(count - 1))


def serial_of(prompt: bytes) -> int | None:
    """The serial number in the JSON of a prompt: text, messages or token ids."""
    match = _NUMBER.search(prompt, 0, 100)
    return int(match[0]) if match else None


def answer_tokens(serial: int, count: int) -> list[str]:
    return [str(serial), *islice(cycle(_ANSWER), count - 1)]


def model_name(number: int) -> str:
    """Of a fleet with several models. The first is `MODEL`."""
    return f"{MODEL}-{number}" if number else MODEL
