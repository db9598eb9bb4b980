"""A worker for NVIDIA Dynamo. Dynamo's own frontend applies chat templates and tokenizes."""
