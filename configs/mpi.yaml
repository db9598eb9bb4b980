# Three workers as four MPI ranks, and the proxy in front of them:
#   mpirun -n 4 disagg-server disaggregated_mpi_worker -c configs/mpi.yaml
#   disagg-server disaggregated -c configs/mpi.yaml
# With fewer than four cores, mpirun needs --oversubscribe. See docs/reference/mpi.md.
# The engine is TensorRT-LLM where it is installed, and else the CPU.
hostname: localhost
port: 8000
model: HuggingFaceTB/SmolLM2-135M-Instruct

context_servers:
  pipeline_parallel_size: 2  # ranks 0 and 1
  urls:
    - localhost:8001

generation_servers:
  urls:
    - localhost:8002  # rank 2
    - localhost:8003  # rank 3
