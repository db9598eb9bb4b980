"""Engines, and the fronts that serve them."""
