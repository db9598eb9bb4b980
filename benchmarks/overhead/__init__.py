"""What a proxy costs in CPU, latency and memory, beside its peers."""
