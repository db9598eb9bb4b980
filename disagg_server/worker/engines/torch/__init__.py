"""The torch engine: a transformers model on one GPU, or on the CPU, with a paged KV cache.

    engine.py      the life of a request, and the step loop: schedule, run, update
    scheduler.py   which tokens each step computes; admission and preemption
    blocks.py      who holds each block of the KV cache, and which can be reused
    runner.py      runs a step on the device, from a CUDA graph where one fits
    batch.py       a step's tokens and block tables, as the kernels read them
    model.py       loads the model; layers.py puts our attention and fused layers into it
    gpu_ops.py     the Triton kernels; cpu_ops.py does the same in plain torch
    sampling.py    from logits to tokens
    transport.py   moves KV cache between workers, by CUDA IPC (ipc.py) or over TCP

config.py, blocks.py, scheduler.py and sequence.py do not import torch.
"""
