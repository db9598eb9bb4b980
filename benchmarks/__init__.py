"""Benchmarks, run through `scripts/bench`. They import nothing from the product."""
