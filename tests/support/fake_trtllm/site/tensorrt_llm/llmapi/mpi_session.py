import os


def split_mpi_env(mpi_env_keys=None):
    """The environment without MPI's variables, and those variables."""
    prefixes = ("MPI_", "OMPI_", "PMIX_", "PMI_", "SLURM_", "UCX_")
    theirs = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return {name: value for name, value in os.environ.items() if name not in theirs}, theirs
