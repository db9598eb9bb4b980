"""Estimates of what other replicas of the proxy have routed, made without talking to them."""
