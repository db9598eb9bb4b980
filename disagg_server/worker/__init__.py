"""One worker: an engine, and the fronts that clients reach it through.

    http/ | grpc/ | dynamo/  ->  choices.py  ->  text.py  ->  engine.py (the seam)
    engine.py  <-  trtllm/ | remote_prefill.py | embedded.py  ->  cpu/ | sim.py

A front turns its protocol into an `engine.Request`, which `checks.py` holds to what the engine can
do. `choices.py` makes a request of each sample, and `text.py` finds where each one stops.
`handoff.py` is how every front spells a hand-off.

`embedded.py` is the engine that runs in this process. It owns the prefix cache, the leases and the
KV transfer, and leaves only the arithmetic to a model: a real one, or a simulated one.
`remote_prefill.py` wraps any engine, and has a context worker compute its prompts.
"""
