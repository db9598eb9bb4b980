"""Reads the KV cache events that workers publish. The entry point is `follow.follow`."""
