"""The requests that the benchmark sends. Every prompt is random, so none reuses another's cache."""

import math
import random
from typing import NamedTuple

# The load for throughput. Short prompts and long answers ask the most of a frontend and a proxy.
STREAMS, STREAM_PROMPT, STREAM_OUTPUT = 128, 128, 512
DECODE_CONTEXT = 1024  # the mean length of a sequence while a decode step is timed


class Arrival(NamedTuple):
    """One request of an open-loop load."""

    seconds: float
    prompt_tokens: int
    output_tokens: int


class Prompts:
    """Makes prompts of token ids."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = range(vocab_size)
        self._random = random.Random(0)

    def __call__(self, length: int) -> list[int]:
        return self._random.choices(self._ids, k=length)


def poisson(rate: float, seconds: float, outputs: tuple[int, int], seed: int) -> list[Arrival]:
    """Prompt lengths are log-normal around 1,000 tokens, and answers uniform over `outputs`."""
    rng, arrivals, now = random.Random(seed), [], 0.0
    while (now := now + rng.expovariate(rate)) < seconds:
        prompt = min(max(round(rng.lognormvariate(math.log(1000), 0.9)), 64), 8000)
        arrivals.append(Arrival(round(now, 4), prompt, rng.randint(*outputs)))
    return arrivals
