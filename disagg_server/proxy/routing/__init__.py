"""Which worker gets a request: pools, leases and policies."""
