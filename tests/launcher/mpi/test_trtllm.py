"""What TensorRT-LLM is given, on real ranks and with the fake."""

import os
import signal
from pathlib import Path

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.mpi.trtllm import choose_gpu
from tests.launcher.mpi.job import mpirun, section
from tests.support.fake_trtllm import Fake
from tests.support.waiting import until_sync


@pytest.fixture
def fake(tmp_path):
    return Fake(tmp_path)


def test_each_instance_gets_its_ranks_its_gpus_and_its_arguments(fake):
    fake.script(gpus=3)
    context = section(8001, tensor_parallel_size=2, max_batch_size=4)
    settings = {"model": "org/model", "internal_request_auth_key": "shared"}
    with mpirun(4, context, section(8002, 8003), fake.env, **settings) as job:
        started = lambda: (len(fake.calls("engine_rank")), len(fake.calls("serve")))  # noqa: E731
        until_sync(lambda: started() == (4, 3) or job.process.poll() is not None, job.log)
        assert started() == (4, 3), job.log()

        engines = {call["rank"]: call for call in fake.calls("engine_rank")}
        assert [engines[rank]["peers"] for rank in range(4)] == [[0, 1], [0, 1], [2], [3]]
        assert {call["mpi_kv"] for call in engines.values()} == {None}
        chosen = {(call["rank"], call["gpu"], call["mpi"]) for call in fake.calls("set_device")}
        # Before MPI's import, and then again in the engine's thread.
        assert chosen == {(rank, rank % 3, mpi) for rank in range(4) for mpi in (False, True)}

        servers = sorted(fake.calls("serve"), key=lambda call: call["flags"]["port"])
        flags = [call["flags"] for call in servers]
        assert [each["server_role"] for each in flags] == ["context", "generation", "generation"]
        assert [each.get("tensor_parallel_size") for each in flags] == [2, None, None]
        assert [each.get("max_batch_size") for each in flags] == [4, None, None]
        for call in servers:
            assert (call["model"], call["gpus"]) == ("org/model", None)
            assert call["yaml"]["internal_request_auth_key"] == "shared"

        environs = [_environ(pid) for pid, words in job.processes().items() if "serve" in words]
        assert len({each["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"] for each in environs}) == 3
        for each in environs:
            assert each["TLLM_SPAWN_PROXY_PROCESS"] == "1"
            assert "TRTLLM_USE_MPI_KVCACHE" not in each
            assert "OMPI_COMM_WORLD_RANK" not in each

        os.kill(job.pid(3), signal.SIGINT)
        assert job.finish() == 0, job.log()


def _environ(pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


def test_an_engine_rank_that_fails_ends_the_job(fake):
    fake.script(failing_rank=1, old=True)
    context = section(8001, tensor_parallel_size=2)
    with mpirun(3, context, section(8002), fake.env, model="org/model") as job:
        assert job.finish() != 0
        assert "Rank 0 failed, and ends the job" in job.log()
        assert "RuntimeError: CUDA out of memory" in job.log()


def test_slurm_names_the_rank_where_open_mpi_does_not(fake):
    fake.script(gpus=4)
    with fake.installed():
        choose_gpu({"SLURM_PROCID": "6"})
        choose_gpu({"SLURM_PROCID": "6", "OMPI_COMM_WORLD_RANK": "0"})
        assert [call["gpu"] for call in fake.calls("set_device")] == [2, 0]
        with pytest.raises(StartupError, match="neither OMPI_COMM_WORLD_RANK nor SLURM_PROCID"):
            choose_gpu({})
        fake.script(gpus=0)
        with pytest.raises(StartupError, match="needs an NVIDIA GPU"):
            choose_gpu({"SLURM_PROCID": "0"})
