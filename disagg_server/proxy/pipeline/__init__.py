"""The life of a request: decide, context, verify, generation."""
