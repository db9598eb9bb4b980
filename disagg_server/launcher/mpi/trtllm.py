"""A rank's part in a TensorRT-LLM engine.

Every rank of an instance computes. The leader also runs a session server, through which the
HTTP server hands out that work. The HTTP server is a separate process, as in `trtllm-serve`, so
that streaming does not share an interpreter lock with the engine's loop.
"""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disagg_server.common.core.errors import StartupError
from disagg_server.worker.engines.trtllm.runtime import count_gpus, load_module

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def choose_gpu(environ: Mapping[str, str]) -> int:
    """Select this rank's GPU. Call it before importing MPI, which binds to the current GPU."""
    count = count_gpus()
    rank = next((environ[name] for name in _RANK_VARIABLES if environ.get(name)), "")
    if not rank.isdecimal():
        raise StartupError(
            f"neither {' nor '.join(_RANK_VARIABLES)} gives this process's rank, so it cannot "
            "choose a GPU. Start it with Open MPI's mpirun, or with srun."
        )
    gpu = int(rank) % count
    load_module("torch").cuda.set_device(gpu)
    return gpu


class EngineRank:
    """One rank of a TensorRT-LLM engine.

    Create it on every rank at the same time, because importing TensorRT-LLM is a collective call.
    """

    def __init__(self, comm: Any, gpu: int, log_level: str) -> None:
        load_module("tensorrt_llm._utils").set_mpi_comm(comm)
        load_module("tensorrt_llm.logger").logger.set_level(log_level)
        self._comm, self._gpu = comm, gpu
        self._leads = comm.Get_rank() == 0

    def open_session(self, folder: Path) -> dict[str, str]:
        """Call this on the leader, before `run`. Returns the environment for its HTTP server."""
        from tensorrt_llm.llmapi import mgmn_leader_node
        from tensorrt_llm.llmapi.mpi_session import split_mpi_env

        os.environ["TLLM_SPAWN_PROXY_PROCESS"] = "1"
        os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"] = f"ipc://{folder}/session"
        # An older session server takes no key, and could not read messages signed with one.
        if hasattr(mgmn_leader_node, "get_spawn_proxy_process_ipc_hmac_key_env"):
            os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY"] = secrets.token_hex(32)
        # With MPI's variables, the server would try to join the job as this rank.
        environ: dict[str, str] = split_mpi_env()[0]
        return environ

    def run(self) -> None:
        """Do the engine's work, until the leader's `close`."""
        import torch
        from mpi4py.futures import MPICommExecutor
        from tensorrt_llm.llmapi.mgmn_leader_node import launch_server_main

        torch.cuda.set_device(self._gpu)  # each thread has a current GPU of its own
        if self._leads:
            launch_server_main(self._comm)
        else:
            with MPICommExecutor(self._comm):
                pass  # entering it runs the leader's tasks

    def close(self) -> None:
        """Stop the session, after the HTTP server has exited: it takes one client at a time."""
        from tensorrt_llm.llmapi.mgmn_leader_node import stop_server_main

        if self._leads:
            stop_server_main()
