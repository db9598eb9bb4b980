"""Only versions that check a hand-off's signature have this module."""
