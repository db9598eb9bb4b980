"""The proxy's own HTTP/1.1 server, on httptools: connections, their limits, and graceful shutdown.

A general ASGI server wakes a task for every chunk of a stream, and has no limits for slow clients.
This one lets the completion routes write straight to the socket, and serves the rest as ASGI.
"""
