"""The proxy. docs/architecture.md has a map of its packages."""
