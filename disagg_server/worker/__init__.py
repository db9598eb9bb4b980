"""One worker: an engine, and the frontends that clients reach it through.

    frontends/   HTTP, gRPC and Dynamo: each turns its protocol into an `engine.Request`
    engines/     what computes tokens: a model in this process, or TensorRT-LLM
    kv/          the hand-off of KV cache between workers
    engine.py    the interface between frontends and engines

`checks.py` rejects requests that an engine does not support. `engines/remote_prefill.py` wraps any
engine, and sends its prefill to a context worker.
"""
