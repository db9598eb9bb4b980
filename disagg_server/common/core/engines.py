"""How a worker's engine is recognised."""

# From `owned_by` in a worker's /v1/models to our name for its engine, which is also its dialect.
ENGINE_BY_OWNER = {"tensorrt_llm": "trtllm", "vllm": "vllm", "sglang": "sglang"}
