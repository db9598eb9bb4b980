"""`scripts/bench gpu`: the torch engine against the limits of its GPU, and the proxy on it."""
