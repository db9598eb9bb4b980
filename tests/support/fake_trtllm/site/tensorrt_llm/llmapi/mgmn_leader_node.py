"""A leader's session server. It gives each rank of its instance one task, over real MPI.

Each rank then records an `engine_rank` call: rank, peers, and TRTLLM_USE_MPI_KVCACHE as `mpi_kv`.
With `script(failing_rank=N)`, that rank's task raises.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from mpi4py import MPI
from mpi4py.futures import MPICommExecutor

from tensorrt_llm._fake import OLD, record, script
from tensorrt_llm._utils import mpi_comm

_stop = threading.Event()

if not OLD:

    def get_spawn_proxy_process_ipc_hmac_key_env():
        return bytes.fromhex(os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY"])


def _task():
    rank = MPI.COMM_WORLD.Get_rank()
    peers = mpi_comm().allgather(rank)
    if rank == script().get("failing_rank"):
        raise RuntimeError("CUDA out of memory")
    record("engine_rank", rank=rank, peers=peers, mpi_kv=os.environ.get("TRTLLM_USE_MPI_KVCACHE"))


def launch_server_main(sub_comm=None):
    assert sub_comm.Get_rank() == 0, "only rank 0 can start multi-node session"
    assert os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"].startswith("ipc://")
    if OLD:
        assert "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY" not in os.environ
    else:
        assert get_spawn_proxy_process_ipc_hmac_key_env()
    with MPICommExecutor(sub_comm) as followers, ThreadPoolExecutor() as leader:
        pools = [leader] + [followers] * (sub_comm.Get_size() - 1)
        for future in [pool.submit(_task) for pool in pools]:
            future.result()
        _stop.wait()


def stop_server_main():
    _stop.set()
