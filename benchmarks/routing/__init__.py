"""How well, and how cheaply, the proxy routes."""
