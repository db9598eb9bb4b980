# A real model on this machine's CPU, with one worker in each role:
#   disagg-server up -c configs/cpu.yaml
port: 8000
engine: cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct

context_servers:
  num_instances: 1

generation_servers:
  num_instances: 1
