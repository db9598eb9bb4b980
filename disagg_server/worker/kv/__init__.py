"""Handing KV cache from a context worker to a generation worker."""
