"""The HTTP frontend: TensorRT-LLM's worker protocol, translated to and from the engine seam."""
