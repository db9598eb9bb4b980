"""Limits on the requests that the proxy takes on: their bodies, their number, and the queue."""
