"""Listening sockets, and HTTP connections to workers."""
