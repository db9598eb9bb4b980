"""Real processes under load, while workers are killed, frozen, hung and poisoned."""
