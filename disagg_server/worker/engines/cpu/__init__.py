"""A real model on the CPU: Llama-architecture checkpoints, in NumPy and float32."""
