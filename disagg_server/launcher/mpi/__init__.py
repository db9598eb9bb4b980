"""`disaggregated_mpi_worker`: the workers of a config, as the ranks of one MPI job."""
