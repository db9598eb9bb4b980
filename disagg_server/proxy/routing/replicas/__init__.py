"""What the proxy's other processes and replicas have routed: as they report it, or estimated."""
