"""The embedded engines on real ranks."""

import os
import signal
import time
from pathlib import Path

from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.cpu.download import fetch_model
from tests.launcher.mpi.job import mpirun, section
from tests.support.worker_process import reference


def test_a_context_and_a_generation_rank_answer_through_the_proxy():
    case = reference()["cases"]["completion"]
    model = str(fetch_model(DEFAULT_MODEL))  # the ranks have no network to fetch it from
    settings = {"engine": "cpu", "model": model, "internal_request_auth_key": "shared"}
    with mpirun(2, section(8001), section(8002), **settings) as job:
        job.wait_for("Rank", 2)
        job.start_proxy()
        answer = job.ask(8000, "/v1/completions", case["request"] | {"temperature": 0})
        assert answer["choices"][0]["text"] == case["text"]
        context, generation = job.ask(8001, "/stats"), job.ask(8002, "/stats")
        assert context["prompt_tokens_computed"] == len(case["prompt_token_ids"])
        assert generation["prompt_tokens_received"] == len(case["prompt_token_ids"])
        assert generation["prompt_tokens_computed"] == 0

        job.process.send_signal(signal.SIGINT)
        job.finish()
        assert "Traceback" not in job.log()


def test_other_ranks_wait_idly_and_a_signal_to_one_stops_all():
    context = section(8001, tensor_parallel_size=2)
    with mpirun(3, context, section(8002), engine="sim") as job:
        job.wait_for("Serving sim", 2)
        job.wait_for("(pid", 3)
        assert job.ranks() == {
            0: "rank 0 of 2 in context-0: it leads, and serves http://127.0.0.1:8001",
            1: "rank 1 of 2 in context-0: it only waits, "
            "since the sim engine computes on the leader alone",
            2: "rank 0 of 1 in generation-0: it leads, and serves http://127.0.0.1:8002",
        }
        # A process that spins is always runnable, however busy the machine: it never sleeps.
        stat, deadline = Path(f"/proc/{job.pid(1)}/stat"), time.monotonic() + 60
        asleep = 0
        while asleep < 20:
            assert time.monotonic() < deadline
            asleep = asleep + 1 if stat.read_text().rpartition(")")[2].split()[0] == "S" else 0
            time.sleep(0.001)

        os.kill(job.pid(1), signal.SIGTERM)
        assert job.finish() == 0, job.log()
        assert job.log().count("has stopped") == 3
        assert not list(job.folder.glob("disagg-server-*"))


def test_a_worker_that_fails_ends_the_job():
    generation = section(8002, max_batch_size=8, max_seq_len="long")
    with mpirun(2, section(8001), generation, engine="sim") as job:
        assert job.finish() != 0
        assert "max_seq_len" in job.log()
        assert "Rank 1 ends the job: generation-0 exited with status 1" in job.log()
        assert "Traceback" not in job.log()


def test_a_world_of_the_wrong_size_is_told_both_numbers_once():
    with mpirun(2, section(8001, tensor_parallel_size=2), section(8002, 8003), engine="sim") as job:
        assert job.finish() != 0
        assert job.log().count("Error: the MPI world size is 2, but the config needs 4 ") == 1
        assert "Traceback" not in job.log()
