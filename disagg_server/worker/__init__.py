"""One worker: an engine, and the fronts that clients reach it through.

    http/  ->  text.py  ->  engine.py (the seam)  <-  embedded.py  ->  cpu/ | sim.py

A front turns its protocol into an `engine.Request`, and `text.py` turns the engine's tokens into
text. `embedded.py` is the engine that runs in this process. It owns the prefix cache, the leases
and the KV transfer, and leaves only the arithmetic to a model: a real one, or a simulated one.
"""
