"""From logits to a token."""

import numpy as np
from numpy.typing import NDArray

from disagg_server.worker.engine import GREEDY_BELOW, Logprobs, Sampling, Token
from disagg_server.worker.engines.cpu.weights import Floats
from disagg_server.worker.model import Draw

Scores = NDArray[np.float64]

FEATURES = frozenset(["embedding_bias", "prompt_ignore_length"])


def sample(logits: Floats, draw: Draw) -> Token:
    sampling = draw.sampling
    scores = logits.astype(np.float64)
    if sampling.embedding_bias:
        scores += sampling.embedding_bias
    _penalize(scores, draw)
    scores[list(draw.banned)] = -np.inf
    if draw.allowed is not None:
        scores[np.frombuffer(draw.allowed, np.uint8) == 0] = -np.inf
    if sampling.temperature >= GREEDY_BELOW:
        scores /= sampling.temperature
        _truncate(scores, sampling)
        # Gumbel-max sampling: the argmax after adding Gumbel noise is a sample from the softmax.
        # The noise depends only on the seed and the position, so every worker draws the same token.
        seed = None if sampling.seed is None else [sampling.seed % 2**64, len(draw.tokens)]
        scores += np.random.default_rng(seed).gumbel(size=len(scores))
    token = int(scores.argmax())
    if sampling.logprobs is None:
        return Token(token)
    return Token(token, _logprobs(logits, token, sampling.logprobs))


def _penalize(scores: Scores, draw: Draw) -> None:
    sampling = draw.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        ignored = min(sampling.prompt_ignore_length or 0, draw.prompt_length)
        seen = np.unique(np.array(draw.tokens[ignored:], np.int64))
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        output = np.array(draw.tokens[draw.prompt_length :], np.int64)
        seen, counts = np.unique(output, return_counts=True)
        scores[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _truncate(scores: Scores, sampling: Sampling) -> None:
    if 0 < sampling.top_k < len(scores):
        scores[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        ranked = np.sort(scores)[::-1]
        mass = np.cumsum(np.exp(ranked - ranked[0]))
        scores[scores < ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]] = -np.inf
    if sampling.min_p > 0:
        scores[scores < scores.max() + np.log(sampling.min_p)] = -np.inf


def _logprobs(logits: Floats, token: int, num_top: int) -> Logprobs:
    """Logprobs from the raw logits, before penalties, temperature and truncation."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-logprobs, min(num_top, len(logprobs) - 1))[:num_top]
    top = sorted(((int(id), float(logprobs[id])) for id in best), key=lambda pair: -pair[1])
    rank = 1 + int((logprobs > logprobs[token]).sum())
    return Logprobs(float(logprobs[token]), rank, tuple(top))
