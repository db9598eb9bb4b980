"""The HTTP frontend: serves TensorRT-LLM's worker protocol from any `Engine`."""
