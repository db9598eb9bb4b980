"""The proxy's routes, and what guards them."""
