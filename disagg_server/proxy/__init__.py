"""The HTTP front of the proxy, and the only place that wires its parts together."""
