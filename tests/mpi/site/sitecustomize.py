"""Gives the fake torch a `set_device`, which records whether MPI was there before it."""

import os
import sys

import torch


def set_device(device):
    mpi = "mpi4py.MPI" in sys.modules
    from tensorrt_llm._fake import record

    record("set_device", rank=int(os.environ["OMPI_COMM_WORLD_RANK"]), gpu=device, mpi=mpi)


torch.cuda.set_device = set_device
