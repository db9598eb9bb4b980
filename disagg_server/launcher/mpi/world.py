"""How the ranks of a job start together, and stop together. Importing this starts MPI."""

import time
from typing import NoReturn

from mpi4py import MPI

POLL_SECONDS = 0.05


class World:
    """The MPI job's ranks. Long waits are polled, because a blocking MPI call spins on its core."""

    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD.Dup()  # keeps our messages apart from the engine's
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self._notices: list[MPI.Request] = []

    def first_problem(self, problem: str | None) -> tuple[int, str] | None:
        """The lowest rank that cannot start, and why. Every rank must call this."""
        problems = enumerate(self._comm.allgather(problem))
        return next(((rank, text) for rank, text in problems if text is not None), None)

    def split(self, colour: int) -> MPI.Comm:
        return MPI.COMM_WORLD.Split(colour, self.rank)

    def is_stopping(self) -> bool:
        return self._comm.Iprobe()

    def announce_stop(self) -> None:
        """Notify all ranks. Every rank does this, so each knows how many messages to receive."""
        for rank in range(self.size):
            self._notices += [self._comm.Isend(b"", rank), self._comm.Irecv(bytearray(), rank)]

    def leave(self, deadline: float) -> bool:
        """Wait for every rank to have stopped, and say whether they did in time."""
        pending = [*self._notices, self._comm.Ibarrier()]
        while not MPI.Request.Testall(pending):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def abort(self) -> NoReturn:
        """End every rank. Under srun a rank that only exited would leave the rest waiting."""
        MPI.COMM_WORLD.Abort(1)
