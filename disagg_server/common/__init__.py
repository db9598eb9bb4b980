"""What the proxy, the worker and the planner share. It imports none of them."""
