"""One rank's lifecycle: join the MPI job, run its part of an instance, and stop with the rest."""

import logging
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from disagg_server.common.config.load import Loaded, load_config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE
from disagg_server.launcher.mpi.split import Instance, instance_of, split_world
from disagg_server.launcher.mpi.trtllm import EngineRank, choose_gpu
from disagg_server.launcher.plan import serve_args
from disagg_server.launcher.process import Process

if TYPE_CHECKING:
    from disagg_server.launcher.mpi.world import World

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.05
STOP_SECONDS = 30


@dataclass(frozen=True)
class _Job:
    loaded: Loaded
    instances: list[Instance]
    gpu: int | None  # None: the engine is not TensorRT-LLM


def run_rank(config_file: Path, engine: str | None, log_level: str) -> None:
    require_extra("mpi", ["mpi4py"], needed_by="disaggregated_mpi_worker")
    signalled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signalled.set())
    world, job, instance = _join(config_file, engine)
    try:
        with tempfile.TemporaryDirectory(prefix="disagg-server-") as folder:
            _Rank(world, job, instance, log_level).run(Path(folder), signalled)
        log.info("Rank %d has stopped", world.rank)
        if not world.leave(time.monotonic() + STOP_SECONDS):
            raise StartupError(f"other ranks have not stopped after {STOP_SECONDS} s.")
    except StartupError as error:
        log.error("Rank %d ends the job: %s", world.rank, error)
        world.abort()
    except BaseException:
        log.exception("Rank %d failed, and ends the job", world.rank)
        world.abort()


def _join(config_file: Path, engine: str | None) -> tuple["World", _Job, Instance]:
    """Load the config and join the job. A rank that fails still joins, so only one error prints."""
    problem = None
    try:
        loaded = load_config(config_file)
        instances = split_world(loaded.config, engine)
        gpu = choose_gpu(os.environ) if instances[0].plan.engine == "trtllm" else None
    except StartupError as error:
        problem = str(error)
    world = _start_mpi()
    try:
        if problem is None:
            instance = instance_of(world.rank, world.size, instances)
    except StartupError as error:
        problem = str(error)
    if failed := world.first_problem(problem):
        rank, text = failed
        if rank != world.rank:
            raise SystemExit(0)  # a non-zero exit could make mpirun kill the reporting rank
        raise StartupError(f"rank {rank}: {text}" if rank else text)
    for warning in loaded.warnings if world.rank == 0 else ():
        log.warning(warning)
    return world, _Job(loaded, instances, gpu), instance


def _start_mpi() -> "World":
    try:
        from disagg_server.launcher.mpi.world import World
    except (ImportError, RuntimeError) as error:
        raise StartupError(
            f"mpi4py cannot start: {str(error).splitlines()[0]}. "
            "Install an MPI library, such as Debian's openmpi-bin."
        ) from error
    return World()


class _Rank:
    def __init__(self, world: "World", job: _Job, instance: Instance, log_level: str) -> None:
        self._world, self._instance, self._log_level = world, instance, log_level
        self._key = job.loaded.config.internal_request_auth_key
        comm = world.split(instance.index)
        self._leads = comm.Get_rank() == 0
        self._engine = None if job.gpu is None else EngineRank(comm, job.gpu, log_level)
        self._server: Process | None = None
        self._work: Future[None] | None = None

        plan = instance.plan
        if self._leads:
            part = f"it leads, and serves {plan.url}"
        elif self._engine:
            part = "it joins its leader's engine"
        else:
            part = f"it only waits, since the {plan.engine} engine computes on the leader alone"
        gpu = "" if job.gpu is None else f", on GPU {job.gpu}"
        place = f"rank {comm.Get_rank()} of {comm.Get_size()} in {plan.name}{gpu}"
        log.info("Rank %d (pid %d) is %s: %s", world.rank, os.getpid(), place, part)

    def run(self, folder: Path, signalled: threading.Event) -> None:
        try:
            if self._leads:
                args = serve_args(self._instance.plan, folder, self._log_level)
                self._server = Process(self._instance.plan.name, args, self._environ(folder))
            # Run the engine in a thread, so that signal handlers run while it is in native code.
            self._work = _in_thread(self._engine.run) if self._engine else None
            self._watch(signalled)
            self._stop(folder)
        finally:
            if self._server:
                self._server.kill()

    def _environ(self, folder: Path) -> Mapping[str, str]:
        environ = self._engine.open_session(folder) if self._engine else dict(os.environ)
        if self._key:
            environ[AUTH_KEY_VARIABLE] = self._key.get_secret_value()
        return environ

    def _watch(self, signalled: threading.Event) -> None:
        """Return when any rank is told to stop. Raise if this rank's server or engine ends."""
        while not (signalled.is_set() or self._world.is_stopping()):
            if self._server and (ending := self._server.ending()):
                raise StartupError(f"{self._server.name} {ending}. What it printed is above.")
            if self._work and self._work.done():
                self._work.result()
                if self._leads:
                    raise StartupError("TensorRT-LLM's session ended while it was still serving.")
                return  # the leader saw the stop first, and ended the session
            time.sleep(WATCH_SECONDS)

    def _stop(self, folder: Path) -> None:
        self._world.announce_stop()
        deadline = time.monotonic() + STOP_SECONDS
        if self._server:
            self._server.terminate()
            # Delete the config now: it may hold secrets, and mpirun sends SIGKILL in a second.
            for file in folder.glob("*.yaml"):
                file.unlink()
            while not self._server.ending() and time.monotonic() < deadline:
                time.sleep(WATCH_SECONDS)
        steps = [self._work, _in_thread(self._engine.close)] if self._engine and self._work else []
        done, late = wait(steps, deadline - time.monotonic(), return_when="FIRST_EXCEPTION")
        for step in done:
            step.result()
        if late:
            raise StartupError(f"its engine has not stopped after {STOP_SECONDS} s.")


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Run `work` in a daemon thread, which unlike an executor's cannot block process exit."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future
