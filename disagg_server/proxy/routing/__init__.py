"""Which worker gets a request: filter, score, pick.

`Pool.candidates` filters the workers of a role, a `Policy` scores the rest and picks the cheapest,
and a `Lease` counts the request as that worker's load until its leg ends. `registry.py` builds a
pool from the config, and `plugins.py` adds the filters and scorers that users write. Nothing here
does I/O, so `simulate` runs the same code on simulated time.
"""
