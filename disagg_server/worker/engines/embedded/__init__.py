"""The in-process engine, which runs the `cpu` and `sim` models."""
