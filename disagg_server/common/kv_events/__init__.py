"""Reading TensorRT-LLM's KV events, for the proxy and for the worker that wraps it."""
