"""The communicator that an engine computes on. As in the real one, importing this is collective."""

from mpi4py import MPI

_comm = MPI.COMM_WORLD
_comm.Split_type(MPI.COMM_TYPE_SHARED)


def set_mpi_comm(new_comm):
    global _comm
    _comm = new_comm


def mpi_comm():
    return _comm
