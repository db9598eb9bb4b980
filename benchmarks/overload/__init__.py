"""`scripts/bench overload`: goodput through a burst, and sharing between tenants."""
