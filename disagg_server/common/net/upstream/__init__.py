"""The connection to a worker."""
