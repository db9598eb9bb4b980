"""Service registries as TensorRT-LLM uses them: their clients, and the records of workers."""
