"""Replays a trace through the proxy's routing code, in front of simulated workers."""
