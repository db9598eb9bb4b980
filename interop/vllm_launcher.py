"""vLLM 0.36's API server on an x86 CPU, with stand-ins for the kernels that 0.32's build lacks.

On x86, 0.36 asks for triton-cpu, which has no wheel. So this selects the model runner that it has
for other CPUs, which needs nine small kernels that fill a batch's tensors and sample. They are
written here in torch, without speculative decoding. None is in the HTTP, scheduler or KV transfer
code.

This file is run by the Python of vLLM's own environment. vLLM's child processes import it again,
so they get the same stand-ins.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.platforms.cpu import CpuPlatform


def _kernel(function: Callable[..., object]) -> None:
    getattr(_cpu_ops, function.__name__)  # it must replace one of vLLM's
    setattr(_cpu_ops, function.__name__, function)


def _batch(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """For each request of a batch: its row in the runner's tables, and the span of its tokens."""
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


@_kernel
def gather_block_table_cpu(
    table: Tensor, output: Tensor, requests: Tensor, lengths: Tensor, padded: int
) -> None:
    for index, row in enumerate(requests.tolist()):
        output[index, : lengths[row]] = table[row, : lengths[row]]


@_kernel
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    slots.fill_(no_slot)
    for row, start, end in _batch(requests, starts) if enabled else ():
        own = positions[start:end]
        slots[start:end] = table[row, own // block_size] * block_size + own % block_size


@_kernel
def prepare_prefill_inputs_cpu(
    inputs: Tensor,
    draft_inputs: Tensor,
    requests: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for row, start, end in _batch(requests, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] :][: end - start]


@_kernel
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for index, (row, start, end) in enumerate(_batch(requests, starts)):
        positions[start:end] = computed[row] + torch.arange(end - start)
        lengths[index] = computed[row] + end - start


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *drafts: object,
) -> Tensor:
    """Returns the index of each request's last token, from which the next is sampled."""
    for index, (row, _, end) in enumerate(_batch(requests, starts)):
        if lengths[index] > prompt_lengths[row]:
            inputs[end - 1] = last_sampled[row].item()
    return starts[1 : len(requests) + 1].long() - 1


@_kernel
def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor,
    sampled: Tensor,
    has_sampled: Tensor,
    rejected_drafts: Tensor,
    starts: Tensor,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for index, (row, start, end) in enumerate(_batch(requests, starts)):
        computed[row] += end - start
        if has_sampled[index]:
            last_sampled[row] = tokens[row, lengths[row]] = token = sampled[index].item()
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1


@_kernel
def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, requests: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    following = torch.zeros(count, dtype=torch.int64)
    for row, start, end in _batch(requests, starts):
        following[start:end] = tokens[row, computed[row] + 1 :][: end - start]
    return following


@_kernel
def apply_logit_bias_cpu(logits: Tensor, requests: Tensor, positions: Tensor, *rest: Any) -> None:
    """Only `min_tokens`: the matrix has no `logit_bias` or `allowed_token_ids`."""
    least_lengths, stop_counts, _, stop_tokens, _ = rest[-5:]
    for index, row in enumerate(requests.tolist()):
        if positions[index] + 1 < least_lengths[row]:
            logits[index, stop_tokens[row, : stop_counts[row]].long()] = -torch.inf


@_kernel
def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *options: bool,
) -> Tensor:
    """As in vLLM's kernel, the noise depends only on the request's seed and the position."""
    scores = logits.double()
    for index, row in enumerate(requests.tolist()):
        if temperature := temperatures[row].item():
            key = seeds[row].item() % 2**64, positions[index].item()
            noise = numpy.random.default_rng(key).gumbel(size=scores.shape[1])
            scores[index] /= temperature if apply_temperature else 1
            scores[index] += torch.from_numpy(noise)
    return scores.argmax(dim=-1)


def _check_config(
    cls: type, config: object, check: Any = CpuPlatform.check_and_update_config
) -> None:
    with patch("vllm.triton_utils.HAS_TRITON", True):
        check(config)


# MooncakeConnector asks which accelerator it is on.
torch.accelerator.current_device_index = lambda: 0
CpuPlatform.check_and_update_config = classmethod(_check_config)
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)

if __name__ == "__main__":
    from vllm.entrypoints.launchers.api_server.entry import main

    main()
