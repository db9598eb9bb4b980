"""What computes tokens. `load` chooses an engine from a worker's flags."""
