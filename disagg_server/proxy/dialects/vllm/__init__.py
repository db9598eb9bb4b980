"""vLLM. `engine.py` has what all its KV connectors share, and each connector has a file."""
