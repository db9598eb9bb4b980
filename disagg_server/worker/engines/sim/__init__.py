"""A simulated model, for tests and demos."""
