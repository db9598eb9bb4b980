"""From logits to tokens, on the device. The options mean what they do in the cpu engine.

Nothing here waits for the device, so the work is queued while the forward pass still runs.
"""

import math
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from disagg_server.worker.engine import GREEDY_BELOW, Logprobs, Sampling, Token
from disagg_server.worker.engines.torch.sequence import Sequence

FEATURES = frozenset(["embedding_bias", "prompt_ignore_length"])
_HOTTEST, _LARGEST_BIAS = 1e9, 1e25  # so that float32 scores stay finite


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Through pinned memory: a copy from any other waits for all the work that is queued."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Sampler:
    """Chooses the next token of each sequence in a batch."""

    def __init__(self, device: torch.device, max_batch_size: int) -> None:
        self._device = device
        self.last_ids = torch.zeros(max_batch_size, dtype=torch.int32, device=device)
        self._seeded, self._unseeded = torch.Generator(device), torch.Generator(device)
        self._unseeded.seed()

    def sample(self, logits: torch.Tensor, sequences: list[Sequence]) -> Callable[[], list[Token]]:
        """Queue the work. Call the result for the tokens, once the device has done it."""
        options = [sequence.request.sampling for sequence in sequences]
        scores = logits.to(torch.float32, copy=True)
        for row, sequence in enumerate(sequences):
            if sequence.request.sampling.embedding_bias:
                scores[row] += self._bias(sequence)
        self._penalize(scores, sequences)
        if banned := [(row, id) for row, s in enumerate(sequences) for id in s.banned_next]:
            width = scores.shape[1]
            at = self._ints([row * width + id for row, id in banned])
            scores.view(-1).index_fill_(0, at, -math.inf)
        self._apply_grammars(scores, sequences)
        if any(each.temperature >= GREEDY_BELOW for each in options):
            self._randomize(scores, sequences, options)
        ids = scores.argmax(dim=1)
        self.last_ids[: len(ids)] = ids
        chosen = ids.to("cpu", non_blocking=True)
        logprobs = self._logprobs(logits, ids, options)

        def tokens() -> list[Token]:
            found = logprobs()
            return [Token(id, found.get(row)) for row, id in enumerate(chosen.tolist())]

        return tokens

    def _apply_grammars(self, scores: torch.Tensor, sequences: list[Sequence]) -> None:
        masks = {row: s.allowed_next for row, s in enumerate(sequences) if s.allowed_next}
        if masks:
            rows = self._ints(list(masks))
            allowed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
            ruled_out = to_device(allowed == 0, torch.bool, self._device)
            scores.index_copy_(0, rows, scores[rows].masked_fill_(ruled_out, -math.inf))

    def _bias(self, sequence: Sequence) -> torch.Tensor:
        if sequence.bias is None:
            bias = np.array(sequence.request.sampling.embedding_bias)
            np.clip(bias, -_LARGEST_BIAS, _LARGEST_BIAS, out=bias, where=np.isfinite(bias))
            sequence.bias = self._floats(bias)
        return sequence.bias

    def _penalize(self, scores: torch.Tensor, sequences: list[Sequence]) -> None:
        flat, width = scores.view(-1), scores.shape[1]
        repeated, factors, generated, amounts = [], [], [], []
        for row, sequence in enumerate(sequences):
            sampling, prompt_length = sequence.request.sampling, len(sequence.request.prompt)
            if sampling.repetition_penalty != 1:
                ignored = min(sampling.prompt_ignore_length or 0, prompt_length)
                repeated.append(row * width + np.array(sequence.tokens[ignored:], np.int64))
                factors.append(np.full(len(repeated[-1]), sampling.repetition_penalty))
            if sampling.presence_penalty or sampling.frequency_penalty:
                output = np.array(sequence.tokens[prompt_length:], np.int64)
                seen, counts = np.unique(output, return_counts=True)
                generated.append(row * width + seen)
                amounts.append(sampling.presence_penalty + sampling.frequency_penalty * counts)
        if repeated:
            # A token that occurs twice is given the same value twice.
            at, factor = self._ints(np.concatenate(repeated)), self._floats(np.concatenate(factors))
            before = flat[at]
            flat.index_copy_(0, at, torch.where(before > 0, before / factor, before * factor))
        if generated:
            at = self._ints(np.concatenate(generated))
            flat.index_add_(0, at, self._floats(-np.concatenate(amounts)))

    def _randomize(
        self, scores: torch.Tensor, sequences: list[Sequence], options: list[Sampling]
    ) -> None:
        """Add Gumbel noise, after which the best score is a sample from the softmax."""
        hot = [each.temperature >= GREEDY_BELOW for each in options]
        scales = [
            min(o.temperature, _HOTTEST) if h else 1 for o, h in zip(options, hot, strict=True)
        ]
        scores /= self._floats(scales)[:, None]
        if cut := [row for row, o in enumerate(options) if hot[row] and (o.top_k or o.top_p < 1)]:
            rows = self._ints(cut)
            scores.index_copy_(
                0, rows, self._truncated(scores[rows], [options[row] for row in cut])
            )
        if any(each.min_p for each in options):
            margins = self._floats([each.min_p for each in options]).log()[:, None]
            scores.masked_fill_(scores < scores.amax(dim=1, keepdim=True) + margins, -math.inf)
        noise = torch.empty_like(scores).exponential_(generator=self._unseeded)
        for row, sequence in enumerate(sequences):
            if hot[row] and (seed := options[row].seed) is not None:
                # The noise depends on the seed and the position alone, so it does not matter which
                # worker draws it, or in what batch.
                digest = sha256(b"%d %d" % (seed % 2**64, len(sequence.tokens))).digest()
                self._seeded.manual_seed(int.from_bytes(digest[:8]))
                noise[row].exponential_(generator=self._seeded)
        scores.addcmul_(noise.clamp_min_(1e-30).log_(), self._floats(hot)[:, None], value=-1)

    def _truncated(self, scores: torch.Tensor, options: list[Sampling]) -> torch.Tensor:
        """Apply top-k and then top-p. Tokens that tie with the last one kept are kept too."""
        width = scores.shape[1]
        ranked = scores.sort(dim=1, descending=True).values
        kept = self._ints([min(each.top_k or width, width) for each in options])
        least = ranked.gather(1, kept[:, None] - 1)
        mass = (ranked - ranked[:, :1]).exp_().masked_fill_(ranked < least, 0).cumsum_(dim=1)
        # A top-p of 1 keeps even the tokens whose mass is lost to rounding.
        shares = self._floats([each.top_p if each.top_p < 1 else 2 for each in options])
        last = torch.searchsorted(mass, shares[:, None] * mass[:, -1:]).clamp_max_(width - 1)
        return scores.masked_fill_(scores < least.maximum(ranked.gather(1, last)), -math.inf)

    def _logprobs(
        self, logits: torch.Tensor, ids: torch.Tensor, options: list[Sampling]
    ) -> Callable[[], dict[int, Logprobs]]:
        """By row. They are the model's own, before any penalty, temperature or cut."""
        asked = {
            row: each.logprobs for row, each in enumerate(options) if each.logprobs is not None
        }
        if not asked:
            return dict
        rows = self._ints(list(asked))
        logprobs = logits[rows].float().log_softmax(dim=1)
        own = logprobs.gather(1, ids[rows, None])
        best = logprobs.topk(min(max(asked.values()), logprobs.shape[1]))
        columns = own[:, 0], 1 + (logprobs > own).sum(dim=1), best.indices, best.values
        on_host = [column.to("cpu", non_blocking=True) for column in columns]
        return lambda: {
            row: Logprobs(logprob, rank, tuple(zip(top, values, strict=True))[: asked[row]])
            for row, logprob, rank, top, values in zip(
                asked, *(column.tolist() for column in on_host), strict=True
            )
        }

    def _ints(self, values: Any) -> torch.Tensor:
        return to_device(values, torch.int64, self._device)

    def _floats(self, values: Any) -> torch.Tensor:
        return to_device(values, torch.float32, self._device)
